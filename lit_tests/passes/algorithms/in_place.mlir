// RUN: tilewright-opt %s -p relax-legalize,tir-join-in-place | filecheck %s

// CHECK-LABEL: tir.func @fused_matmul_concat
// CHECK: tir.store {{.*}}, %out[%i0, %i1]
// CHECK: tir.block "out" spatial(%i0 < 256, %i1 < 64) reduce
// CHECK: %out[%i0, %i1 + 64]

// A part that is needed again is copied.
// CHECK-LABEL: relax.func @main
// CHECK-NEXT: %a = relax.call_tir @relu(%x)
// CHECK-NEXT: relax.call_tir @fused_matmul_concat(%a, %x, %w)
relax.func @main(%x: !relax.tensor<[256, 64], f32>, %w: !relax.tensor<[64, 64], f32>) {
  %a = relax.relu(%x) : !relax.tensor<[256, 64], f32>
  %b = relax.matmul(%x, %w) : !relax.tensor<[256, 64], f32>
  %c = relax.concat(%a, %b) {axis = 1} : !relax.tensor<[256, 128], f32>
  relax.return(%c, %a)
}
