// RUN: tilewright-opt %s -p 'relax-online-softmax{target="cuda -arch=sm_80"},tir-schedule-gpu' | filecheck %s

// Keys and values are staged. The scores stay in each warp's registers, between its two products.
// CHECK-LABEL: tir.func @attention
// CHECK-NEXT: < 8 blocks(128) {
// CHECK-NEXT: < 4 warps {
// CHECK: < 4 pipelined(2) {
// CHECK-NEXT: %keys = tir.alloc : !tir.buffer<[64, 32], f16, swizzled>
// CHECK: %values = tir.alloc : !tir.buffer<[64, 32], f16, swizzled>
// CHECK: < 16 matrix {
// CHECK: tir.load %keys[
// CHECK: %weights = tir.alloc : !tir.buffer<[16, 64], f16, local>
// CHECK: tir.load %values[

// CHECK-LABEL: relax.func @main
// CHECK-NEXT: relax.call_tir @attention(%x, %x, %x)
// No tile of such deep heads fits in shared memory.
// CHECK-NEXT: relax.attention(%deep, %deep, %deep)
relax.func @main(%x: !relax.tensor<[1, 200, 2, 32], f16>, %deep: !relax.tensor<[1, 200, 2, 4096], f16>) {
  %a = relax.attention(%x, %x, %x) {scale = 0.25} : !relax.tensor<[1, 200, 2, 32], f16>
  %b = relax.attention(%deep, %deep, %deep) {scale = 0.25} : !relax.tensor<[1, 200, 2, 4096], f16>
  relax.return(%a, %b)
}
