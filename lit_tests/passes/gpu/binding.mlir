// RUN: tilewright-opt %s -p tir-default-gpu-schedule,tir-verify-memory | filecheck %s
// RUN: not tilewright-opt %s -p tir-verify-memory 2>&1 | filecheck %s --check-prefix=UNBOUND

// UNBOUND: @rows cannot run on a GPU: host code touches the device buffer 'x'
// UNBOUND-SAME: a thread binding is missing; the pass tir-default-gpu-schedule adds one

// A thread for each result. The last block's spare threads do nothing.
// CHECK-LABEL: tir.func @rows
// CHECK: tir.for %[[B:.*]] < ((n + 127) floordiv 128) blocks(128) {
// CHECK-NEXT: tir.for %[[T:.*]] < 128 threads {
// CHECK-NEXT: tir.test (n >= %[[B]] * 128 + %[[T]] + 1)
// CHECK: tir.for %{{.*}} < 8 {
tir.func @rows(%x: !tir.buffer<[n, 8], f32>, %y: !tir.buffer<[n], f32>) {
  tir.block "y" spatial(%i < n) reduce(%k < 8) {
    %v = tir.load %x[%i, %k]
    tir.store add %v, %y[%i]
  }
}

// CHECK-LABEL: tir.func @scalar
// CHECK-NEXT: < 1 blocks(1) {
tir.func @scalar(%a: !tir.buffer<[], f32>, %b: !tir.buffer<[], f32>) {
  tir.block "b" {
    %v = tir.load %a[]
    tir.store %v, %b[]
  }
}

// CHECK-LABEL: tir.func @empty
// CHECK-NEXT: }
tir.func @empty(%a: !tir.buffer<[0], f32>, %b: !tir.buffer<[0], f32>) {
  tir.block "b" spatial(%i < 0) {
    %v = tir.load %a[%i]
    tir.store %v, %b[%i]
  }
}

// A loop with an order keeps it, on one thread.
// CHECK-LABEL: tir.func @in_order
// CHECK-NEXT: < 1 blocks(1) {
// CHECK-NEXT: tir.for %i < n - 1 {
tir.func @in_order(%a: !tir.buffer<[n], f32>) {
  tir.for %i < n - 1 {
    %v = tir.load %a[%i]
    tir.store %v, %a[%i + 1]
  }
}

// A thread cannot have a buffer of open size, so each gets a row of a global one.
// CHECK-LABEL: tir.func @with_scratch
// CHECK-NEXT: tir.alloc : !tir.buffer<[4, n], f32>
// CHECK-NEXT: < 1 blocks(4) {
tir.func @with_scratch(%a: !tir.buffer<[4, n], f32>) {
  tir.for %row < 4 parallel {
    %spare = tir.alloc : !tir.buffer<[n], f32, local>
    tir.for %i < n {
      %v = tir.load %a[%row, n - 1 - %i]
      tir.store %v, %spare[%i]
    }
    tir.for %i < n {
      %v = tir.load %spare[%i]
      tir.store %v, %a[%row, %i]
    }
  }
}

// What is bound already is left alone.
// CHECK-LABEL: tir.func @bound
// CHECK-NEXT: tir.for %b < 3 blocks(64) {
// CHECK-NEXT: tir.for %t < 64 threads {
// CHECK-NEXT: tir.load
tir.func @bound(%x: !tir.buffer<[3, 64], f32>, %y: !tir.buffer<[3, 64], f32>) {
  tir.for %b < 3 blocks(64) {
    tir.for %t < 64 threads {
      %v = tir.load %x[%b, %t]
      tir.store %v, %y[%b, %t]
    }
  }
}

// Only the host can launch, and it cannot read the condition, so one thread takes the branch.
// CHECK-LABEL: tir.func @in_a_branch
// CHECK-NEXT: < 1 blocks(1) {
// CHECK-NEXT: tir.load %flag[]
// CHECK-NEXT: tir.if
// CHECK-NEXT: tir.for %{{.*}} < n {
tir.func @in_a_branch(%flag: !tir.buffer<[], i1>, %x: !tir.buffer<[n], f32>, %y: !tir.buffer<[n], f32>) {
  %taken = tir.load %flag[]
  tir.if %taken {
    tir.block "y" spatial(%i < n) {
      %v = tir.load %x[%i]
      tir.store %v, %y[%i]
    }
  }
}
