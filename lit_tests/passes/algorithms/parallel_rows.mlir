// RUN: tilewright-opt %s -p relax-parallel-rows | filecheck %s

relax.func @main(%long: !relax.tensor<[2, 4096, 1], f32>, %short: !relax.tensor<[2, 8, 1], f32>) names ["long", "short"] -> ["a", "b", "c", "d"] {
  %a = relax.scan(%long) {combiner = "add"} : !relax.tensor<[2, 4096, 1], f32>
  %b = relax.scan(%short) {combiner = "add"} : !relax.tensor<[2, 8, 1], f32>
  %c = relax.scan(%long) {combiner = "mul"} : !relax.tensor<[2, 4096, 1], f32>
  %d = relax.top_k(%long) {count = 4, levels = 2} : !relax.tensor<[2, 4, 1], i64>
  relax.return(%a, %b, %c, %d)
}

// Each long row is four chunks, and each chunk gets a block of threads.
// CHECK-LABEL: tir.func @scan(
// CHECK: tir.for %task < 8 blocks(256)

// A short row is not shared, and neither is a product, which could overflow in another order.
// CHECK-LABEL: tir.func @scan_1(
// CHECK-NOT: blocks
// CHECK: tir.for %row < 2 parallel
// CHECK-LABEL: tir.func @scan_2(
// CHECK-NOT: blocks
// CHECK: tir.for %row < 2 parallel

// Blocks find the best of each chunk, and then one block merges a row's chunks.
// CHECK-LABEL: tir.func @top_k(
// CHECK: tir.for %task < 8 blocks(256)
// CHECK: tir.for %row < 2 blocks(256)
