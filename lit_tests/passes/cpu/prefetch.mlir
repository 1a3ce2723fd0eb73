// RUN: tilewright-opt %s -p 'relax-legalize,tir-mark-constants,tir-schedule-cpu{target="llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64-v3"}' | filecheck %s
// RUN: tilewright-opt %s -p 'relax-legalize,tir-mark-constants,tir-schedule-cpu{target="llvm -mtriple=x86_64-linux-gnu -mcpu=znver3"}' | filecheck %s --check-prefix=ZEN

// One row waits for large weights, so it fetches them from several pages at once.
// CHECK-LABEL: tir.func @matmul(
// CHECK: tir.prefetch({{.*}}level = 1}
// AMD's cores read fastest in order, so they fetch one page ahead.
// ZEN-LABEL: tir.func @matmul(
// ZEN: tir.prefetch(%packed) {offset = %k0.0 * 8192 + %k0.1 * 32 + %task.0 * 16384 + 1024, level = 1}
// Small weights may stay in the cache.
// CHECK-LABEL: tir.func @matmul_1(
// CHECK-NOT: tir.prefetch
// CHECK-LABEL: relax.func @main
relax.func @main(%x: !relax.tensor<[1, 512], f32>) {
  %large = relax.constant {value = "large"} : !relax.tensor<[512, 1024], f32>
  %small = relax.constant {value = "small"} : !relax.tensor<[512, 128], f32>
  %a = relax.matmul(%x, %large) : !relax.tensor<[1, 1024], f32>
  %b = relax.matmul(%x, %small) : !relax.tensor<[1, 128], f32>
  relax.return(%a, %b)
}
