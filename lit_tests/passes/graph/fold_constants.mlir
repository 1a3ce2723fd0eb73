// RUN: tilewright-opt %s -p relax-fold-constants | filecheck %s

!pair = !relax.tensor<[2], i64>

// CHECK-LABEL: relax.func @numbers
// CHECK-NEXT: %[[C:.*]] = relax.constant {value = [7.0, 10.0, 15.0, 22.0]}
// CHECK-NEXT: relax.add(%x, %[[C]])
relax.func @numbers(%x: !relax.tensor<[2, 2], f32>) {
  %a = relax.constant {value = [1.0, 2.0, 3.0, 4.0]} : !relax.tensor<[2, 2], f32>
  %square = relax.matmul(%a, %a) : !relax.tensor<[2, 2], f32>
  %y = relax.add(%x, %square) : !relax.tensor<[2, 2], f32>
  relax.return(%y)
}

// CHECK-LABEL: relax.func @shapes
// CHECK-NEXT: relax.shape_tensor {values = [past + seq, 5]}
// CHECK-NEXT: relax.return
relax.func @shapes(%x: !relax.tensor<[past, seq], f32>) {
  %a = relax.shape_tensor {values = [past, 2]} : !pair
  %b = relax.shape_tensor {values = [seq, 3]} : !pair
  %sum = relax.add(%a, %b) : !pair
  relax.return(%sum)
}

// This would make the compiled model far larger than the original.
// CHECK-LABEL: relax.func @growth
// CHECK: relax.broadcast_to
relax.func @growth() {
  %one = relax.constant {value = [1.0]} : !relax.tensor<[], f32>
  %y = relax.broadcast_to(%one) {shape = [100000000]} : !relax.tensor<[100000000], f32>
  relax.return(%y)
}
