// RUN: tilewright-opt %s -p relax-legalize,relax-find-views,tir-append-in-place,tir-append-in-loops | filecheck %s

!past = !relax.tensor<[2, past, 4], f32>
!new = !relax.tensor<[2, n, 4], f32>
!present = !relax.tensor<[2, n + past, 4], f32>

// The concatenation loses its copy of the past, and a reader keeps the extents of its loops.
// CHECK: %out: !tir.buffer<[2, room, 4], f32>)
// CHECK-NEXT: tir.block "out" spatial(%i0 < 2, %i1 < n, %i2 < 4)
// CHECK-NEXT: tir.load
// CHECK-NEXT: tir.store {{.*}}[%i0, %i1 + past, %i2]
// CHECK-NEXT: }
// CHECK-NEXT: }
// CHECK: tir.func @exp(%in0: !tir.buffer<[2, room, 4], f32>
// CHECK-NEXT: tir.block "out" spatial(%i0 < 2, %i1 < n + past, %i2 < 4)

// CHECK-LABEL: relax.func @grows
// CHECK-SAME: states [1] rooms [room]
// CHECK: %[[WRITTEN:.*]] = relax.call_tir @concat
// CHECK-NEXT: %[[PRESENT:.*]] = relax.append(%past, %[[WRITTEN]]) {start = past, end = n + past}
// CHECK-NEXT: %[[ALL:.*]] = relax.with_room(%[[PRESENT]]) : !relax.tensor<[2, room, 4], f32>
// CHECK-NEXT: relax.call_tir @exp(%[[ALL]])
relax.func @grows(%x: !new, %past: !past) states [1] {
  %present = relax.concat(%past, %x) {axis = 1} : !present
  %y = relax.exp(%present) : !present
  relax.return(%y, %present)
}

// A branch that starts afresh writes from position 0.
// CHECK-LABEL: relax.func @restarts
// CHECK-SAME: rooms [room]
// CHECK: relax.append({{.*}}) {start = past, end = n + past}
// CHECK: relax.call_tir @copy
// CHECK-NEXT: relax.append({{.*}}) {start = 0, end = n}
relax.func @restarts(%x: !new, %past: !past) states [1] {
  %next = relax.if {condition = n - 1} {
    %present = relax.concat(%past, %x) {axis = 1} : !present
    relax.yield(%present)
  } else {
    relax.yield(%x)
  } : !relax.tensor<[2, length, 4], f32>
  relax.return(%next)
}

// Here the past is read after that branch has overwritten it.
// CHECK-LABEL: relax.func @reads_later
// CHECK-SAME: states [1] {
// CHECK-NOT: relax.append
relax.func @reads_later(%x: !new, %past: !past) states [1] {
  %next = relax.if {condition = n - 1} {
    %present = relax.concat(%past, %x) {axis = 1} : !present
    relax.yield(%present)
  } else {
    relax.yield(%x)
  } : !relax.tensor<[2, length, 4], f32>
  %y = relax.neg(%past) : !past
  relax.return(%y, %next)
}

// What comes first moves the past.
// CHECK-LABEL: relax.func @prepends
// CHECK-SAME: states [1] {
// CHECK-NOT: relax.append
relax.func @prepends(%x: !new, %past: !past) states [1] {
  %present = relax.concat(%x, %past) {axis = 1} : !present
  relax.return(%present)
}

// CHECK-LABEL: relax.func @loops
// CHECK-SAME: rooms [room]
// CHECK: relax.loop
// CHECK: relax.append({{.*}}) {start = held, end = held + n}
relax.func @loops(%x: !new, %past: !past) states [1] {
  %all = relax.loop(%past) {index = i, limit = n} args(%rows: !relax.tensor<[2, held, 4], f32>) {
    %more = relax.concat(%rows, %x) {axis = 1} : !relax.tensor<[2, held + n, 4], f32>
    relax.yield(%more)
  } : !relax.tensor<[2, length, 4], f32>
  relax.return(%all)
}

// A tensor that is no state has a room of its own while the loop lasts. The second does not grow.
// CHECK-LABEL: relax.func @collects
// CHECK: relax.loop({{.*}}) {index = i, limit = n, states = [1, -1], rooms = [room, 0]}
// CHECK: relax.append({{.*}}) {start = held, end = held + n}
// CHECK: %[[ALL:.*]] = relax.with_room
// CHECK-NEXT: relax.call_tir @copy{{.*}}(%[[ALL]]) : !relax.tensor<[2, length, 4], f32>
relax.func @collects(%x: !new) {
  %all, %y = relax.loop(%x, %x) {index = i, limit = n} args(%rows: !relax.tensor<[2, held, 4], f32>, %last: !new) {
    %more = relax.concat(%rows, %last) {axis = 1} : !relax.tensor<[2, held + n, 4], f32>
    %next = relax.neg(%last) : !new
    relax.yield(%more, %next)
  } : !relax.tensor<[2, length, 4], f32>, !new
  relax.return(%all)
}
