// RUN: tilewright-opt %s -p relax-legalize,tir-mark-constants | filecheck %s

!t = !relax.tensor<[4, 8], f32>

// CHECK-DAG: tir.func @add(%in0: !tir.buffer<[4, 8], f32>, %in1: !tir.buffer<[4, 8], f32, constant>, %out: !tir.buffer<[4, 8], f32>)
// CHECK-DAG: tir.func @neg(%in0: !tir.buffer<[4, 8], f32>, %out
relax.func @main(%x: !t) {
  %w = relax.constant {value = "w"} : !t
  %sum = relax.add(%x, %w) : !t
  %y = relax.neg(%sum) : !t
  relax.return(%y)
}
