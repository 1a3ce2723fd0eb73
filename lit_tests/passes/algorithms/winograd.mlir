// RUN: tilewright-opt %s -p 'relax-legalize,relax-fuse,tir-mark-constants,tir-winograd{target="llvm -mtriple=x86_64-linux -mcpu=x86-64-v3"}' > %t
// RUN: filecheck %s < %t
// RUN: filecheck %s --check-prefix STEPS < %t

// The weights are transformed by a kernel of their own, which folding then runs.
// CHECK-LABEL: tir.func @winograd_weights
// CHECK-SAME: %out: !tir.buffer<[36, 64, 64], f32>

// A task transforms its tiles, multiplies them point by point, and applies the epilogue.
// CHECK-LABEL: tir.func @fused_winograd_relu
// CHECK-NEXT: tir.for {{.*}}%num_threads{{.*}} parallel
// CHECK-NEXT: %inputs = tir.alloc : !tir.buffer<[36, {{[0-9]+}}, 64], f32, local>
// CHECK: tir.block "products" spatial(%i0 < 36,
// A tile whose outputs may be lost in rounding is computed again, from its pixels.
// CHECK: tir.if
// CHECK: %pixels = tir.alloc
// CHECK: tir.block "out"
// CHECK: arith.maximumf

// CHECK-LABEL: relax.func @main
// CHECK: %[[WEIGHTS:.*]] = relax.call_tir @winograd_weights(%w,
// CHECK-NEXT: relax.call_tir @fused_winograd_relu(%x, %[[WEIGHTS]])
// Windows that skip pixels share no products.
// CHECK-NEXT: relax.call_tir @conv
relax.func @main(%x: !relax.tensor<[1, 224, 224, 64], f32>) {
  %w = relax.constant {value = "w"} : !relax.tensor<[64, 64, 3, 3], f32>
  %a = relax.conv(%x, %w) {strides = [1, 1], dilations = [1, 1], pads = [1, 1, 1, 1], layout = "channels_last"} : !relax.tensor<[1, 224, 224, 64], f32>
  %b = relax.relu(%a) : !relax.tensor<[1, 224, 224, 64], f32>
  %c = relax.conv(%b, %w) {strides = [2, 2], dilations = [1, 1], pads = [1, 1, 1, 1], layout = "channels_last"} : !relax.tensor<[1, 112, 112, 64], f32>
  relax.return(%c)
}

// A layer of few tiles would give few such tasks, so threads share out each step in turn.
// STEPS-LABEL: tir.func @winograd(
// STEPS-NEXT: %inputs = tir.alloc : !tir.buffer<[16, 16, 256], f32>
// STEPS-NEXT: %products = tir.alloc : !tir.buffer<[16, 16, 256], f32>
// STEPS-NEXT: tir.for {{.*}}parallel
// STEPS: {{^    }}tir.block "products" spatial(%i0 < 16, %i1 < 16, %i2 < 256)
// STEPS: {{^    }}tir.for {{.*}}parallel
relax.func @small(%x: !relax.tensor<[1, 8, 8, 256], f32>) {
  %w = relax.constant {value = "v"} : !relax.tensor<[256, 256, 3, 3], f32>
  %a = relax.conv(%x, %w) {strides = [1, 1], dilations = [1, 1], pads = [1, 1, 1, 1], layout = "channels_last"} : !relax.tensor<[1, 8, 8, 256], f32>
  relax.return(%a)
}
