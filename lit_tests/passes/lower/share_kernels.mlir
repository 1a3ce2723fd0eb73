// RUN: tilewright-opt %s -p tir-share-kernels | filecheck %s

tir.func @fill(%y: !tir.buffer<[a, b], i64>) {
  %0 = tir.index a
  tir.store %0, %y[0, 0]
}

// This is @fill with other names, which are in the opposite alphabetical order.
// CHECK-NOT: tir.func @fill_1
tir.func @fill_1(%y: !tir.buffer<[n, m], i64>) {
  %0 = tir.index n
  tir.store %0, %y[0, 0]
}

// This one stores the other dimension, so it stays.
// CHECK: tir.func @fill_2
tir.func @fill_2(%y: !tir.buffer<[n, m], i64>) {
  %0 = tir.index m
  tir.store %0, %y[0, 0]
}

// CHECK: tir.func @fill(%y: !tir.buffer<[a, b], i64>)
// CHECK: relax.call_tir @fill {dims = [a, b]} : !relax.tensor<[a, b], i64>
// CHECK-NEXT: relax.call_tir @fill {dims = [n, m]} : !relax.tensor<[n, m], i64>
// CHECK-NEXT: relax.call_tir @fill_2 : !relax.tensor<[n, m], i64>
relax.func @main(%p: !relax.tensor<[a, b], f32>, %q: !relax.tensor<[n, m], f32>) {
  %x = relax.call_tir @fill : !relax.tensor<[a, b], i64>
  %y = relax.call_tir @fill_1 : !relax.tensor<[n, m], i64>
  %z = relax.call_tir @fill_2 : !relax.tensor<[n, m], i64>
  relax.return(%x, %y, %z)
}
