/* An instance's state. It works as runtime/execution/state.py does for Python. */
#ifndef TILEWRIGHT_STATE_H
#define TILEWRIGHT_STATE_H

#include "internal.h"

/* A tensor as `count` rows of `room` positions along one axis, each of `step` bytes. */
struct twi_rows {
  char *data;
  int64_t count, room, step;
};

/* Positions that a run may overwrite. */
struct twi_saved {
  struct twi_saved *earlier;
  int32_t index;
  int64_t start;
  struct twi_storage block;
  struct twi_rows rows;
};

struct twi_kept {
  struct twi_state native; /* It comes first, since `make_room` is given its address. */
  struct twi_states table;
  DLDevice place;
  struct twi_device *device;  /* NULL on the CPU. */
  const struct tw_pool *pool; /* NULL on a GPU. */
  bool sized;                 /* Until the first run gives it sizes, it has no memory. */
  bool sized_by_this_run;
  struct twi_saved *saved; /* The latest first. */
};

#pragma GCC visibility push(hidden)

/* instance.c. NULL if the function has no states. */
struct twi_kept *twi_state_of(const tw_instance *instance);

/* state.c. twi_new_state returns NULL if there is no memory. Every twi_begin_run, even one that
 * fails, needs a twi_end_run, which takes on the run's values only with `commit`. */
struct twi_kept *twi_new_state(struct twi_states table, DLDevice place, struct twi_device *device,
                               const struct tw_pool *pool);
void twi_free_state(struct twi_kept *state);
tw_status twi_begin_run(struct twi_kept *state, const struct twi_tensor *inputs);
void twi_end_run(struct twi_kept *state, bool commit);

/* state_memory.c. On a GPU, these belong between twi_enter_device and twi_leave_device. */
int64_t twi_room_for(const struct twi_kept *state, int64_t length, int64_t step);
bool twi_has_memory(const struct twi_kept *state, int64_t bytes);
bool twi_new_block(const struct twi_kept *state, struct twi_storage *block, int64_t bytes,
                   bool zeroed);
void twi_free_block(const struct twi_kept *state, struct twi_storage *block);
bool twi_copy_rows(const struct twi_kept *state, struct twi_rows target, int64_t to,
                   struct twi_rows source, int64_t start, int64_t length);

#pragma GCC visibility pop

#endif
