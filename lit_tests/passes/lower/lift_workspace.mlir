// RUN: tilewright-opt %s -p tir-lift-workspace | filecheck %s

// CHECK: tir.func @kernel(%y: !tir.buffer<[4], f32>, %shared: !tir.buffer<[8], f32>) {
// CHECK-NEXT: %own = tir.alloc : !tir.buffer<[2], f32, local>
tir.func @kernel(%y: !tir.buffer<[4], f32>) {
  %shared = tir.alloc : !tir.buffer<[8], f32>
  %own = tir.alloc : !tir.buffer<[2], f32, local>
}

// CHECK: relax.call_tir @kernel : !relax.tensor<[4], f32>, !relax.tensor<[8], f32>
relax.func @main() {
  %y = relax.call_tir @kernel : !relax.tensor<[4], f32>
  relax.return(%y)
}
