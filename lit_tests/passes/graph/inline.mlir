// RUN: tilewright-opt %s -p relax-inline | filecheck %s

// The callee stays, as an entry point.
// CHECK-LABEL: relax.func @twice
// CHECK-NEXT: relax.concat(%x, %x) {axis = 0} : !relax.tensor<[n * 2], f32>
relax.func @twice(%x: !relax.tensor<[n], f32>) {
  %y = relax.concat(%x, %x) {axis = 0} : !relax.tensor<[n * 2], f32>
  relax.return(%y)
}

// Each copy takes its caller's dimensions, even one that has the callee's own name.
// CHECK-LABEL: relax.func @main
// CHECK-NEXT: %[[ONCE:.*]] = relax.concat(%x, %x) {axis = 0} : !relax.tensor<[n * 2], f32>
// CHECK-NEXT: %[[AGAIN:.*]] = relax.concat(%[[ONCE]], %[[ONCE]]) {axis = 0} : !relax.tensor<[n * 4], f32>
// CHECK-NEXT: relax.return(%[[AGAIN]])
relax.func @main(%x: !relax.tensor<[n], f32>) {
  %a = relax.call @twice(%x) : !relax.tensor<[n * 2], f32>
  %b = relax.call @twice(%a) : !relax.tensor<[n * 4], f32>
  relax.return(%b)
}
