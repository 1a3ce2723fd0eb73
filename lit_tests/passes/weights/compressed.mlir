// RUN: tilewright-opt %s -p 'relax-legalize,tir-mark-constants,tir-compress-weights{target="llvm -mcpu=x86-64-v3" cached_bytes=0}' | filecheck %s
// RUN: tilewright-opt %s -p 'relax-legalize,tir-mark-constants,tir-compress-weights{target="llvm -mcpu=x86-64-v3"}' | filecheck %s --check-prefix=KEPT
// RUN: tilewright-opt %s -p 'relax-legalize,tir-mark-constants,tir-compress-weights{target="llvm -mcpu=x86-64-v2" cached_bytes=0}' | filecheck %s --check-prefix=KEPT

// Weights that stay in the cache gain nothing, and narrow vectors take too long to decode them.
// KEPT-NOT: 12bit

// 1.5 is exact in bfloat16, and 0.1 is not. Three words hold eight terms.
// CHECK-LABEL: relax.func @main
// CHECK: %[[WORDS:.*]] = relax.call_tir @pack(%exact, %[[SCALE:.*]]) : !relax.tensor<[16, 32, 3, 16], ui32>
// CHECK-NEXT: relax.call_tir @matmul_12bit(%x, %[[WORDS]], %[[SCALE]], %{{.*}}, %{{.*}})
// CHECK-NEXT: relax.call_tir @{{.*}}(%{{.*}}, %inexact)
relax.func @main(%x: !relax.tensor<[1, 256], f32>) {
  %exact = relax.constant {value = [1.5]} : !relax.tensor<[256, 256], f32>
  %inexact = relax.constant {value = [0.1]} : !relax.tensor<[256, 256], f32>
  %a = relax.matmul(%x, %exact) : !relax.tensor<[1, 256], f32>
  %b = relax.matmul(%a, %inexact) : !relax.tensor<[1, 256], f32>
  relax.return(%b)
}

// With no state, an open number of rows is likely to be large.
// CHECK-LABEL: relax.func @encoder
// CHECK-NOT: call_tir @{{.*}}12bit
// CHECK: relax.return
relax.func @encoder(%x: !relax.tensor<[n, 256], f32>) {
  %exact = relax.constant {value = [1.5]} : !relax.tensor<[256, 256], f32>
  %a = relax.matmul(%x, %exact) : !relax.tensor<[n, 256], f32>
  relax.return(%a)
}
