// RUN: tilewright-opt %s -p 'tir-schedule-cpu{target="llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64-v3"}' | filecheck %s

// Five rows by two columns each have a vector of partial sums, whose lanes take different terms.
// CHECK-LABEL: tir.func @deep
// CHECK: %packed = tir.alloc : !tir.buffer<[2, 16, 8], f32>
// CHECK: tir.alloc : !tir.buffer<[2, 5, 8], f32, local>
// CHECK: tir.for %k{{.*}} < 8 vectorized(8) {
tir.func @deep(%x: !tir.buffer<[100, 128], f32>, %w: !tir.buffer<[128, 2], f32, constant>, %y: !tir.buffer<[100, 2], f32>) {
  tir.block "y" spatial(%i < 100, %j < 2) reduce(%k < 128) {
    %a = tir.load %x[%i, %k]
    %b = tir.load %w[%k, %j]
    %v = arith.mulf %a, %b : f32
    tir.store add %v, %y[%i, %j]
  }
}

// With so few terms, adding up the lanes would cost more than the idle lanes do.
// CHECK-LABEL: tir.func @shallow
// CHECK-NOT: tir.for %k{{.*}} vectorized
tir.func @shallow(%x: !tir.buffer<[100, 16], f32>, %w: !tir.buffer<[16, 2], f32, constant>, %y: !tir.buffer<[100, 2], f32>) {
  tir.block "y" spatial(%i < 100, %j < 2) reduce(%k < 16) {
    %a = tir.load %x[%i, %k]
    %b = tir.load %w[%k, %j]
    %v = arith.mulf %a, %b : f32
    tir.store add %v, %y[%i, %j]
  }
}
