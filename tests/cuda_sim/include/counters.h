// How a kernel tells the driver's counters about its loops and its modelled instructions.
#pragma once

namespace sim {

// The running thread's part in one memory instruction of its warp. Plain loads and stores are
// counted anyway, so this is for the models of instructions. Each lane that takes part in ldmatrix
// calls it with its row of 16 bytes, and cp.async calls it for its source and for its destination.
// It counts nothing inside a collective's `resolve`, where no one lane is running.
void count_access(const void* address, unsigned bytes, bool writes);

// While this lives, the running thread's plain loads and stores are not counted. A model moves its
// data under one, unless it does so in a `resolve`.
struct Uncounted {
  Uncounted();
  ~Uncounted();
};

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
