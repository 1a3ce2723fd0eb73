// RUN: tilewright-opt %s -p relax-recognize-attention | filecheck %s

!rows = !relax.tensor<[1, 2, n, 8], f32>
!columns = !relax.tensor<[1, 2, 8, n], f32>
!scores = !relax.tensor<[1, 2, n, n], f32>

// CHECK-LABEL: relax.func @masked
// CHECK-NOT: relax.matmul
// CHECK: relax.attention(%{{.*}}, %{{.*}}, %{{.*}}, %{{.*}}) {scale = 0.25} : !relax.tensor<[1, n, 2, 8], f32>
// CHECK-NOT: relax.matmul
relax.func @masked(%q: !rows, %k: !columns, %v: !rows, %mask: !relax.tensor<[n], f32>) {
  %four = relax.constant {value = [4.0]} : !relax.tensor<[], f32>
  %dots = relax.matmul(%q, %k) : !scores
  %scaled = relax.div(%dots, %four) : !scores
  %masked = relax.add(%mask, %scaled) : !scores
  %weights = relax.softmax(%masked) {axis = 3} : !scores
  %y = relax.matmul(%weights, %v) : !rows
  relax.return(%y)
}

// CHECK-LABEL: relax.func @over_queries
// CHECK-NOT: relax.attention
relax.func @over_queries(%q: !rows, %k: !columns, %v: !rows) {
  %dots = relax.matmul(%q, %k) : !scores
  %weights = relax.softmax(%dots) {axis = 2} : !scores
  %y = relax.matmul(%weights, %v) : !rows
  relax.return(%y)
}

// The batch and the heads are one axis, except where the mask is added.
// CHECK-LABEL: relax.func @regrouped
// CHECK: relax.attention({{.*}} : !relax.tensor<[3, n, 2, 8], f32>
relax.func @regrouped(%q: !relax.tensor<[6, n, 8], f32>, %k: !relax.tensor<[6, 8, n], f32>, %mask: !relax.tensor<[3, 1, 1, n], f32>) {
  %dots = relax.matmul(%q, %k) : !relax.tensor<[6, n, n], f32>
  %apart = relax.reshape(%dots) {shape = [3, 2, n, n]} : !relax.tensor<[3, 2, n, n], f32>
  %masked = relax.add(%apart, %mask) : !relax.tensor<[3, 2, n, n], f32>
  %merged = relax.reshape(%masked) {shape = [6, n, n]} : !relax.tensor<[6, n, n], f32>
  %weights = relax.softmax(%merged) {axis = 2} : !relax.tensor<[6, n, n], f32>
  %y = relax.matmul(%weights, %q) : !relax.tensor<[6, n, 8], f32>
  relax.return(%y)
}

// The scores broadcast to the mask's keys, and the weights to the values' batch.
// CHECK-LABEL: relax.func @spread
// CHECK-NOT: relax.softmax
// CHECK: relax.attention({{.*}} : !relax.tensor<[c, n, 2, 8], f32>
relax.func @spread(%q: !relax.tensor<[b, 2, n, 8], f32>, %k: !relax.tensor<[b, 2, 8, k], f32>, %v: !relax.tensor<[c, 2, m, 8], f32>, %mask: !relax.tensor<[b, 1, 1, m], f32>) {
  %dots = relax.matmul(%q, %k) : !relax.tensor<[b, 2, n, k], f32>
  %wide = relax.broadcast_to(%dots) {shape = [b, 2, n, m]} : !relax.tensor<[b, 2, n, m], f32>
  %masked = relax.add(%wide, %mask) : !relax.tensor<[b, 2, n, m], f32>
  %weights = relax.softmax(%masked) {axis = 3} : !relax.tensor<[b, 2, n, m], f32>
  %many = relax.broadcast_to(%weights) {shape = [c, 2, n, m]} : !relax.tensor<[c, 2, n, m], f32>
  %y = relax.matmul(%many, %v) : !relax.tensor<[c, 2, n, 8], f32>
  relax.return(%y)
}

// A weight that is repeated for each key after the softmax is not divided among them.
// CHECK-LABEL: relax.func @spread_over_keys
// CHECK-NOT: relax.attention
relax.func @spread_over_keys(%q: !rows, %k: !relax.tensor<[1, 2, 8, k], f32>, %v: !rows) {
  %dots = relax.matmul(%q, %k) : !relax.tensor<[1, 2, n, k], f32>
  %weights = relax.softmax(%dots) {axis = 3} : !relax.tensor<[1, 2, n, k], f32>
  %wide = relax.broadcast_to(%weights) {shape = [1, 2, n, n]} : !scores
  %y = relax.matmul(%wide, %v) : !rows
  relax.return(%y)
}
