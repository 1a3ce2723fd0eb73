// RUN: tilewright-opt %s -p relax-dce | filecheck %s

!t = !relax.tensor<[n], f32>

// CHECK-NOT: @only_called_by_dead_code
tir.func @only_called_by_dead_code(%a: !tir.buffer<[n], f32>, %b: !tir.buffer<[n], f32>) {
}

// CHECK: tir.func @entry_point
tir.func @entry_point(%a: !tir.buffer<[n], f32>) {
}

// A check has no result, but is not dead.
// CHECK-LABEL: relax.func @main
// CHECK-NEXT: relax.check
// CHECK-NEXT: %live = relax.neg(%x)
// CHECK-NEXT: relax.return(%live)
relax.func @main(%x: !t) {
  %dead = relax.exp(%x) : !t
  %also_dead = relax.call_tir @only_called_by_dead_code(%dead) : !t
  relax.check {condition = n, message = ["x is empty"]}
  %live = relax.neg(%x) : !t
  relax.return(%live)
}
