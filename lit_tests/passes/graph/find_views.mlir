// RUN: tilewright-opt %s -p relax-legalize,relax-find-views | filecheck %s

tir.func @ones(%a: !tir.buffer<[n, 1, 6], f32>, %b: !tir.buffer<[n * 6], f32>) {
  tir.block "b" spatial(%i < n * 6) {
    %one = arith.constant 1.0 : f32
    tir.store %one, %b[%i]
  }
}

// CHECK-LABEL: relax.func @main
relax.func @main(%x: !relax.tensor<[n, 1, 6], f32>) {
  // CHECK-NEXT: %split = relax.view(%x)
  %split = relax.reshape(%x) {shape = [n * 2, 3]} : !relax.tensor<[n * 2, 3], f32>
  // The index map decides, not the operation's name.
  // CHECK-NEXT: %unit_moved = relax.view(%x)
  %unit_moved = relax.transpose(%x) {perm = [1, 0, 2]} : !relax.tensor<[1, n, 6], f32>
  // CHECK-NEXT: %moved = relax.call_tir
  %moved = relax.transpose(%x) {perm = [2, 1, 0]} : !relax.tensor<[6, 1, n], f32>
  // CHECK-NEXT: %filled = relax.call_tir @ones
  %filled = relax.call_tir @ones(%x) : !relax.tensor<[n * 6], f32>
  relax.return(%split, %unit_moved, %moved, %filled)
}
