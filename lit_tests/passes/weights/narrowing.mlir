// RUN: tilewright-opt %s -p 'relax-legalize,tir-mark-constants,tir-narrow-weights,tir-schedule-cpu' | filecheck %s

// 1.5 is exact in bfloat16, and 0.1 is not.
// CHECK: tir.func @[[WIDE:[a-z_0-9]+]](
// CHECK-NEXT: %packed = tir.alloc : !tir.buffer<{{.*}}, f32>
// CHECK: tir.func @[[NARROW:[a-z_0-9]+]](
// CHECK-NEXT: %packed = tir.alloc : !tir.buffer<{{.*}}, bf16>
// CHECK: relax.call_tir @[[NARROW]](%x, %exact)
// CHECK-NEXT: relax.call_tir @[[WIDE]](%a, %inexact)
relax.func @main(%x: !relax.tensor<[1, 256], f32>) {
  %exact = relax.constant {value = [1.5]} : !relax.tensor<[256, 256], f32>
  %inexact = relax.constant {value = [0.1]} : !relax.tensor<[256, 256], f32>
  %a = relax.matmul(%x, %exact) : !relax.tensor<[1, 256], f32>
  %b = relax.matmul(%a, %inexact) : !relax.tensor<[1, 256], f32>
  relax.return(%b)
}
