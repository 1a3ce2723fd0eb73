// RUN: tilewright-opt %s -p 'relax-legalize,tir-mark-constants,tir-schedule-cpu{target="llvm -mcpu=x86-64-v4"}' | filecheck %s

// Sixteen rows pass twice over a panel that is three cache lines wide. So each step fetches a line
// and a half of the next panel, and no line is left to wait for.
// CHECK-LABEL: tir.func @matmul(
// CHECK: tir.prefetch(%packed)
// CHECK-NEXT: tir.prefetch(%packed)
// CHECK-NOT: tir.prefetch
// Small weights stay in the cache, while the threads divide the rows.
// CHECK-LABEL: tir.func @matmul_1(
// CHECK-NOT: tir.prefetch
// CHECK-LABEL: relax.func @main
relax.func @main(%few: !relax.tensor<[16, 384], f32>, %many: !relax.tensor<[512, 64], f32>) {
  %large = relax.constant {value = "large"} : !relax.tensor<[384, 1536], f32>
  %small = relax.constant {value = "small"} : !relax.tensor<[64, 64], f32>
  %a = relax.matmul(%few, %large) : !relax.tensor<[16, 1536], f32>
  %b = relax.matmul(%many, %small) : !relax.tensor<[512, 64], f32>
  relax.return(%a, %b)
}
