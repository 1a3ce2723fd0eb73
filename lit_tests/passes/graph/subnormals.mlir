// RUN: tilewright-opt %s -p relax-flush-subnormals | filecheck %s

!t = !relax.tensor<[2, 2], f32>

// CHECK-LABEL: relax.func @decayed
// CHECK: relax.constant {value = [1.0, 0.0, 0.0, 4.0]}
// CHECK: relax.constant {value = [0.0, 0.5]}
relax.func @decayed(%x: !t) {
  %w = relax.constant {value = [1.0, 1.0e-40, -1.0e-39, 4.0]} : !t
  %product = relax.matmul(%x, %w) : !t
  %bias = relax.constant {value = [-1.0e-40, 0.5]} : !relax.tensor<[2], f32>
  %y = relax.add(%product, %bias) : !t
  relax.return(%y)
}

// Weights that are all tiny are meant so, and so is a constant that is no weight.
// CHECK-LABEL: relax.func @tiny
// CHECK: relax.matmul(%x, %w)
// CHECK-NEXT: relax.mul(%product, %scale)
relax.func @tiny(%x: !t) {
  %w = relax.constant {value = [1.0e-37, 1.0e-40, 1.0e-39, 0.0]} : !t
  %scale = relax.constant {value = [1.0e-40, 0.5]} : !relax.tensor<[2], f32>
  %product = relax.matmul(%x, %w) : !t
  %y = relax.mul(%product, %scale) : !t
  relax.return(%y)
}
