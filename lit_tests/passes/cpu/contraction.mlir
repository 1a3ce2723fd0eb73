// RUN: tilewright-opt %s -p 'tir-schedule-cpu{target="llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64-v3"}' | filecheck %s

// CHECK-LABEL: tir.func @dense

// The weight is packed in panels, by a block that is left for tir-hoist-constants.
// CHECK: %packed = tir.alloc : !tir.buffer<[{{[0-9]+}}, 64, {{8|16|24|32}}], f32>
// CHECK-NEXT: tir.block "packed"

// Threads share out tiles, whose sums stay in registers.
// CHECK: tir.for %task{{.*}} parallel {
// CHECK: tir.alloc : !tir.buffer<[{{[0-9]+}}, {{8|16|24|32}}], f32, local>
// CHECK: tir.for %k{{.*}} {
// CHECK: unrolled {
// CHECK: vectorized(8) {
// CHECK-DAG: tir.load %x
// CHECK-DAG: tir.load %packed
// CHECK: tir.store add %{{.*}}, %sums

// The rows that do not fill a tile have code of their own.
// CHECK: tir.if
// CHECK: tir.load %packed
// CHECK-NOT: tir.block
tir.func @dense(%x: !tir.buffer<[n, 64], f32>, %w: !tir.buffer<[64, 100], f32, constant>, %y: !tir.buffer<[n, 100], f32>) {
  tir.block "y" spatial(%i < n, %j < 100) reduce(%k < 64) {
    %a = tir.load %x[%i, %k]
    %b = tir.load %w[%k, %j]
    %v = arith.mulf %a, %b : f32
    tir.store add %v, %y[%i, %j]
  }
}

// One row would read each packed element once, so packing at run time cannot pay.
// CHECK-LABEL: tir.func @one_row
// CHECK-NOT: packed
// CHECK: vectorized(8)
// CHECK-NOT: packed
tir.func @one_row(%x: !tir.buffer<[64], f32>, %w: !tir.buffer<[64, 96], f32>, %y: !tir.buffer<[96], f32>) {
  tir.block "y" spatial(%j < 96) reduce(%k < 64) {
    %a = tir.load %x[%k]
    %b = tir.load %w[%k, %j]
    %v = arith.mulf %a, %b : f32
    tir.store add %v, %y[%j]
  }
}

// A convolution has many rows, so those left over run in a loop of small tiles, which is less code.
// CHECK-LABEL: tir.func @convolution
// CHECK: tir.for %i{{.*}} < {{[5-8]}} unrolled
// CHECK-NOT: tir.for %i{{.*}} < 4 unrolled
// CHECK: tir.for %i{{.*}} < ({{.*}} floordiv 2) {
// CHECK-NOT: tir.for %i{{.*}} < 4 unrolled
// CHECK: tir.if
tir.func @convolution(%x: !tir.buffer<[n + 2, 64], f32>, %w: !tir.buffer<[3, 64, 32], f32, constant>, %y: !tir.buffer<[n, 32], f32>) {
  tir.block "y" spatial(%i < n, %j < 32) reduce(%t < 3, %k < 64) {
    %a = tir.load %x[%i + %t, %k]
    %b = tir.load %w[%t, %k, %j]
    %v = arith.mulf %a, %b : f32
    tir.store add %v, %y[%i, %j]
  }
}
