// RUN: tilewright-opt %s -p relax-cse | filecheck %s

!t = !relax.tensor<[4, 4], f32>

// CHECK-LABEL: relax.func @equal
// CHECK: relax.return(%a, %a, %other_axis)
relax.func @equal(%x: !t) {
  %a = relax.softmax(%x) {axis = 0} : !t
  %b = relax.softmax(%x) {axis = 0} : !t
  %other_axis = relax.softmax(%x) {axis = 1} : !t
  relax.return(%a, %b, %other_axis)
}

// CHECK-LABEL: relax.func @signed_zeros
// CHECK: relax.return(%plus, %minus)
relax.func @signed_zeros() {
  %plus = relax.constant {value = [0.0]} : !t
  %minus = relax.constant {value = [-0.0]} : !t
  relax.return(%plus, %minus)
}

// What a branch computes is not there after it.
// CHECK-LABEL: relax.func @branch
// CHECK: relax.return(%y, %after)
relax.func @branch(%x: !t, %size: !relax.tensor<[n], f32>) {
  %y = relax.if {condition = n} {
    %inside = relax.exp(%x) : !t
    relax.yield(%inside)
  } else {
    relax.yield(%x)
  } : !t
  %after = relax.exp(%x) : !t
  relax.return(%y, %after)
}
