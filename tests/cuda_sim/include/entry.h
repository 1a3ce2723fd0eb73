// Gives the driver one way to call a kernel of any signature.
#pragma once

#include "simulator.h"

namespace sim {

template <class T>
constexpr char letter = '0' + sizeof(T);
template <class T>
constexpr char letter<T*> = 'p';

template <class Pointer, Pointer kernel>
struct Caller;

template <class... Parameter, void (*kernel)(Parameter...)>
struct Caller<void (*)(Parameter...), kernel> {
  static_assert(((sizeof(Parameter) <= 8) && ...), "the simulator passes at most 64 bits each");

  template <int... index>
  static void unpack(const unsigned long long* slots) {
    kernel(*reinterpret_cast<const Parameter*>(slots + index)...);
  }

  static Entry entry() {
    static const char signature[] = {letter<Parameter>..., 0};
    return {unpack<__integer_pack(int(sizeof...(Parameter)))...>, signature};
  }
};

}  // namespace sim

#define SIM_EXPORT(kernel)                                                          \
  extern "C" __attribute__((visibility("default"))) sim::Entry entry_##kernel() {   \
    return sim::Caller<decltype(&kernel), &kernel>::entry();                        \
  }
