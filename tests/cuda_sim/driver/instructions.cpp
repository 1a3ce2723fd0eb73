// mma.sync and ldmatrix. Each element is placed by the formula that the PTX manual gives for it,
// in the sections "Matrix Fragments for mma.SHAPE". The compiler's own reasoning is not used.
#include <cmath>

#include "../include/ptx.h"
#include "driver.h"

namespace sim {

struct Place {
  int row, column;
};

// For element i of a thread. The manual calls g groupID, and t threadID_in_group.
using Layout = Place (*)(int g, int t, int i);

struct Form {
  int m, n, k;
  Layout a, b;
};

static Form form_of(Shape shape, Type type) {
  if (shape == Shape::m8n8k16)
    return {8, 8, 16,
            [](int g, int t, int i) { return Place{g, t * 4 + i}; },
            [](int g, int t, int i) { return Place{t * 4 + i, g}; }};
  if (shape == Shape::m16n8k8 && type == Type::tf32)
    return {16, 8, 8,
            [](int g, int t, int i) { return Place{i == 0 || i == 2 ? g : g + 8, i < 2 ? t : t + 4}; },
            [](int g, int t, int i) { return Place{i == 0 ? t : t + 4, g}; }};
  if (shape == Shape::m16n8k8)
    return {16, 8, 8,
            [](int g, int t, int i) { return Place{i < 2 ? g : g + 8, t * 2 + (i & 1)}; },
            [](int g, int t, int i) { return Place{t * 2 + i, g}; }};
  if (shape == Shape::m16n8k16)
    return {16, 8, 16,
            [](int g, int t, int i) {
              return Place{i < 2 || (4 <= i && i < 6) ? g : g + 8, t * 2 + (i & 1) + (i < 4 ? 0 : 8)};
            },
            [](int g, int t, int i) { return Place{t * 2 + (i & 1) + (i < 2 ? 0 : 8), g}; }};
  return {16, 8, 32,
          [](int g, int t, int i) {
            return Place{i < 4 || (8 <= i && i < 12) ? g : g + 8, t * 4 + (i & 3) + (i < 8 ? 0 : 16)};
          },
          [](int g, int t, int i) { return Place{t * 4 + (i & 3) + (i < 4 ? 0 : 16), g}; }};
}

static Place place_of_sum(int g, int t, int i) { return {i < 2 ? g : g + 8, t * 2 + (i & 1)}; }

static float float_from(uint32_t bits) {
  float x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

static float from_f16(uint16_t bits) {
  static const std::vector<float>& all = *[] {
    auto* values = new std::vector<float>(1 << 16);
    for (int x = 0; x < 1 << 16; ++x) {
      int exponent = x >> 10 & 31, mantissa = x & 1023;
      float size = exponent ? ldexpf(1024 + mantissa, exponent - 25) : ldexpf(mantissa, -24);
      if (exponent == 31) size = mantissa ? NAN : INFINITY;
      (*values)[x] = x >> 15 ? -size : size;
    }
    return values;
  }();
  return all[bits];
}

// The elements of a thread's registers count from the low bits of the first.
static double element(Type type, const unsigned* registers, int i) {
  switch (type) {
    case Type::f16: return from_f16(registers[i / 2] >> i % 2 * 16);
    case Type::bf16: return float_from(registers[i / 2] >> i % 2 * 16 << 16);
    case Type::tf32: return float_from(registers[i] & ~0x1fffu);
    case Type::s8: return int8_t(registers[i / 4] >> i % 4 * 8);
    default: return uint8_t(registers[i / 4] >> i % 4 * 8);
  }
}

// The manual leaves the rounding open. Toward zero is the worse choice, since its errors add up.
static uint32_t bits_toward_zero(double exact) {
  float nearest = exact;
  uint32_t bits;
  memcpy(&bits, &nearest, sizeof bits);
  return bits - (std::isfinite(nearest) && fabs(nearest) > fabs(exact));
}

template <class Operand>
static Operand& of_lane(void* const* operands, int lane, const char* instruction) {
  if (!operands[lane]) fault(Fault::launch_failed, "lane %d takes no part in %s", lane, instruction);
  return *static_cast<Operand*>(operands[lane]);
}

struct Mma {
  Shape shape;
  Type a_type, b_type;
  unsigned* sums;
  const unsigned *a, *b;

  __attribute__((optimize("O3"))) static void resolve(void* const* operands) {
    const Mma& first = of_lane<Mma>(operands, 0, "mma.sync");
    Form form = form_of(first.shape, first.a_type);
    double a[16][32], b[32][8], products[16][8] = {};
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const Mma& own = of_lane<Mma>(operands, lane, "mma.sync");
      if (own.shape != first.shape || own.a_type != first.a_type || own.b_type != first.b_type)
        fault(Fault::launch_failed, "lanes 0 and %d run different kinds of mma.sync", lane);
      for (int i = 0; i < form.m * form.k / kWarpSize; ++i) {
        Place at = form.a(lane >> 2, lane % 4, i);
        a[at.row][at.column] = element(own.a_type, own.a, i);
      }
      for (int i = 0; i < form.k * form.n / kWarpSize; ++i) {
        Place at = form.b(lane >> 2, lane % 4, i);
        b[at.row][at.column] = element(own.b_type, own.b, i);
      }
    }
    for (int row = 0; row < form.m; ++row)
      for (int k = 0; k < form.k; ++k)
        for (int column = 0; column < 8; ++column) products[row][column] += a[row][k] * b[k][column];
    bool is_integer = first.a_type == Type::s8 || first.a_type == Type::u8;
    for (int lane = 0; lane < kWarpSize; ++lane)
      for (int i = 0; i < form.m * form.n / kWarpSize; ++i) {
        Place at = place_of_sum(lane >> 2, lane % 4, i);
        unsigned& sum = static_cast<Mma*>(operands[lane])->sums[i];
        double added = products[at.row][at.column];
        sum = is_integer ? sum + int(added) : bits_toward_zero(float_from(sum) + added);
      }
  }
};

void mma(Shape shape, Type a_type, Type b_type, unsigned* sums, const unsigned* a, const unsigned* b) {
  Mma own{shape, a_type, b_type, sums, a, b};
  collective(kWholeWarp, Mma::resolve, &own, false);
}

// Threads 8j to 8j + 7 give the rows of matrix j. In register j, four threads in turn get one row,
// two 16-bit elements each. With .trans they get a column instead.
struct Ldmatrix {
  unsigned* result;
  const char* row;
  bool transposed;

  static void resolve(void* const* operands) {
    for (int j = 0; j < 4; ++j) {
      uint16_t matrix[8][8];
      for (int row = 0; row < 8; ++row)
        memcpy(matrix[row], of_lane<Ldmatrix>(operands, 8 * j + row, "ldmatrix").row, 16);
      for (int lane = 0; lane < kWarpSize; ++lane) {
        Ldmatrix& own = of_lane<Ldmatrix>(operands, lane, "ldmatrix");
        auto at = [&](int i) -> unsigned {
          int major = lane / 4, minor = lane % 4 * 2 + i;
          return own.transposed ? matrix[minor][major] : matrix[major][minor];
        };
        own.result[j] = at(0) | at(1) << 16;
      }
    }
  }
};

void ldmatrix_x4(unsigned* result, const char* row, bool transposed) {
  Ldmatrix own{result, row, transposed};
  collective(kWholeWarp, Ldmatrix::resolve, &own, false);
}

}  // namespace sim
