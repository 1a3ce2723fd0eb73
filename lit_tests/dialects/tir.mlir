// RUN: tilewright-opt %s | filecheck %s
// RUN: tilewright-opt %s --print-op-generic | tilewright-opt | filecheck %s

// CHECK-LABEL: tir.func @blocks(%x: !tir.buffer<[n, 8], f32>, %w: !tir.buffer<[8], f32, constant>, %y: !tir.buffer<[n], f32>) {
tir.func @blocks(%x: !tir.buffer<[n, 8], f32>, %w: !tir.buffer<[8], f32, constant>, %y: !tir.buffer<[n], f32>) {
  // CHECK: tir.block "dot" spatial(%i < n) reduce(%k < 8) {
  tir.block "dot" spatial(%i < n) reduce(%k < 8) {
    // CHECK-NEXT: %a = tir.load %x[%i - 1, %k] if (%i >= 1)
    %a = tir.load %x[%i - 1, %k] if (%i - 1 >= 0)
    %b = tir.load %w[%k]
    %term = arith.mulf %a, %b : f32
    // CHECK: tir.store add %term, %y[%i]
    tir.store add %term, %y[%i]
  }
}

// CHECK-LABEL: tir.func @loops
tir.func @loops(%x: !tir.buffer<[n], ui8>, %ids: !tir.buffer<[n], i64>, %y: !tir.buffer<[n], ui8>) {
  // CHECK: tir.for %task < ((n + 7) floordiv 8) parallel {
  tir.for %task < (n + 7) floordiv 8 parallel {
    // CHECK-NEXT: %tile = tir.alloc : !tir.buffer<[2], i64, local>
    %tile = tir.alloc : !tir.buffer<[2], i64, local>
    // CHECK-NEXT: tir.prefetch(%x) {offset = %task * 8 + 64}
    tir.prefetch(%x) {offset = %task * 8 + 64}
    // CHECK-NEXT: tir.for %j < 2 unrolled {
    tir.for %j < 2 unrolled {
      // CHECK-NEXT: %place = tir.index %j + %task
      %place = tir.index %task + %j
      tir.store %place, %tile[%j]
    }
    // CHECK: tir.for %lane < min(n - %task * 8, 8) vectorized(8) {
    tir.for %lane < min(8, n - %task * 8) vectorized(8) {
      %id = tir.load %ids[%task * 8 + %lane]
      // CHECK: tir.load %x[at(%id)]
      %v = tir.load %x[at(%id)]
      tir.store %v, %y[%task * 8 + %lane]
    }
  }
  // CHECK: tir.barrier
  tir.barrier
  // CHECK-NEXT: %some = tir.test (n >= 1, 9 >= n)
  %some = tir.test (n >= 1, 9 >= n)
  // CHECK-NEXT: tir.if %some {
  tir.if %some {
    %first = tir.load %x[0]
    tir.store max %first, %y[0]
  // CHECK: } else {
  } else {
    tir.barrier
  }
}
