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
