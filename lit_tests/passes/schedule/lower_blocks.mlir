// RUN: tilewright-opt %s -p tir-lower-blocks | filecheck %s

// CHECK-LABEL: tir.func @row_sums
// CHECK-NEXT: tir.for %[[I:.*]] < n {
// CHECK-NEXT:   %sums = tir.alloc : !tir.buffer<[], f32, local>
// CHECK-NEXT:   arith.constant 0.0
// CHECK:        tir.for %[[K:.*]] < 8 {
// CHECK-NEXT:     tir.load %x[%[[I]], %[[K]]]
// CHECK-NEXT:     tir.store add %{{.*}}, %sums[]
// CHECK:        tir.store %{{.*}}, %y[%[[I]]]
tir.func @row_sums(%x: !tir.buffer<[n, 8], f32>, %y: !tir.buffer<[n], f32>) {
  tir.block "y" spatial(%i < n) reduce(%k < 8) {
    %v = tir.load %x[%i, %k]
    tir.store add %v, %y[%i]
  }
}

// CHECK-LABEL: tir.func @already_loops
// CHECK-NEXT: tir.for %i < n parallel {
// CHECK-NEXT:   %zero = arith.constant
tir.func @already_loops(%y: !tir.buffer<[n], f32>) {
  tir.for %i < n parallel {
    %zero = arith.constant 0.0 : f32
    tir.store %zero, %y[%i]
  }
}
