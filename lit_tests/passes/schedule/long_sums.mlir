// RUN: tilewright-opt %s -p relax-legalize,tir-lower-blocks | filecheck %s

// A short sum is one chain of additions.
// CHECK-LABEL: tir.func @sum_reduce(%in0: !tir.buffer<[200], f32>
// CHECK-NEXT: %sums = tir.alloc
// CHECK: tir.for {{.*}} < 200

// A long one starts from 0 in each block of 256 terms, and adds the blocks up in float64.
// CHECK-LABEL: tir.func @sum_reduce_1(%in0: !tir.buffer<[50000], f32>
// CHECK-NEXT: %totals = tir.alloc : !tir.buffer<[], f64, local>
// CHECK-NEXT: tir.for {{.*}} < 196
// CHECK-NEXT: %sums = tir.alloc
// CHECK: arith.extf
relax.func @main(%x: !relax.tensor<[200], f32>, %y: !relax.tensor<[50000], f32>) {
  %a = relax.reduce(%x) {axes = [0], combiner = "add"} : !relax.tensor<[1], f32>
  %b = relax.reduce(%y) {axes = [0], combiner = "add"} : !relax.tensor<[1], f32>
  relax.return(%a, %b)
}
