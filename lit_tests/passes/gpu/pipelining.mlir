// RUN: tilewright-opt %s -p tir-pipeline-copies,tir-insert-barriers | filecheck %s

// Two turns are fetched before the loop. The wait is the only barrier that a turn needs.
// CHECK-LABEL: tir.func @three_stages
// CHECK: %tile = tir.alloc : !tir.buffer<[3, 32], f32, shared>
// CHECK-NEXT: tir.for %k < 2 async {
// CHECK-NEXT: tir.test (n >= %k + 1)
// CHECK: tir.store %{{.*}}, %tile[%k, %t]
// CHECK-NOT: tir.barrier
// CHECK: tir.for %k < n {
// CHECK-NEXT: tir.wait {pending = 1}
// CHECK-NEXT: < 1 async {
// CHECK-NEXT: tir.test (n >= %k + 3)
// CHECK: tir.load %x[%k + 2, %t]
// CHECK-NEXT: tir.store %{{.*}}, %tile[((%k + 2) mod 3), %t]
// CHECK-NOT: tir.barrier
// CHECK: tir.load %tile[(%k mod 3),
// CHECK-NOT: tir.barrier
tir.func @three_stages(%x: !tir.buffer<[n, 32], f32>, %y: !tir.buffer<[n, 32], f32>) {
  tir.for %b < 1 blocks(32) {
    tir.for %k < n pipelined(3) {
      %tile = tir.alloc : !tir.buffer<[32], f32, shared>
      tir.for %t < 32 threads {
        %v = tir.load %x[%k, %t]
        tir.store %v, %tile[%t]
      }
      tir.for %t < 32 threads {
        %v = tir.load %tile[31 - %t]
        tir.store %v, %y[%k, %t]
      }
    }
  }
}

// Each turn copies what the turn before it wrote, so no copy can run early.
// CHECK-LABEL: tir.func @carried
// CHECK-NOT: async
// CHECK: tir.for %k < 8 {
// CHECK-NEXT: tir.alloc : !tir.buffer<[32], f32, shared>
// CHECK: tir.barrier
// CHECK: tir.barrier
tir.func @carried(%y: !tir.buffer<[9, 32], f32>) {
  tir.for %b < 1 blocks(32) {
    tir.for %k < 8 pipelined(2) {
      %tile = tir.alloc : !tir.buffer<[32], f32, shared>
      tir.for %t < 32 threads {
        %v = tir.load %y[%k, %t]
        tir.store %v, %tile[%t]
      }
      tir.for %t < 32 threads {
        %v = tir.load %tile[31 - %t]
        tir.store %v, %y[%k + 1, %t]
      }
    }
  }
}
