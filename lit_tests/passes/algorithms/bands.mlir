// RUN: tilewright-opt %s -p 'relax-legalize,relax-fuse,tir-mark-constants,tir-fuse-bands{target="llvm -l2-cache-kb=512"}' > %t
// RUN: filecheck %s < %t
// RUN: filecheck %s --check-prefix HALO < %t

// Each thread keeps three rows of the product in a ring, and pools them as they come.
// CHECK-LABEL: tir.func @banded_matmul_max_pool
// CHECK-NEXT: tir.for %band < {{.*}}%num_threads{{.*}} parallel
// CHECK-NEXT: tir.alloc : !tir.buffer<[1, 3, 112, 64], f32, local>

// CHECK-LABEL: relax.func @large
// CHECK: relax.call_tir @banded_matmul_max_pool(%x, %w)
relax.func @large(%x: !relax.tensor<[1, 112, 112, 8], f32>) {
  %w = relax.constant {value = "w"} : !relax.tensor<[8, 64], f32>
  %a = relax.matmul(%x, %w) : !relax.tensor<[1, 112, 112, 64], f32>
  %b = relax.pool(%a) {size = [3, 3], combiner = "max", strides = [2, 2], dilations = [1, 1], pads = [1, 1, 1, 1], layout = "channels_last"} : !relax.tensor<[1, 56, 56, 64], f32>
  relax.return(%b)
}

// What fits in the cache whole gains nothing.
// CHECK-LABEL: relax.func @small
// CHECK: relax.call_tir @matmul
// CHECK-NEXT: relax.call_tir @max_pool
relax.func @small(%x: !relax.tensor<[1, 32, 32, 8], f32>) {
  %w = relax.constant {value = "w"} : !relax.tensor<[8, 64], f32>
  %a = relax.matmul(%x, %w) : !relax.tensor<[1, 32, 32, 64], f32>
  %b = relax.pool(%a) {size = [3, 3], combiner = "max", strides = [2, 2], dilations = [1, 1], pads = [1, 1, 1, 1], layout = "channels_last"} : !relax.tensor<[1, 16, 16, 64], f32>
  relax.return(%b)
}

// A task pads just the three rows that it reads, whatever the size of the image.
// HALO-LABEL: tir.func @banded_conv
// HALO-NEXT: tir.for %band < {{.*}} parallel
// HALO: tir.alloc : !tir.buffer<[1, 3, w + 2, 8], f32, local>
relax.func @padded(%x: !relax.tensor<[n, h, w, 8], f32>) {
  %f = relax.constant {value = "f"} : !relax.tensor<[4, 8, 3, 3], f32>
  %a = relax.conv(%x, %f) {strides = [1, 1], dilations = [1, 1], pads = [1, 1, 1, 1], layout = "channels_last"} : !relax.tensor<[n, h, w, 4], f32>
  relax.return(%a)
}

// A text may be a single token, which would be a single task.
// CHECK-LABEL: relax.func @text
// CHECK-NOT: @banded
relax.func @text(%x: !relax.tensor<[n, tokens, 8], f32>) {
  %up = relax.constant {value = "up"} : !relax.tensor<[8, 2048], f32>
  %down = relax.constant {value = "down"} : !relax.tensor<[2048, 8], f32>
  %a = relax.matmul(%x, %up) : !relax.tensor<[n, tokens, 2048], f32>
  %b = relax.matmul(%a, %down) : !relax.tensor<[n, tokens, 8], f32>
  relax.return(%b)
}
