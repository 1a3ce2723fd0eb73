/* An instance's state: its part in a run, and the functions of the C API that change it. */
#include "state.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* -1 if it overflows, or if a factor is. */
static int64_t times(int64_t a, int64_t b) {
  int64_t product;
  return a < 0 || b < 0 || __builtin_mul_overflow(a, b, &product) ? -1 : product;
}

static int64_t bytes_of(struct twi_rows rows) {
  return times(times(rows.count, rows.room), rows.step);
}

/* A row-major tensor of this shape, whose `room` is therefore its length. */
static struct twi_rows dense(const struct twi_state_info *info, void *data, const int64_t *shape) {
  struct twi_rows rows = {data, 1, info->axis < 0 ? 1 : shape[info->axis],
                          info->tensor.dtype.bits / 8};
  for (int32_t axis = 0; axis < info->tensor.ndim; axis++) {
    if (axis < info->axis) rows.count = times(rows.count, shape[axis]);
    if (axis > info->axis) rows.step = times(rows.step, shape[axis]);
  }
  return rows;
}

static int64_t length_of(const struct twi_kept *state, int32_t i) {
  int32_t axis = state->table.infos[i].axis;
  return axis < 0 ? 1 : state->native.now[i].shape[axis];
}

static struct twi_rows rows_of(const struct twi_kept *state, int32_t i) {
  const struct twi_held *held = &state->native.now[i];
  struct twi_rows rows = dense(&state->table.infos[i], held->data, held->shape);
  if (state->table.infos[i].group >= 0) rows.room = held->room;
  return rows;
}

static void move_to(struct twi_kept *state, int32_t i, struct twi_storage block, int64_t room) {
  struct twi_state *native = &state->native;
  twi_free_block(state, &native->blocks[2 * i]);
  twi_free_block(state, &native->blocks[2 * i + 1]);
  native->blocks[2 * i] = block;
  native->now[i].data = native->next[i].data = block.data;
  native->now[i].room = native->next[i].room = room;
}

static void clear(struct twi_kept *state) {
  for (int32_t i = 0; i < state->table.count; i++) {
    move_to(state, i, (struct twi_storage){0}, 0);
    memset(state->native.now[i].shape, 0,
           (size_t)state->table.infos[i].tensor.ndim * sizeof(int64_t));
  }
  state->sized = false;
}

/* Gives every tensor zeros of the shape that it has been given. */
static bool allocate(struct twi_kept *state) {
  const struct twi_state_info *infos = state->table.infos;
  for (int32_t i = 0; i < state->table.count; i++) {
    struct twi_rows rows = dense(&infos[i], NULL, state->native.now[i].shape);
    if (!twi_has_memory(state, bytes_of(rows))) return false;
    for (int32_t j = 0; infos[i].group >= 0 && j < state->table.count; j++) {
      int64_t room =
          infos[j].group == infos[i].group ? twi_room_for(state, length_of(state, j), 0) : 0;
      if (room > rows.room) rows.room = room;
    }
    struct twi_storage block;
    if (!twi_new_block(state, &block, bytes_of(rows), true)) return false;
    move_to(state, i, block, rows.room);
  }
  return state->sized = true;
}

/* All blocks come first, so that no tensor of the group moves unless all can. */
static bool grow(struct twi_kept *state, int32_t group, int64_t length, int64_t room) {
  int32_t count = state->table.count;
  int64_t added = 0;
  struct twi_storage *blocks = calloc((size_t)count, sizeof *blocks);
  bool ok = blocks != NULL;
  for (int32_t i = 0; ok && i < count; i++) {
    if (state->table.infos[i].group != group) continue;
    struct twi_rows rows = rows_of(state, i);
    ok = twi_new_block(state, &blocks[i], times(times(rows.count, room), rows.step), false);
    if (ok) added += rows.count * (length - rows.room) * rows.step;
  }
  ok = ok && twi_has_memory(state, added);
  for (int32_t i = 0; blocks && i < count; i++) {
    struct twi_rows old = rows_of(state, i), new = {blocks[i].data, old.count, room, old.step};
    if (new.data && ok && (ok = twi_copy_rows(state, new, 0, old, 0, old.room)))
      move_to(state, i, blocks[i], room);
    else
      twi_free_block(state, &blocks[i]);
  }
  free(blocks);
  return ok;
}

static bool save(struct twi_kept *state, int32_t i, int64_t start, int64_t end) {
  struct twi_rows rows = rows_of(state, i);
  int64_t count = (end < length_of(state, i) ? end : length_of(state, i)) - start;
  if (count <= 0) return true;
  struct twi_saved *saved = malloc(sizeof *saved);
  if (!saved) return false;
  *saved = (struct twi_saved){state->saved, i, start, {0}, {NULL, rows.count, count, rows.step}};
  bool ok = twi_new_block(state, &saved->block, bytes_of(saved->rows), false);
  saved->rows.data = saved->block.data;
  if (ok && twi_copy_rows(state, saved->rows, 0, rows, start, count)) return (state->saved = saved);
  twi_free_block(state, &saved->block);
  free(saved);
  return false;
}

static void make_room(struct twi_state *native) {
  struct twi_kept *state = (struct twi_kept *)native;
  int32_t index = (int32_t)native->index, group = state->table.infos[index].group;
  int64_t size = native->size;
  bool ok;
  if (group < 0) {
    struct twi_storage *spare = &native->blocks[2 * index];
    spare += spare->data == native->now[index].data;
    twi_free_block(state, spare);
    ok = twi_has_memory(state, size) && twi_new_block(state, spare, times(size / 4 + 1, 5), false);
  } else {
    int64_t ample = twi_room_for(state, size, rows_of(state, index).step);
    ok = size <= native->now[index].room || grow(state, group, size, ample) ||
         grow(state, group, size, size);
    for (int32_t i = 0; ok && i < state->table.count; i++)
      ok = state->table.infos[i].group != group || save(state, i, native->kept, size);
  }
  native->granted = ok;
}

static tw_status enter(const struct twi_kept *state) {
  return state->device ? twi_enter_device(state->device) : TW_OK;
}

static tw_status leave(const struct twi_kept *state, bool ok) {
  if (state->device) twi_leave_device();
  return ok ? TW_OK : twi_fail(TW_ERROR_MEMORY, "no memory for a state; use smaller inputs");
}

/* One allocation has the structure, its blocks, both tables and their shapes. */
struct twi_kept *twi_new_state(struct twi_states table, DLDevice place, struct twi_device *device,
                               const struct tw_pool *pool) {
  size_t count = (size_t)table.count, dims = 0;
  for (size_t i = 0; i < count; i++) dims += (size_t)table.infos[i].tensor.ndim;
  size_t each =
      count * (sizeof(struct twi_storage) + sizeof(struct twi_held)) + dims * sizeof(int64_t);
  struct twi_kept *state = calloc(1, sizeof *state + 2 * each);
  if (!state) return NULL;
  struct twi_storage *blocks = (struct twi_storage *)(state + 1);
  struct twi_held *held = (struct twi_held *)(blocks + 2 * count);
  int64_t *shape = (int64_t *)(held + 2 * count);
  for (size_t i = 0; i < 2 * count; shape += table.infos[i++ % count].tensor.ndim)
    held[i].shape = shape;
  *state = (struct twi_kept){
      .native = {.now = held, .next = held + count, .blocks = blocks, .make_room = make_room},
      .table = table,
      .place = place,
      .device = device,
      .pool = pool,
  };
  return state;
}

void twi_free_state(struct twi_kept *state) {
  if (state && enter(state) == TW_OK) {
    clear(state);
    leave(state, true);
  }
  free(state);
}

tw_status twi_begin_run(struct twi_kept *state, const struct twi_tensor *inputs) {
  if (!(state->sized_by_this_run = !state->sized)) return TW_OK;
  tw_status status = enter(state);
  if (status != TW_OK) return status;
  for (int32_t i = 0; i < state->table.count; i++) {
    const struct twi_state_info *info = &state->table.infos[i];
    for (int32_t axis = 0; axis < info->tensor.ndim; axis++) {
      struct twi_first_size first = info->first[axis];
      state->native.now[i].shape[axis] =
          first.input < 0 ? first.n : inputs[first.input].shape[first.n];
    }
  }
  return leave(state, allocate(state));
}

void twi_end_run(struct twi_kept *state, bool commit) {
  struct twi_held *now = state->native.now;
  if (commit) state->native.now = state->native.next, state->native.next = now;
  bool forgets = !commit && state->sized_by_this_run;
  if ((!state->saved && !forgets) || enter(state) != TW_OK) return;
  for (struct twi_saved *saved; (saved = state->saved); free(saved)) {
    struct twi_rows rows = rows_of(state, saved->index);
    if (!commit) twi_copy_rows(state, rows, saved->start, saved->rows, 0, saved->rows.room);
    twi_free_block(state, &saved->block);
    state->saved = saved->earlier;
  }
  if (forgets) clear(state);
  leave(state, true);
}

static tw_status find(const char *function, const tw_instance *instance, struct twi_kept **state) {
  if (!instance) return twi_fail(TW_ERROR_ARGUMENT, "%s: an argument is NULL", function);
  if ((*state = twi_state_of(instance))) return TW_OK;
  return twi_fail(TW_ERROR_ARGUMENT, "%s: the model has no states; compile it with --state",
                  function);
}

static tw_status find_one(const char *function, const tw_instance *instance, int index,
                          const void *result, struct twi_kept **state) {
  tw_status status = find(function, result ? instance : NULL, state);
  if (status != TW_OK || (index >= 0 && index < (*state)->table.count)) return status;
  return twi_fail(TW_ERROR_ARGUMENT, "there is no state %d; the function has %d", index,
                  (*state)->table.count);
}

/* Gives `state` the first `limit` positions of each of some tensors, or on failure changes nothing.
 * They are `values` if that is not NULL, and otherwise those of `source`, which may be `state`. */
static tw_status assign(struct twi_kept *state, const struct twi_kept *source,
                        const struct twi_tensor *values, int64_t limit) {
  struct twi_kept *fresh = twi_new_state(state->table, state->place, state->device, state->pool);
  tw_status status = fresh ? enter(state) : twi_fail(TW_ERROR_MEMORY, "no memory for a state");
  if (status != TW_OK) return free(fresh), status;
  const struct twi_state_info *infos = state->table.infos;
  for (int32_t i = 0; i < state->table.count; i++) {
    const int64_t *given = values ? values[i].shape : source->native.now[i].shape;
    for (int32_t axis = 0; axis < infos[i].tensor.ndim; axis++)
      fresh->native.now[i].shape[axis] =
          axis == infos[i].axis && given[axis] > limit ? limit : given[axis];
  }
  bool ok = allocate(fresh);
  for (int32_t i = 0; ok && i < state->table.count; i++) {
    struct twi_rows from =
        values ? dense(&infos[i], values[i].data, values[i].shape) : rows_of(source, i);
    ok = twi_copy_rows(state, rows_of(fresh, i), 0, from, 0, length_of(fresh, i));
  }
  for (int32_t i = 0; ok && i < state->table.count; i++) {
    const struct twi_held *held = &fresh->native.now[i];
    memcpy(state->native.now[i].shape, held->shape, (size_t)infos[i].tensor.ndim * sizeof(int64_t));
    move_to(state, i, fresh->native.blocks[2 * i], held->room);
    fresh->native.blocks[2 * i] = (struct twi_storage){0};
    state->sized = true;
  }
  twi_free_state(fresh);
  return leave(state, ok);
}

int tw_num_states(const tw_instance *instance) {
  return instance && twi_state_of(instance) ? twi_state_of(instance)->table.count : 0;
}

tw_status tw_state_info(const tw_instance *instance, int index, tw_tensor_info *info, int *axis) {
  struct twi_kept *state;
  tw_status status = find_one(__func__, instance, index, info, &state);
  if (status != TW_OK) return status;
  *info = state->table.infos[index].tensor;
  if (axis) *axis = state->table.infos[index].axis;
  return TW_OK;
}

int64_t tw_state_length(const tw_instance *instance) {
  int64_t longest = 0;
  for (int32_t i = 0; i < tw_num_states(instance); i++) {
    const struct twi_kept *state = twi_state_of(instance);
    if (state->table.infos[i].axis >= 0 && length_of(state, i) > longest)
      longest = length_of(state, i);
  }
  return longest;
}

tw_status tw_truncate_state(tw_instance *instance, int64_t length) {
  struct twi_kept *state;
  tw_status status = find(__func__, instance, &state);
  if (status != TW_OK) return status;
  if (length < 0 || length > tw_state_length(instance))
    return twi_fail(TW_ERROR_ARGUMENT,
                    "cannot cut a state back to %" PRId64 "; pass from 0 to %" PRId64, length,
                    tw_state_length(instance));
  const struct twi_state_info *infos = state->table.infos;
  bool grows = false;
  for (int32_t i = 0; i < state->table.count; i++) {
    grows |= infos[i].axis >= 0;
    /* The rows of a tensor that has no spare positions have to close up. */
    if (infos[i].axis >= 0 && infos[i].group < 0 && length_of(state, i) > length)
      return assign(state, state, NULL, length);
  }
  for (int32_t i = 0; i < state->table.count; i++)
    if (infos[i].axis >= 0 && length_of(state, i) > length)
      state->native.now[i].shape[infos[i].axis] = length;
  if (grows) return TW_OK;
  return twi_fail(TW_ERROR_ARGUMENT, "no axis of this state grows; use tw_reset_state");
}

tw_status tw_reset_state(tw_instance *instance) {
  struct twi_kept *state;
  tw_status status = find(__func__, instance, &state);
  if (status != TW_OK || (status = enter(state)) != TW_OK) return status;
  clear(state);
  return leave(state, true);
}

tw_status tw_copy_state(tw_instance *target, const tw_instance *source) {
  struct twi_kept *to, *from;
  tw_status status = find(__func__, target, &to);
  if (status != TW_OK || (status = find(__func__, source, &from)) != TW_OK) return status;
  if (to->table.infos != from->table.infos || to->device != from->device)
    return twi_fail(TW_ERROR_ARGUMENT, "%s: both must be instances of one model on one device",
                    __func__);
  return from->sized ? assign(to, from, NULL, INT64_MAX) : tw_reset_state(target);
}

tw_status tw_get_state(const tw_instance *instance, int index, DLTensor *value) {
  struct twi_kept *state;
  tw_status status = find_one(__func__, instance, index, value, &state);
  if (status != TW_OK) return status;
  const struct twi_state_info *info = &state->table.infos[index];
  if (!state->sized)
    return twi_fail(TW_ERROR_ARGUMENT, "the state has no values yet; call tw_run or tw_set_state");
  DLTensor own = twi_describe(&info->tensor, NULL, state->native.now[index].shape);
  own.device = state->place;
  if (!value->data) return *value = own, TW_OK;
  struct twi_tensor bound;
  status = twi_bind("state", &info->tensor, value, &state->place, &bound);
  if (status == TW_OK && own.ndim &&
      memcmp(bound.shape, own.shape, (size_t)own.ndim * sizeof(int64_t)))
    status = twi_fail(TW_ERROR_ARGUMENT, "state '%s' has another shape; ask with NULL data",
                      info->tensor.name);
  if (status != TW_OK || (status = enter(state)) != TW_OK) return status;
  struct twi_rows to = dense(info, bound.data, bound.shape);
  return leave(state, twi_copy_rows(state, to, 0, rows_of(state, index), 0, to.room));
}

tw_status tw_set_state(tw_instance *instance, const DLTensor *values, int count) {
  struct twi_kept *state;
  tw_status status = find(__func__, values ? instance : NULL, &state);
  if (status != TW_OK) return status;
  if (count != state->table.count)
    return twi_fail(TW_ERROR_ARGUMENT, "the function has %d states, not %d", state->table.count,
                    count);
  struct twi_tensor *bound = calloc((size_t)count, sizeof *bound);
  if (!bound) return twi_fail(TW_ERROR_MEMORY, "no memory for a state");
  for (int i = 0; i < count && status == TW_OK; i++)
    status = twi_bind("state", &state->table.infos[i].tensor, &values[i], &state->place, &bound[i]);
  if (status == TW_OK) status = assign(state, NULL, bound, INT64_MAX);
  free(bound);
  return status;
}
