// RUN: tilewright-opt %s -p relax-widen-float16 | filecheck %s

// The product's result reaches the square unrounded, and the weights stay float16.
// CHECK-LABEL: relax.func @chain
// CHECK: %[[X:.*]] = relax.cast(%x) {dtype = f32, optional = 1}
// CHECK-NEXT: %[[SUMS:.*]] = relax.matmul(%[[X]], %w) : !relax.tensor<[2, 4], f32>
// CHECK-NEXT: %[[SQUARES:.*]] = relax.mul(%[[SUMS]], %[[SUMS]])
// CHECK-NEXT: relax.cast(%[[SQUARES]]) {dtype = f16}
relax.func @chain(%x: !relax.tensor<[2, 4], f16>, %w: !relax.tensor<[4, 4], f16>) {
  %a = relax.matmul(%x, %w) : !relax.tensor<[2, 4], f16>
  %b = relax.mul(%a, %a) : !relax.tensor<[2, 4], f16>
  relax.return(%b)
}

// A cast of the model's rounds, and moving exact elements needs no float32.
// CHECK-LABEL: relax.func @exact
// CHECK-NEXT: %a = relax.cast(%x) {dtype = f16}
// CHECK-NEXT: %b = relax.transpose(%a)
// CHECK-NEXT: relax.return(%b)
relax.func @exact(%x: !relax.tensor<[2, 4], f32>) {
  %a = relax.cast(%x) {dtype = f16} : !relax.tensor<[2, 4], f16>
  %b = relax.transpose(%a) {perm = [1, 0]} : !relax.tensor<[4, 2], f16>
  relax.return(%b)
}
