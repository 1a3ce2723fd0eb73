// How a kernel tells the driver's counters about its loops.
#pragma once

namespace sim {

// Lanes run one after another, so the counters must work out which accesses a real warp would make
// together: those at the same place in the code, in the same turn of every loop around it.
class CountedLoop {
 public:
  CountedLoop();
  ~CountedLoop();
  void next_turn();

 private:
  unsigned long long outside, turn = 0;
};

}  // namespace sim

#ifdef SIM_COUNTING
// The shape keeps `break`, `continue` and an `else` after the loop meaning what they did.
#define for(...)                                      \
  if (sim::CountedLoop sim_loop; false) {             \
  } else                                              \
    for (__VA_ARGS__)                                 \
      if (sim_loop.next_turn(), false) {              \
      } else
#endif
