// RUN: tilewright-opt %s -p relax-legalize,relax-lift-transform-params | filecheck %s

!t = !relax.tensor<[4, 4], f32>

// CHECK-LABEL: relax.func @main(

// CHECK-LABEL: relax.func @transform_params
// CHECK-NOT: @add
// CHECK: relax.call_tir @transpose
// CHECK-NOT: @add

// What depends on an input stays in the model.
// CHECK-LABEL: relax.func @main_packed
// CHECK-NEXT: relax.call_tir @add
// CHECK-NEXT: relax.return
relax.func @main(%x: !t, %w: !t) weights 1 {
  %turned = relax.transpose(%w) {perm = [1, 0]} : !t
  %y = relax.add(%x, %turned) : !t
  relax.return(%y)
}

// CHECK-LABEL: relax.func @no_weights
// CHECK-NOT: relax.func
relax.func @no_weights(%x: !t) {
  relax.return(%x)
}
