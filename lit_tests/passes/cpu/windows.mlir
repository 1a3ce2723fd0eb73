// RUN: tilewright-opt %s -p 'relax-legalize,relax-fuse,tir-mark-constants,tir-schedule-cpu{target="llvm -mtriple=aarch64-linux-gnu"}' > %t
// RUN: filecheck %s < %t
// RUN: filecheck %s --check-prefix POOLED < %t

!image = !relax.tensor<[1, h, w, 8], f32>

// A weight that is not a constant may be NaN, and then the padding's zeros count.
// CHECK-LABEL: tir.func @conv_1(
// CHECK: tir.for %k0{{.*}} < 3 unrolled {

// One branch skips a row of the window that is padding.
// CHECK-LABEL: tir.func @conv(
// CHECK: tir.for %k0{{.*}} < 3 {
// CHECK-NEXT: tir.test
// CHECK-NEXT: tir.if
// The pixels below are fetched meanwhile.
// CHECK: tir.prefetch

// The padded copy of an image with three channels keeps its rows whole.
// CHECK-LABEL: tir.func @fused_transpose_conv(
// CHECK: tir.alloc : !tir.buffer<[1, 10, 3, 22], f32>
// CHECK: %sums = tir.alloc : !tir.buffer<[8, 8], f32, local>
relax.func @main(%x: !image, %v: !relax.tensor<[8, 1, 3, 3], f32>, %rgb: !relax.tensor<[1, 3, 8, 20], f32>) {
  %w = relax.constant {value = "w"} : !relax.tensor<[8, 1, 3, 3], f32>
  %u = relax.constant {value = "u"} : !relax.tensor<[8, 3, 3, 3], f32>
  %a = relax.conv(%x, %w) {groups = 8, strides = [1, 1], dilations = [1, 1], pads = [1, 1, 1, 1], layout = "channels_last"} : !image
  %b = relax.conv(%x, %v) {groups = 8, strides = [1, 1], dilations = [1, 1], pads = [0, 1, 2, 1], layout = "channels_last"} : !image
  %pixels = relax.transpose(%rgb) {perm = [0, 2, 3, 1]} : !relax.tensor<[1, 8, 20, 3], f32>
  %c = relax.conv(%pixels, %u) {strides = [1, 1], dilations = [1, 1], pads = [1, 1, 1, 1], layout = "channels_last"} : !relax.tensor<[1, 8, 20, 8], f32>
  relax.return(%a, %b, %c)
}

// A convolution of pooled images gets a low tile, which is less code.
// POOLED-LABEL: tir.func @conv{{.*}}[n, 1, 1, 16]
// POOLED: %sums = tir.alloc : !tir.buffer<[2, 16], f32, local>
relax.func @pooled(%x: !relax.tensor<[n, 1, 1, 16], f32>) {
  %w = relax.constant {value = "p"} : !relax.tensor<[16, 16, 1, 1], f32>
  %a = relax.conv(%x, %w) {strides = [1, 1], dilations = [1, 1], pads = [0, 0, 0, 0], layout = "channels_last"} : !relax.tensor<[n, 1, 1, 16], f32>
  relax.return(%a)
}
