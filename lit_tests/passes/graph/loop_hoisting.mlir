// RUN: tilewright-opt %s -p relax-hoist-from-loops | filecheck %s

// The square of the weight is made once, and multiplies the five rows that the loop reads at once.
// CHECK-LABEL: relax.func @rows
// CHECK-NEXT: %square = relax.matmul(%w, %w)
// CHECK-NEXT: relax.slice(%x) {{.*}} : !relax.tensor<[5, 8], f32>
// CHECK: %[[ALL:.*]] = relax.matmul({{.*}}, %square) : !relax.tensor<[5, 1, 8], f32>
// CHECK-NEXT: relax.loop
// CHECK-NEXT: relax.slice(%[[ALL]]) {starts = [i, 0, 0]
// CHECK-NOT: relax.matmul
// CHECK: relax.return
relax.func @rows(%x: !relax.tensor<[9, 8], f32>, %w: !relax.tensor<[8, 8], f32>) {
  %y = relax.loop {index = i, limit = 5} {
    %square = relax.matmul(%w, %w) : !relax.tensor<[8, 8], f32>
    %row = relax.slice(%x) {starts = [i, 0], steps = [1, 1], shape = [1, 8]} : !relax.tensor<[1, 8], f32>
    %p = relax.matmul(%row, %square) : !relax.tensor<[1, 8], f32>
    relax.yield(%p)
  } : !relax.tensor<[5, 1, 8], f32>
  relax.return(%y)
}

// The reshape is safe only after the check, and the broadcast costs nothing once it is fused.
// CHECK-LABEL: relax.func @stays
// CHECK-NEXT: relax.loop
relax.func @stays(%x: !relax.tensor<[n], f32>, %c: !relax.tensor<[1], f32>, %h: !relax.tensor<[8], f32>) {
  %y = relax.loop(%h) {index = i, limit = n} args(%a: !relax.tensor<[8], f32>) {
    relax.check {condition = min(n, 1), message = ["empty"]}
    %r = relax.reshape(%x) {shape = [8]} : !relax.tensor<[8], f32>
    %b = relax.broadcast_to(%c) {shape = [8]} : !relax.tensor<[8], f32>
    %s = relax.add(%r, %b) : !relax.tensor<[8], f32>
    %t = relax.add(%s, %a) : !relax.tensor<[8], f32>
    relax.yield(%t)
  } : !relax.tensor<[8], f32>
  relax.return(%y)
}
