// RUN: tilewright-opt %s -p 'relax-online-softmax{target="llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64-v3"}' | filecheck %s

// Six heads share two, so four parts of the keys make eight tasks, and then each head is joined.
// CHECK-LABEL: tir.func @attention
// CHECK: tir.for %part < 8 parallel {
// CHECK: tir.prefetch
// CHECK: tir.for %join < 6 parallel {
// With several queries, the keys are not split. A mask for each query may hide a block of them.
// CHECK-LABEL: tir.func @attention_1
// CHECK-NOT: %part
// CHECK: tir.block "gap{{[0-9]*}}"
// CHECK: tir.if

// CHECK-LABEL: relax.func @main
// One query reads the cache itself, and not its repeated heads.
// CHECK: relax.call_tir @attention(%one, %keys, %keys, %cache, %cache)
// CHECK: relax.call_tir @attention_1(%many, %keys, %keys, %mask)
relax.func @main(%one: !relax.tensor<[1, 1, 6, 8], f32>, %many: !relax.tensor<[1, 9, 6, 8], f32>, %cache: !relax.tensor<[1, 300, 2, 1, 8], f32>, %mask: !relax.tensor<[300, 9], i1>) {
  %repeated = relax.broadcast_to(%cache) {shape = [1, 300, 2, 3, 8]} : !relax.tensor<[1, 300, 2, 3, 8], f32>
  %keys = relax.reshape(%repeated) {shape = [1, 300, 6, 8]} : !relax.tensor<[1, 300, 6, 8], f32>
  %a = relax.attention(%one, %keys, %keys) {scale = 0.25} : !relax.tensor<[1, 1, 6, 8], f32>
  %b = relax.attention(%many, %keys, %keys, %mask) {scale = 0.25} : !relax.tensor<[1, 9, 6, 8], f32>
  relax.return(%a, %b)
}
