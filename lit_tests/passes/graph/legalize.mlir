// RUN: tilewright-opt %s -p relax-legalize | filecheck %s

!t = !relax.tensor<[n, 4], f32>

// CHECK-LABEL: tir.func @matmul
// CHECK-NEXT: tir.block "out" spatial(%i0 < n, %i1 < 4) reduce(%k0 < 4) {
// CHECK: tir.store add %{{.*}}, %out[%i0, %i1]

// A scalar is written into the kernel.
// CHECK-LABEL: tir.func @mul
// CHECK: arith.constant 3.0
// CHECK-NOT: tir.func

// Equal kernels are made once, and a weight stays an operand.
// CHECK-LABEL: relax.func @main
// CHECK-NEXT: %w = relax.constant
// CHECK-NEXT: relax.call_tir @matmul(%x, %w)
// CHECK-NEXT: relax.call_tir @matmul(%a, %w)
// CHECK-NEXT: relax.call_tir @mul(%b)
relax.func @main(%x: !t) {
  %w = relax.constant {value = "w"} : !relax.tensor<[4, 4], f32>
  %three = relax.constant {value = [3.0]} : !relax.tensor<[], f32>
  %a = relax.matmul(%x, %w) : !t
  %b = relax.matmul(%a, %w) : !t
  %c = relax.mul(%b, %three) : !t
  relax.return(%c)
}
