// RUN: tilewright-opt %s -p 'relax-legalize,relax-fuse,tir-mark-constants,tir-unpack-in-registers{target="llvm -vector-width=256"}' | filecheck %s

// CHECK-LABEL: relax.func @main
// The codes go eight to a word, beside a scale for each block.
// CHECK: relax.call_tir @pack(%codes, %scales) : {{.*}}, 8, {{[0-9]+}}], ui32>
// CHECK-NEXT: relax.call_tir @matmul_4bit(%x,
// A scale for each term leaves no block to take it out of.
// CHECK-NEXT: relax.call_tir @fused_{{.*}}(%codes, %each)
// CHECK-NEXT: relax.call_tir @matmul(%x,
relax.func @main(%x: !relax.tensor<[n, 64], f32>) {
  %codes = relax.constant {value = "codes"} : !relax.tensor<[64, 48], i32>
  %scales = relax.constant {value = "scales"} : !relax.tensor<[48], f32>
  %each = relax.constant {value = "each"} : !relax.tensor<[64, 48], f32>
  %mask = relax.constant {value = [15]} : !relax.tensor<[], i32>
  %zero = relax.constant {value = [8.0]} : !relax.tensor<[], f32>
  %fields = relax.and(%codes, %mask) : !relax.tensor<[64, 48], i32>
  %floats = relax.cast(%fields) {dtype = f32} : !relax.tensor<[64, 48], f32>
  %centered = relax.sub(%floats, %zero) : !relax.tensor<[64, 48], f32>
  %w = relax.mul(%centered, %scales) : !relax.tensor<[64, 48], f32>
  %a = relax.matmul(%x, %w) : !relax.tensor<[n, 48], f32>
  %fields2 = relax.and(%codes, %mask) : !relax.tensor<[64, 48], i32>
  %floats2 = relax.cast(%fields2) {dtype = f32} : !relax.tensor<[64, 48], f32>
  %centered2 = relax.sub(%floats2, %zero) : !relax.tensor<[64, 48], f32>
  %w2 = relax.mul(%centered2, %each) : !relax.tensor<[64, 48], f32>
  %b = relax.matmul(%x, %w2) : !relax.tensor<[n, 48], f32>
  relax.return(%a, %b)
}
