// RUN: tilewright-opt %s -p tir-share-kernels | filecheck %s

// The factor differs between these two, so it becomes an argument. The term is the same in both.
tir.func @scale(%x: !tir.buffer<[], f32>, %y: !tir.buffer<[], f32>) {
  %0 = tir.load %x[]
  %factor = arith.constant 2.0 : f32
  %term = arith.constant 7.0 : f32
  %1 = arith.mulf %0, %factor : f32
  %2 = arith.addf %1, %term : f32
  tir.store %2, %y[]
}
tir.func @scale_1(%x: !tir.buffer<[], f32>, %y: !tir.buffer<[], f32>) {
  %0 = tir.load %x[]
  %factor = arith.constant -2.0 : f32
  %term = arith.constant 7.0 : f32
  %1 = arith.mulf %0, %factor : f32
  %2 = arith.addf %1, %term : f32
  tir.store %2, %y[]
}

// A division by an integer constant is much faster than one by an argument, so these stay apart.
// CHECK: tir.func @part(
// CHECK: arith.constant 3 : i32
tir.func @part(%x: !tir.buffer<[], i32>, %y: !tir.buffer<[], i32>) {
  %0 = tir.load %x[]
  %1 = arith.constant 3 : i32
  %2 = arith.divsi %0, %1 : i32
  tir.store %2, %y[]
}
// CHECK: tir.func @part_1(
// CHECK: arith.constant 5 : i32
tir.func @part_1(%x: !tir.buffer<[], i32>, %y: !tir.buffer<[], i32>) {
  %0 = tir.load %x[]
  %1 = arith.constant 5 : i32
  %2 = arith.divsi %0, %1 : i32
  tir.store %2, %y[]
}

// CHECK: tir.func @scale(
// CHECK: tir.index bits
// CHECK: arith.constant 7.0
// CHECK: relax.call_tir @scale(%x) {dims = [1073741824]}
// CHECK-NEXT: relax.call_tir @scale(%a) {dims = [3221225472]}
relax.func @main(%x: !relax.tensor<[], f32>, %n: !relax.tensor<[], i32>) {
  %a = relax.call_tir @scale(%x) : !relax.tensor<[], f32>
  %b = relax.call_tir @scale_1(%a) : !relax.tensor<[], f32>
  %c = relax.call_tir @part(%n) : !relax.tensor<[], i32>
  %d = relax.call_tir @part_1(%c) : !relax.tensor<[], i32>
  relax.return(%b, %d)
}
