// RUN: tilewright-opt %s -p vm-expose-kernels | filecheck %s

// CHECK: tir.func @bare_kernel(%a: !tir.buffer<[n], f32>, %spare: !tir.buffer<[n * 2], f32>)
// CHECK: vm.func @bare(%[[A:.*]]: !relax.tensor<[n], f32>) names ["a"] -> [] {
// CHECK-NEXT: %[[SPARE:.*]] = vm.alloc_tensor : !relax.tensor<[n * 2], f32>
// CHECK-NEXT: vm.call @bare_kernel(%[[A]], %[[SPARE]])
tir.func @bare(%a: !tir.buffer<[n], f32>) {
  %spare = tir.alloc : !tir.buffer<[n * 2], f32>
}

// CHECK: tir.func @called(
// CHECK-NOT: vm.func
tir.func @called(%a: !tir.buffer<[4], f32>) {
}

relax.func @main() {
  %y = relax.call_tir @called : !relax.tensor<[4], f32>
  relax.return(%y)
}
