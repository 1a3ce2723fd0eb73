// RUN: tilewright-opt %s -p relax-legalize,tir-mark-constants,tir-strassen | filecheck %s

// CHECK-LABEL: tir.func @matmul_strassen
// CHECK-SAME: !tir.buffer<[7, 384, 384], f32, constant>
// CHECK: tir.block "products" spatial(%i0 < 7, %i1 < 128, {{.*}}) reduce(%k0 < 384)
// CHECK: tir.prefetch(%out)

// CHECK-LABEL: relax.func @main
// CHECK: %[[SUMS:.*]] = relax.call_tir @strassen_weights(%square,
// CHECK-NEXT: relax.call_tir @matmul_strassen(%x, %[[SUMS]])
// With few columns, the sums of the rows would cost more than the product that they save.
// CHECK-NEXT: relax.call_tir @matmul{{.*}}(%a, %narrow)
relax.func @main(%x: !relax.tensor<[256, 768], f32>) {
  %square = relax.constant {value = "square"} : !relax.tensor<[768, 768], f32>
  %narrow = relax.constant {value = "narrow"} : !relax.tensor<[768, 128], f32>
  %a = relax.matmul(%x, %square) : !relax.tensor<[256, 768], f32>
  %b = relax.matmul(%a, %narrow) : !relax.tensor<[256, 128], f32>
  relax.return(%b)
}
