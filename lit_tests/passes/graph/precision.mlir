// RUN: tilewright-opt %s -p 'relax-round-products{target="llvm -mtriple=x86_64-linux -mcpu=znver4 -precision=bfloat16"}' | filecheck %s
// RUN: tilewright-opt %s -p 'relax-round-products{target="llvm -mtriple=x86_64-linux -mcpu=znver4"}' | filecheck %s --check-prefix=SAME
// RUN: tilewright-opt %s -p 'relax-round-products{target="llvm -mtriple=x86_64-linux -mcpu=znver3 -precision=bfloat16"}' | filecheck %s --check-prefix=SAME

// Without the option nothing is rounded, and without the instruction only constants are.
// SAME-NOT: bf16

// One cast serves both products, and comes before the view. An odd sum gets one more term.
// CHECK-LABEL: relax.func @shared
// CHECK: %[[X:.*]] = relax.relu(%x)
// CHECK-NEXT: %[[ROUNDED:.*]] = relax.cast(%[[X]]) {dtype = bf16}
// CHECK: %[[ROWS:.*]] = relax.reshape(%[[ROUNDED]])
// CHECK: relax.pad(%[[ROWS]], {{.*}} : !relax.tensor<[6, 18], bf16>
// CHECK: relax.matmul({{.*}}) {dtype = "float32"} : !relax.tensor<[6, 5], f32>
// CHECK: relax.pad(%[[ROUNDED]],
relax.func @shared(%x: !relax.tensor<[2, 3, 17], f32>, %w: !relax.tensor<[17, 5], f32>) {
  %a = relax.relu(%x) : !relax.tensor<[2, 3, 17], f32>
  %rows = relax.reshape(%a) {shape = [6, 17]} : !relax.tensor<[6, 17], f32>
  %y = relax.matmul(%rows, %w) : !relax.tensor<[6, 5], f32>
  %z = relax.matmul(%a, %w) : !relax.tensor<[2, 3, 5], f32>
  relax.return(%y, %z)
}

// A short sum and a depthwise convolution would gain nothing.
// CHECK-LABEL: relax.func @no_gain
// CHECK-NOT: bf16
relax.func @no_gain(%x: !relax.tensor<[n, 2], f32>, %w: !relax.tensor<[2, 32], f32>, %image: !relax.tensor<[1, 8, 40], f32>, %filters: !relax.tensor<[8, 1, 31], f32>) {
  %y = relax.matmul(%x, %w) : !relax.tensor<[n, 32], f32>
  %z = relax.conv(%image, %filters) {strides = [1], dilations = [1], pads = [0, 0], groups = 8} : !relax.tensor<[1, 8, 10], f32>
  relax.return(%y, %z)
}
