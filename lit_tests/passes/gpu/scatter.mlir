// RUN: tilewright-opt %s -p tir-parallel-scatter | filecheck %s

// Only the last update to each row is stored.
// CHECK-LABEL: tir.func @rows
// CHECK: %claims = tir.alloc : !tir.buffer<[100], i64>
// CHECK: < n parallel {
// CHECK: < n parallel {
// CHECK: tir.store max %{{.*}}, %claims[at(
// CHECK: < n * 8 parallel {
// CHECK: tir.if
// CHECK: tir.store %{{.*}}, %y[at(
tir.func @rows(%at: !tir.buffer<[n], i64>, %x: !tir.buffer<[n, 8], f32>,
               %y: !tir.buffer<[100, 8], f32>) {
  tir.for %i < n {
    tir.for %j < 8 {
      %row = tir.load %at[%i]
      %v = tir.load %x[%i, %j]
      tir.store %v, %y[at(%row), %j]
    }
  }
}

// A turn reads a place that another turn may have written, so they must keep their order.
// CHECK-LABEL: tir.func @chain
// CHECK-NOT: parallel
tir.func @chain(%at: !tir.buffer<[n], i64>, %y: !tir.buffer<[n], f32>) {
  tir.for %i < n {
    %row = tir.load %at[%i]
    %v = tir.load %y[%i]
    tir.store %v, %y[at(%row)]
  }
}
