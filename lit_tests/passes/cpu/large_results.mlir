// RUN: tilewright-opt %s -p 'relax-legalize,tir-mark-constants,tir-schedule-cpu{target="llvm -mtriple=x86_64-linux-gnu -mcpu=icelake-server"}' | filecheck %s
// RUN: tilewright-opt %s -p 'relax-legalize,tir-mark-constants,tir-schedule-cpu{target="llvm -mtriple=x86_64-linux-gnu -mcpu=znver4"}' | filecheck %s --check-prefix=ZEN

// A softmax fetches its next row and its result, but not for short rows, which follow each other.
// CHECK-LABEL: tir.func @softmax(
// CHECK: tir.prefetch(%in0) {offset = %i1.0 * 16 + %task.0 * 8192 + 8192}
// CHECK-NEXT: tir.prefetch(%out) {offset = %i1.0 * 16 + %task.0 * 8192}
// CHECK-LABEL: tir.func @softmax_1(
// CHECK-NOT: tir.prefetch

// Eight tiles of rows use a panel in turn, and each fetches the strip that it will write.
// CHECK-LABEL: tir.func @matmul(
// CHECK: tir.for %task.0 < 256 parallel
// CHECK-NEXT: tir.for %i0.0 < 8 {
// CHECK-COUNT-3: tir.prefetch(%out)
// A small result is in the cache already.
// CHECK-LABEL: tir.func @matmul_1(
// CHECK-NOT: tir.prefetch

// On AMD's cores, a task is one tile.
// ZEN: tir.func @matmul(
// ZEN: tir.for %task.0 < 2048 parallel
// ZEN-COUNT-3: tir.prefetch(%out)
relax.func @main(%x: !relax.tensor<[2048, 48], f32>, %few: !relax.tensor<[64, 48], f32>, %logits: !relax.tensor<[64, 8192], f32>, %short: !relax.tensor<[8192, 64], f32>) {
  %w = relax.constant {value = "w"} : !relax.tensor<[48, 384], f32>
  %a = relax.matmul(%x, %w) : !relax.tensor<[2048, 384], f32>
  %b = relax.matmul(%few, %w) : !relax.tensor<[64, 384], f32>
  %c = relax.softmax(%logits) {axis = 1} : !relax.tensor<[64, 8192], f32>
  %d = relax.softmax(%short) {axis = 1} : !relax.tensor<[8192, 64], f32>
  relax.return(%a, %b, %c, %d)
}
