// RUN: tilewright-opt %s -p relax-fold-scales | filecheck %s

!t = !relax.tensor<[2, 2], f32>

// CHECK-LABEL: relax.func @by_column
// CHECK: %[[W:.*]] = relax.constant {value = [10.0, 200.0, 30.0, 400.0]}
// CHECK-NEXT: %[[Y:.*]] = relax.matmul(%x, %[[W]])
// CHECK-NEXT: relax.return(%[[Y]])
relax.func @by_column(%x: !t) {
  %w = relax.constant {value = [1.0, 2.0, 3.0, 4.0]} : !t
  %scale = relax.constant {value = [10.0, 100.0]} : !relax.tensor<[2], f32>
  %product = relax.matmul(%x, %w) : !t
  %y = relax.mul(%product, %scale) : !t
  relax.return(%y)
}

// CHECK-LABEL: relax.func @by_row
// CHECK: relax.mul(%product, %scale)
relax.func @by_row(%x: !t) {
  %w = relax.constant {value = [1.0, 2.0, 3.0, 4.0]} : !t
  %scale = relax.constant {value = [10.0, 100.0]} : !relax.tensor<[2, 1], f32>
  %product = relax.matmul(%x, %w) : !t
  %y = relax.mul(%product, %scale) : !t
  relax.return(%y)
}
