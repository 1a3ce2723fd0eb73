// RUN: tilewright-opt %s -p 'relax-legalize,relax-fuse,tir-mark-constants,tir-unpack-in-registers{target="llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64-v3"}' | filecheck %s

// CHECK-LABEL: relax.func @main
// Each 32 terms of a row become bytes, a scale and an offset. The epilogue stays in the product.
// CHECK: relax.call_tir @round_rows(%x) : !relax.tensor<[2, n, 32], i8>, !relax.tensor<[2, n], f32>, !relax.tensor<[2, n], i32>
// CHECK-NEXT: relax.call_tir @fused_matmul_relu_4bit(
// A product that does not allow rounding reads the floats.
// CHECK-NOT: @round_rows
// CHECK: relax.call_tir @matmul_4bit(%x,
relax.func @main(%x: !relax.tensor<[n, 64], f32>) {
  %codes = relax.constant {value = "codes"} : !relax.tensor<[64, 48], i32>
  %scales = relax.constant {value = "scales"} : !relax.tensor<[48], f32>
  %mask = relax.constant {value = [15]} : !relax.tensor<[], i32>
  %zero = relax.constant {value = [8.0]} : !relax.tensor<[], f32>
  %fields = relax.and(%codes, %mask) : !relax.tensor<[64, 48], i32>
  %floats = relax.cast(%fields) {dtype = f32} : !relax.tensor<[64, 48], f32>
  %centered = relax.sub(%floats, %zero) : !relax.tensor<[64, 48], f32>
  %w = relax.mul(%centered, %scales) : !relax.tensor<[64, 48], f32>
  %a = relax.matmul(%x, %w) {optional_bytes = 1} : !relax.tensor<[n, 48], f32>
  %positive = relax.relu(%a) : !relax.tensor<[n, 48], f32>
  %b = relax.matmul(%x, %w) : !relax.tensor<[n, 48], f32>
  relax.return(%positive, %b)
}
