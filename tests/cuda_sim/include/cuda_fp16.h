// Half precision as a storage type, in integer arithmetic so that any g++ can build it.
#pragma once

// With any constructor, g++ would guard a shared array's first use, which the sanitizer sees.
struct __half {
  unsigned short bits;
  operator float() const;
};
using half = __half;

static __forceinline__ unsigned short __half_as_ushort(__half x) { return x.bits; }

static __forceinline__ __half __ushort_as_half(unsigned short bits) {
  __half result;
  result.bits = bits;
  return result;
}

static __forceinline__ float __half2float(__half x) {
  unsigned sign = (x.bits & 0x8000u) << 16, rest = (x.bits & 0x7fffu) << 13;
  if (rest >= 0x7c00u << 13) return __uint_as_float(sign | 0x7f800000u | rest);
  // The product moves the exponent's bias, and normalizes a subnormal.
  return __uint_as_float(sign | __float_as_uint(__uint_as_float(rest) * 0x1p112f));
}

static inline __half __double2half(double x) {
  unsigned short sign = signbit(x) ? 0x8000 : 0;
  double size = fabs(x);
  if (isnan(x)) return __ushort_as_half(0x7fff);
  if (size >= 65520.0) return __ushort_as_half(sign | 0x7c00);
  int exponent = max(int(__double_as_longlong(size) >> 52) - 1023, -14);
  double unit = __longlong_as_double((1023ll + 10 - exponent) << 52);
  // A mantissa that rounds up to 2048 carries into the exponent.
  return __ushort_as_half(sign | (((exponent + 14) << 10) + int(rint(size * unit))));
}

static inline __half __float2half_rn(float x) { return __double2half(x); }
static inline __half __float2half(float x) { return __double2half(x); }

inline __half::operator float() const { return __half2float(*this); }
