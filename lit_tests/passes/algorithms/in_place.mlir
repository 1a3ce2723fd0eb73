// RUN: tilewright-opt %s -p relax-legalize,tir-join-in-place | filecheck %s

// CHECK-LABEL: tir.func @fused_matmul_concat
// CHECK: tir.store {{.*}}, %out[%i0, %i1]
// CHECK: tir.block "out" spatial(%i0 < 256, %i1 < 64) reduce
// CHECK: %out[%i0, %i1 + 64]

// A part that is also a result is copied.
// CHECK-LABEL: relax.func @main
// CHECK-NEXT: %a = relax.call_tir @relu(%x)
// CHECK-NEXT: relax.call_tir @fused_matmul_concat(%a, %x, %w)
relax.func @main(%x: !relax.tensor<[256, 64], f32>, %w: !relax.tensor<[64, 64], f32>) {
  %a = relax.relu(%x) : !relax.tensor<[256, 64], f32>
  %b = relax.matmul(%x, %w) : !relax.tensor<[256, 64], f32>
  %c = relax.concat(%a, %b) {axis = 1} : !relax.tensor<[256, 128], f32>
  relax.return(%c, %a)
}

// A part that has another reader is written in its place, and is read there.
// CHECK-LABEL: relax.func @read_again
// CHECK-NEXT: %[[A:.*]] = relax.call_tir @exp(%x) : !relax.tensor<[n, 96], f32>
// CHECK-NEXT: %[[B:.*]] = relax.call_tir @fused_matmul_concat_1(%[[A]], %w, %[[A]])
// CHECK-NEXT: relax.join(%[[A]], %[[B]])
relax.func @read_again(%x: !relax.tensor<[n, 64], f32>, %w: !relax.tensor<[64, 32], f32>) {
  %a = relax.exp(%x) : !relax.tensor<[n, 64], f32>
  %b = relax.matmul(%a, %w) : !relax.tensor<[n, 32], f32>
  %c = relax.concat(%b, %a) {axis = 1} : !relax.tensor<[n, 96], f32>
  relax.return(%c)
}

// Short rows are copied, so that the other reader finds them side by side.
// CHECK-LABEL: relax.func @short_rows
// CHECK-NOT: relax.join
relax.func @short_rows(%x: !relax.tensor<[n, m, 2], f32>) {
  %a = relax.exp(%x) : !relax.tensor<[n, m, 2], f32>
  %b = relax.relu(%a) : !relax.tensor<[n, m, 2], f32>
  %c = relax.concat(%a, %b) {axis = 2} : !relax.tensor<[n, m, 4], f32>
  relax.return(%c)
}

// So is a part that a reader shrinks on the way to the concatenation.
// CHECK-LABEL: relax.func @long_way_round
// CHECK-NOT: relax.join
relax.func @long_way_round(%x: !relax.tensor<[n, 64], f32>, %w: !relax.tensor<[4, n], f32>) {
  %a = relax.neg(%x) : !relax.tensor<[n, 64], f32>
  %b = relax.matmul(%w, %a) : !relax.tensor<[4, 64], f32>
  %c = relax.concat(%a, %x) {axis = 1} : !relax.tensor<[n, 128], f32>
  relax.return(%b, %c)
}
