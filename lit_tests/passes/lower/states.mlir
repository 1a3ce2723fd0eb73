// RUN: tilewright-opt %s -p relax-legalize,tir-append-in-place,vm-lower | filecheck %s

!t = !relax.tensor<[4], f32>
!past = !relax.tensor<[past], f32>
!present = !relax.tensor<[past + 4], f32>

// A kernel writes a recurrent state into its spare block. One that does not change costs nothing.
// CHECK-LABEL: vm.func @recurrent
// CHECK-NEXT: %[[NEXT:.*]] = vm.next_state {index = 0}
// CHECK-NEXT: vm.call @add(%{{.*}}, %{{.*}}, %[[NEXT]])
// CHECK-NEXT: vm.keep_state {shape = [4], index = 1}
// CHECK-NEXT: vm.return
relax.func @recurrent(%h: !t, %fixed: !t) states [-1, -1] {
  %next = relax.add(%h, %fixed) : !t
  relax.return(%next, %fixed)
}

// Each branch decides for itself.
// CHECK-LABEL: vm.func @branches
// CHECK-NEXT: vm.if
// CHECK-NEXT: vm.keep_state
// CHECK-NEXT: } else {
// CHECK-NEXT: %[[NEXT:.*]] = vm.next_state
// CHECK-NEXT: vm.call @neg(%{{.*}}, %[[NEXT]])
// CHECK-NOT: vm.copy
relax.func @branches(%x: !past, %h: !t) states [-1] {
  %next = relax.if {condition = past} {
    relax.yield(%h)
  } else {
    %new = relax.neg(%h) : !t
    relax.yield(%new)
  } : !t
  relax.return(%next)
}

// States of one length share one request for room.
// CHECK-LABEL: vm.func @caches
// CHECK: vm.make_room {start = past, end = past + 4, index = 0, symbols = [room]}
// CHECK-NOT: vm.make_room
// CHECK-NOT: vm.copy
// CHECK: vm.keep_state {shape = [past + 4], index = 0}
// CHECK-NEXT: vm.keep_state {shape = [past + 4], index = 1}
relax.func @caches(%x: !t, %keys: !past, %values: !past) states [0, 0] {
  %a = relax.concat(%keys, %x) {axis = 0} : !present
  %b = relax.concat(%values, %x) {axis = 0} : !present
  relax.return(%a, %b)
}
