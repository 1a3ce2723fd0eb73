#define TW_INLINE __device__ __forceinline__

// Index arithmetic rounds down, where C's rounds toward zero. The divisor is positive.
template <typename T> TW_INLINE T tw_floordiv(T a, T b) { return a / b - (a % b < 0); }
template <typename T> TW_INLINE T tw_floormod(T a, T b) { return a - b * tw_floordiv(a, b); }

// A NaN in either operand wins.
template <typename T> TW_INLINE T tw_max(T a, T b) { return a > b || a != a ? a : b; }
template <typename T> TW_INLINE T tw_min(T a, T b) { return a < b || a != a ? a : b; }

// An index that comes from data is kept inside its axis.
TW_INLINE long long tw_clamp(long long i, long long last) { return tw_max(tw_min(i, last), 0ll); }

// The host program's sums and products stop at the limits of int64.
TW_INLINE long long tw_limit(bool negative) { return 0x7fffffffffffffffull + negative; }
TW_INLINE long long tw_add_sizes(long long a, long long b) {
  long long sum = (unsigned long long)a + b;
  return ((a ^ sum) & (b ^ sum)) < 0 ? tw_limit(a < 0) : sum;
}
TW_INLINE long long tw_multiply_sizes(long long a, long long b) {
  long long product = (unsigned long long)a * b;
  bool exact = a == -1 ? b != tw_limit(true) : a == 0 || product / a == b;
  return exact ? product : tw_limit((a < 0) != (b < 0));
}

// Integer division gives 0 for a divisor of 0, and wraps for the least integer over -1.
template <typename T> TW_INLINE bool tw_is_minus_one(T b) { return T(-1) < T(1) && b == T(-1); }
template <typename T> TW_INLINE T tw_div(T a, T b) {
  return b == 0 ? T(0) : tw_is_minus_one(b) ? T(0ull - (unsigned long long)a) : T(a / b);
}
template <typename T> TW_INLINE T tw_rem(T a, T b) {
  return b == 0 || tw_is_minus_one(b) ? T(0) : T(a % b);
}

// A shift by the type's width or more shifts everything out.
template <typename T> TW_INLINE T tw_shl(T a, T b) {
  return (unsigned long long)b < 8 * sizeof(T) ? T((unsigned long long)a << b) : T(0);
}
template <typename T> TW_INLINE T tw_shr(T a, T b) {
  return (unsigned long long)b < 8 * sizeof(T) ? T(a >> b) : T(a >> (8 * sizeof(T) - 1) >> 1);
}

template <typename T> TW_INLINE T tw_saturate(double x, T low, T high) {
  return x != x ? T(0) : x <= (double)low ? low : x >= (double)high ? high : T(x);
}

template <typename To, typename From> TW_INLINE To tw_bitcast(From x) {
  To y;
  memcpy(&y, &x, sizeof y);
  return y;
}

// A bfloat16 is held as its bits.
TW_INLINE float tw_from_bfloat16(unsigned short x) { return __uint_as_float((unsigned)x << 16); }
TW_INLINE unsigned short tw_to_bfloat16(float x) {
  unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Up to 16 bytes in one access. Both addresses are multiples of the size.
template <int Bytes> struct tw_vector;
template <> struct tw_vector<2> { typedef unsigned short type; };
template <> struct tw_vector<4> { typedef unsigned type; };
template <> struct tw_vector<8> { typedef uint2 type; };
template <> struct tw_vector<16> { typedef uint4 type; };
template <int Bytes> TW_INLINE void tw_copy(void* to, const void* from) {
  typedef typename tw_vector<Bytes>::type Vector;
  *(Vector*)to = *(const Vector*)from;
}

// Combines a value from each thread of a block, and gives all of them the result.
template <int Threads, typename T, typename F> TW_INLINE T tw_all_reduce(T x, F combine) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2)
    x = combine(x, T(__shfl_xor_sync(0xffffffffu, +x, distance)));
  if (Threads > 32) {
    __shared__ T warps[Threads / 32];
    __syncthreads();  // The last call's results may still be being read.
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = x;
    __syncthreads();
    x = warps[0];
#pragma unroll
    for (int warp = 1; warp < Threads / 32; ++warp) x = combine(x, warps[warp]);
  }
  return x;
}

// Adds a block to a counter, and tells its threads whether it is the last of `count`. The fences
// order the other blocks' stores before the last block's loads.
TW_INLINE bool tw_arrive(unsigned* counter, unsigned count) {
  bool last = false;
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicAdd(counter, 1u) == count - 1;
    if (last) atomicExch(counter, 0u);
    __threadfence();
  }
  return __syncthreads_or(last);
}
