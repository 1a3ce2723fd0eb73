// RUN: tilewright-opt %s -p relax-push-means | filecheck %s

!rows = !relax.tensor<[4, 32], f32>
!row = !relax.tensor<[1, 32], f32>

// The product gets one row in the place of four. The bias is the same for all, so it stays.
// CHECK-LABEL: relax.func @mean_of_rows
// CHECK: %[[QUARTER:.*]] = relax.mul(%x,
// CHECK-NEXT: %[[MEAN:.*]] = relax.reduce(%[[QUARTER]])
// CHECK-NEXT: %[[P:.*]] = relax.matmul(%[[MEAN]], %w) : !relax.tensor<[1, 32], f32>
// CHECK-NEXT: relax.add(%[[P]], %b)
// CHECK-NEXT: relax.return
relax.func @mean_of_rows(%x: !rows, %b: !row) {
  %w = relax.constant {value = [0.5]} : !relax.tensor<[32, 32], f32>
  %p = relax.matmul(%x, %w) : !rows
  %s = relax.add(%p, %b) : !rows
  %y = relax.reduce(%s) {axes = [0], combiner = "mean"} : !row
  relax.return(%y)
}

// CHECK-LABEL: relax.func @maximum
// CHECK: relax.matmul(%x, %w)
relax.func @maximum(%x: !rows) {
  %w = relax.constant {value = [0.5]} : !relax.tensor<[32, 32], f32>
  %p = relax.matmul(%x, %w) : !rows
  %y = relax.reduce(%p) {axes = [0], combiner = "max"} : !row
  relax.return(%y)
}
