// RUN: tilewright-opt %s -p 'relax-online-softmax{target="llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64-v3"}' | filecheck %s

// No buffer holds all n × n scores.
// CHECK-LABEL: tir.func @attention
// CHECK-NOT: tir.alloc
// CHECK: tir.for %task < {{.*}} parallel {
// CHECK: tir.for %keys < {{.*}}n{{.*}} {
// CHECK: tir.alloc : !tir.buffer<[{{[0-9]+, [0-9]+}}], f32, local>
// CHECK: math.exp

// CHECK-LABEL: relax.func @main
// CHECK-NEXT: relax.call_tir @attention(%x, %x, %x)
// A tile needs a known depth.
// CHECK-NEXT: relax.attention(%open, %open, %open)
relax.func @main(%x: !relax.tensor<[1, n, 2, 8], f32>, %open: !relax.tensor<[1, n, 2, d], f32>) {
  %a = relax.attention(%x, %x, %x) {scale = 0.25} : !relax.tensor<[1, n, 2, 8], f32>
  %b = relax.attention(%open, %open, %open) {scale = 0.25} : !relax.tensor<[1, n, 2, d], f32>
  relax.return(%a, %b)
}
