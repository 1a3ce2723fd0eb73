// RUN: tilewright-opt %s -p 'tir-schedule-gpu{target="cuda -arch=sm_80"},tir-insert-barriers' | filecheck %s

// CHECK-LABEL: tir.func @matmul
// CHECK: < 256 blocks(256) {
// CHECK-NEXT: < 8 warps {
// CHECK: tir.alloc : !tir.buffer<[64, 32], f32, local>
// CHECK: < 4 pipelined(4) {
// Each tile is laid out as its source is, so that whole vectors can be copied.
// CHECK-NEXT: tir.alloc : !tir.buffer<[1, 128, 16], f32, swizzled>
// CHECK: < 4 vectorized(4) {
// CHECK: tir.alloc : !tir.buffer<[1, 16, 128], f32, shared>
// CHECK: tir.barrier
// CHECK-NEXT: < 64 matrix {
// CHECK-NEXT: < 32 matrix {
// CHECK-NEXT: < 16 matrix {
// CHECK: tir.store add
// CHECK: tir.barrier
tir.func @matmul(%a: !tir.buffer<[2048, 64], f32>, %b: !tir.buffer<[64, 2048], f32>,
                 %c: !tir.buffer<[2048, 2048], f32>) {
  tir.block "c" spatial(%i < 2048, %j < 2048) reduce(%k < 64) {
    %x = tir.load %a[%i, %k]
    %y = tir.load %b[%k, %j]
    %p = arith.mulf %x, %y : f32
    tir.store add %p, %c[%i, %j]
  }
}

// Too few blocks to fill the GPU: the reduction is split, and the last block joins the parts.
// CHECK-LABEL: tir.func @few_rows
// CHECK: %parts = tir.alloc : !tir.buffer<[32, 4, 64], f32>
// CHECK: blocks
// CHECK: tir.store %{{.*}}, %parts[
// CHECK: tir.arrive(%arrived, %last) {index = (%block.0 mod 2), count = 32}
// CHECK: tir.if
// CHECK: tir.load %parts[31,
// CHECK-NOT: parallel
tir.func @few_rows(%a: !tir.buffer<[4, 4096], f32>, %b: !tir.buffer<[4096, 64], f32>,
                   %c: !tir.buffer<[4, 64], f32>) {
  tir.block "c" spatial(%i < 4, %j < 64) reduce(%k < 4096) {
    %x = tir.load %a[%i, %k]
    %y = tir.load %b[%k, %j]
    %p = arith.mulf %x, %y : f32
    tir.store add %p, %c[%i, %j]
  }
}

// The whole sum fits in one turn, so there is nothing to pipeline.
// CHECK-LABEL: tir.func @halves
// CHECK: < 4 warps {
// CHECK-NOT: pipelined
// CHECK: tir.barrier
// CHECK-NEXT: < 16 matrix {
// CHECK-NEXT: < 32 matrix {
// CHECK-NEXT: < 64 matrix {
tir.func @halves(%a: !tir.buffer<[n, 64], f16>, %b: !tir.buffer<[64, 64], f16>,
                 %c: !tir.buffer<[n, 64], f32>) {
  tir.block "c" spatial(%i < n, %j < 64) reduce(%k < 64) {
    %x = tir.load %a[%i, %k]
    %y = tir.load %b[%k, %j]
    %wide_x = arith.extf %x : f16 to f32
    %wide_y = arith.extf %y : f16 to f32
    %p = arith.mulf %wide_x, %wide_y : f32
    tir.store add %p, %c[%i, %j]
  }
}

// CHECK-LABEL: tir.func @long_rows
// CHECK-NEXT: < n blocks(256) {
// CHECK: < 4096 threads {
// CHECK: tir.all_reduce(%{{.*}}) {combiner = "max"}
tir.func @long_rows(%x: !tir.buffer<[n, 4096], f32>, %y: !tir.buffer<[n], f32>) {
  tir.block "y" spatial(%i < n) reduce(%k < 4096) {
    %v = tir.load %x[%i, %k]
    tir.store max %v, %y[%i]
  }
}

// No rule suits a scalar, so it stays a block.
// CHECK-LABEL: tir.func @scalar
// CHECK-NEXT: tir.block "b"
tir.func @scalar(%a: !tir.buffer<[], f32>, %b: !tir.buffer<[], f32>) {
  tir.block "b" {
    %v = tir.load %a[]
    tir.store %v, %b[]
  }
}
