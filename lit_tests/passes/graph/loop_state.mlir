// RUN: tilewright-opt %s -p relax-simplify-loop-state | filecheck %s

// The weight is read from outside, and the count comes from the index.
// CHECK-LABEL: relax.func @cell
// CHECK: %[[Y:.*]] = relax.loop(%h)
// CHECK-NEXT: relax.shape_tensor {values = [i]}
// CHECK: relax.matmul(%a, %w)
// CHECK: relax.return(%[[Y]], %w)
relax.func @cell(%x: !relax.tensor<[9, 1, 8], f32>, %h: !relax.tensor<[1, 8], f32>, %w: !relax.tensor<[8, 8], f32>) {
  %zero = relax.constant {value = [0]} : !relax.tensor<[], i64>
  %one = relax.constant {value = [1]} : !relax.tensor<[], i64>
  %y, %v, %n = relax.loop(%h, %w, %zero) {index = i, limit = 9} args(%a: !relax.tensor<[1, 8], f32>, %b: !relax.tensor<[8, 8], f32>, %t: !relax.tensor<[], i64>) {
    %row = relax.take(%x, %t) {axis = 0} : !relax.tensor<[1, 8], f32>
    %p = relax.matmul(%a, %b) : !relax.tensor<[1, 8], f32>
    %s = relax.add(%p, %row) : !relax.tensor<[1, 8], f32>
    %u = relax.add(%t, %one) : !relax.tensor<[], i64>
    relax.yield(%s, %b, %u)
  } : !relax.tensor<[1, 8], f32>, !relax.tensor<[8, 8], f32>, !relax.tensor<[], i64>
  relax.return(%y, %v)
}

// Tensors that swap places do change, and a count in twos is not the index.
// CHECK-LABEL: relax.func @swaps
// CHECK: relax.loop(%x, %w, %zero)
// CHECK-NEXT: relax.add(%t, %two)
relax.func @swaps(%x: !relax.tensor<[8], f32>, %w: !relax.tensor<[8], f32>) {
  %zero = relax.constant {value = [0]} : !relax.tensor<[], i64>
  %two = relax.constant {value = [2]} : !relax.tensor<[], i64>
  %y, %v, %n = relax.loop(%x, %w, %zero) {index = i, limit = 9} args(%a: !relax.tensor<[8], f32>, %b: !relax.tensor<[8], f32>, %t: !relax.tensor<[], i64>) {
    %u = relax.add(%t, %two) : !relax.tensor<[], i64>
    relax.yield(%b, %a, %u)
  } : !relax.tensor<[8], f32>, !relax.tensor<[8], f32>, !relax.tensor<[], i64>
  relax.return(%y, %n)
}
