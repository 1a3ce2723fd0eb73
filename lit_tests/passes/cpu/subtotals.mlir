// RUN: tilewright-opt %s -p 'tir-schedule-cpu{target="llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64-v3 -l2-cache-kb=512"}' | filecheck %s

// The cache holds 2,048 terms' weights. Their 8 blocks add up to a subtotal, so that the results
// are visited once in each of the 4 passes, and not once for each block.
// The results and the subtotals leave the registers to the block's sums.
// CHECK-LABEL: tir.func @deep
// CHECK: tir.for %k.0 < 4 {
// CHECK: %[[SUBTOTALS:sums[0-9]*]] = tir.alloc {in_memory = 1}
// CHECK: tir.for %k.1 < 8 {
// CHECK-NEXT: %[[SUMS:sums[0-9]*]] = tir.alloc :
// CHECK: tir.for %k.2 < 256 {
// CHECK: tir.store add %{{.*}}, %[[SUMS]][
// CHECK: tir.store add %{{.*}}, %[[SUBTOTALS]][
// CHECK: tir.store add %{{.*}}, %tile[
tir.func @deep(%x: !tir.buffer<[12, 8192], f32>, %w: !tir.buffer<[8192, 32], f32>, %y: !tir.buffer<[12, 32], f32>) {
  tir.block "y" spatial(%i < 12, %j < 32) reduce(%k < 8192) {
    %a = tir.load %x[%i, %k]
    %b = tir.load %w[%k, %j]
    %ab = arith.mulf %a, %b : f32
    tir.store add %ab, %y[%i, %j]
  }
}

// With a single pass, the blocks go straight to the results.
// CHECK-LABEL: tir.func @shallow
// CHECK: %tile = tir.alloc {in_memory = 1}
// CHECK: tir.for %k.0 < 4 {
// CHECK-NEXT: %sums = tir.alloc
// CHECK-NOT: tir.alloc
// CHECK: tir.for %k.1 < 256 {
// CHECK: tir.store add %{{.*}}, %sums[
// CHECK-NOT: tir.store add %{{.*}}, %sums
// CHECK: tir.store add %{{.*}}, %tile[
tir.func @shallow(%x: !tir.buffer<[12, 1024], f32>, %w: !tir.buffer<[1024, 32], f32>, %y: !tir.buffer<[12, 32], f32>) {
  tir.block "y" spatial(%i < 12, %j < 32) reduce(%k < 1024) {
    %a = tir.load %x[%i, %k]
    %b = tir.load %w[%k, %j]
    %ab = arith.mulf %a, %b : f32
    tir.store add %ab, %y[%i, %j]
  }
}
