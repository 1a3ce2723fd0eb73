// Two stacks take turns, each with more live values than there are callee-saved registers.
#include <stdio.h>

#include "driver/fibers.h"

static void *main_stack, *fiber_stack;
static double fiber_result;

static __attribute__((noinline)) double churn(long seed, void** from, void** to) {
  unsigned long a = seed, b = 1, c = 2, d = 3, e = 4, f = 5, g = 6, h = 7, i = 8, j = 9, k = 10;
  double p = seed, q = 1, r = 2, s = 3, t = 4, u = 5, v = 6, w = 7;
  for (int turn = 0; turn < 8; ++turn) {
    a += k, b += a, c += b, d += c, e += d, f += e, g += f, h += g, i += h, j += i, k ^= j;
    p += 1, q += p, r += q, s += r, t += s, u += t, v += u, w += v;
    if (from) switch_stack(from, *to);
  }
  return (a + b + c + d + e + f + g + h + i + j + k) % 1000003 + p + q + r + s + t + u + v + w;
}

static void fiber(void) {
  fiber_result = churn(100, &fiber_stack, &main_stack);
  for (;;) switch_stack(&fiber_stack, main_stack);
}

int main(void) {
  static _Alignas(16) char stack[1 << 16];
  fiber_stack = prepare_stack(stack + sizeof stack, fiber);
  double main_result = churn(200, &main_stack, &fiber_stack);
  switch_stack(&main_stack, fiber_stack);
  printf("%d %d\n", main_result == churn(200, 0, 0), fiber_result == churn(100, 0, 0));
}
