// RUN: tilewright-opt %s -p 'relax-legalize,relax-fuse,tir-mark-constants,tir-winograd{target="llvm -mtriple=x86_64-linux -mcpu=cascadelake"}' | filecheck %s

// Bytes are transformed in 16 bits. The sums are exact, so nothing is computed again.
// CHECK-LABEL: tir.func @winograd(
// CHECK: %inputs = tir.alloc : !tir.buffer<[36, {{[0-9]+}}, 64], i16
// CHECK-NOT: tir.if
// CHECK-LABEL: relax.func @main
// CHECK: relax.call_tir @winograd(%bytes,
// Wider pixels could overflow in their transform.
// CHECK-NEXT: relax.call_tir @conv{{.*}}(%shorts,
relax.func @main(%bytes: !relax.tensor<[1, 56, 56, 64], ui8>, %shorts: !relax.tensor<[1, 56, 56, 64], i16>) {
  %w = relax.constant {value = "w"} : !relax.tensor<[64, 64, 3, 3], i8>
  %a = relax.conv(%bytes, %w) {strides = [1, 1], dilations = [1, 1], pads = [1, 1, 1, 1], layout = "channels_last", dtype = "int32"} : !relax.tensor<[1, 56, 56, 64], i32>
  %b = relax.conv(%shorts, %w) {strides = [1, 1], dilations = [1, 1], pads = [1, 1, 1, 1], layout = "channels_last", dtype = "int32"} : !relax.tensor<[1, 56, 56, 64], i32>
  relax.return(%a, %b)
}
