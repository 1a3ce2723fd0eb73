// RUN: tilewright-opt %s -p 'relax-legalize,relax-fuse,tir-mark-constants,tir-fuse-bands{target="llvm -l2-cache-kb=512"}' | filecheck %s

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
