// RUN: tilewright-opt %s -p relax-push-slices | filecheck %s

// The slice passes a norm, a product and a sum whose operands have a common source.
// CHECK-LABEL: relax.func @last_row
// CHECK: %[[X:.*]] = relax.slice(%x) {{.*}}starts = [n - 1, 0]
// CHECK-NEXT: %[[H:.*]] = relax.exp(%[[X]]) : !relax.tensor<[1, 8], f32>
// CHECK-NEXT: relax.matmul(%[[H]], %w) : !relax.tensor<[1, 8], f32>
// CHECK-NOT: relax.slice
// CHECK: relax.return
relax.func @last_row(%x: !relax.tensor<[n, 8], f32>, %w: !relax.tensor<[8, 8], f32>) {
  %h = relax.exp(%x) : !relax.tensor<[n, 8], f32>
  %p = relax.matmul(%h, %w) : !relax.tensor<[n, 8], f32>
  %s = relax.add(%h, %p) : !relax.tensor<[n, 8], f32>
  %y = relax.rms_norm(%s) {axes = [1], epsilon = 1.0e-05} : !relax.tensor<[n, 8], f32>
  %z = relax.slice(%y) {starts = [n - 1, 0], steps = [1, 1], shape = [1, 8]} : !relax.tensor<[1, 8], f32>
  relax.return(%z)
}

// Two slices become one, which keeps one row or none.
// CHECK-LABEL: relax.func @twice
// CHECK-NEXT: relax.slice(%x) {{.*}}starts = [15, 0]
// CHECK-NEXT: relax.exp({{.*}}) : !relax.tensor<[min({{.*}}), 8], f32>
// CHECK-NEXT: relax.return
relax.func @twice(%x: !relax.tensor<[16, 8], f32>, %wanted: !relax.tensor<[k], f32>) {
  %y = relax.exp(%x) : !relax.tensor<[16, 8], f32>
  %last = relax.slice(%y) {starts = [15, 0], steps = [1, 1], shape = [1, 8]} : !relax.tensor<[1, 8], f32>
  %z = relax.slice(%last) {starts = [0, 0], steps = [1, 1], shape = [min(k, 1), 8]} : !relax.tensor<[min(k, 1), 8], f32>
  relax.return(%z)
}

// A softmax along the sliced axis reads every row.
// CHECK-LABEL: relax.func @mixes_rows
// CHECK-NEXT: relax.softmax(%x)
relax.func @mixes_rows(%x: !relax.tensor<[16, 8], f32>) {
  %y = relax.softmax(%x) {axis = 0} : !relax.tensor<[16, 8], f32>
  %z = relax.slice(%y) {starts = [15, 0], steps = [1, 1], shape = [1, 8]} : !relax.tensor<[1, 8], f32>
  relax.return(%z)
}

// Something else needs the other rows.
// CHECK-LABEL: relax.func @shared
// CHECK-NEXT: relax.exp(%x)
relax.func @shared(%x: !relax.tensor<[16, 8], f32>) {
  %y = relax.exp(%x) : !relax.tensor<[16, 8], f32>
  %z = relax.slice(%y) {starts = [15, 0], steps = [1, 1], shape = [1, 8]} : !relax.tensor<[1, 8], f32>
  relax.return(%y, %z)
}

// Leaving out one row of 16 saves less than a copy may cost.
// CHECK-LABEL: relax.func @most_rows
// CHECK-NEXT: relax.exp(%x)
relax.func @most_rows(%x: !relax.tensor<[16, 8], f32>) {
  %y = relax.exp(%x) : !relax.tensor<[16, 8], f32>
  %z = relax.slice(%y) {starts = [1, 0], steps = [1, 1], shape = [15, 8]} : !relax.tensor<[15, 8], f32>
  relax.return(%z)
}
