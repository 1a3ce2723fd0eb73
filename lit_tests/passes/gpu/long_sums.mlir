// RUN: tilewright-opt %s -p relax-legalize,tir-schedule-gpu | filecheck %s

// Adding up 32 parts takes 32 of a term's additions, which leaves 32 for each part's blocks of 256.
// CHECK-LABEL: tir.func @matmul(%in0: !tir.buffer<[4, 262144], f32>
// CHECK: %parts = tir.alloc : !tir.buffer<[32, 4, 64], f32>
// CHECK-NOT: f64

// So 64 blocks, which a whole sum may have, are added up in float64.
// CHECK-LABEL: tir.func @matmul_1(%in0: !tir.buffer<[4, 524288], f32>
// CHECK: %totals = tir.alloc : {{.*}} f64, local>

// So are more than 32 parts.
// CHECK-LABEL: tir.func @sum_reduce(
// CHECK: %parts = tir.alloc : !tir.buffer<[256], f32>
// CHECK: tir.load %parts
// CHECK-NEXT: arith.extf
relax.func @main(%a: !relax.tensor<[4, 262144], f32>, %b: !relax.tensor<[262144, 64], f32>,
                 %c: !relax.tensor<[4, 524288], f32>, %d: !relax.tensor<[524288, 64], f32>,
                 %x: !relax.tensor<[4194304], f32>) {
  %0 = relax.matmul(%a, %b) : !relax.tensor<[4, 64], f32>
  %1 = relax.matmul(%c, %d) : !relax.tensor<[4, 64], f32>
  %2 = relax.reduce(%x) {axes = [0], combiner = "add"} : !relax.tensor<[1], f32>
  relax.return(%0, %1, %2)
}
