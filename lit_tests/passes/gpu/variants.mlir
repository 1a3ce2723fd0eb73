// RUN: tilewright-opt %s -p 'tir-schedule-gpu,tir-default-gpu-schedule,tir-narrow-indices' | filecheck %s

// The host chooses between one row, few rows and many. Only the last can need 64-bit indices.
// CHECK-LABEL: tir.func @open_rows
// CHECK: tir.test (n >= 1, 1 >= n)
// CHECK: < 256 blocks(32) {
// CHECK: tir.all_reduce
// CHECK: tir.test (n >= 1, 724 >= n)
// CHECK-NEXT: tir.if
// CHECK-NEXT: blocks
// CHECK: tir.test (1073{{[0-9]+}} >=
// CHECK-NEXT: tir.if
// CHECK-NEXT: blocks
// CHECK: } else {
// CHECK-NEXT: blocks
tir.func @open_rows(%a: !tir.buffer<[n, 64], f32>, %b: !tir.buffer<[1024, 64], f32>,
                    %c: !tir.buffer<[n, 1024], f32>) {
  tir.block "c" spatial(%i < n, %j < 1024) reduce(%k < 64) {
    %x = tir.load %a[%i, %k]
    %y = tir.load %b[%j, %k]
    %p = arith.mulf %x, %y : f32
    tir.store add %p, %c[%i, %j]
  }
}

// CHECK-LABEL: tir.func @fixed_rows
// CHECK-NEXT: blocks
// CHECK-NOT: blocks
tir.func @fixed_rows(%a: !tir.buffer<[512, 64], f32>, %b: !tir.buffer<[1024, 64], f32>,
                     %c: !tir.buffer<[512, 1024], f32>) {
  tir.block "c" spatial(%i < 512, %j < 1024) reduce(%k < 64) {
    %x = tir.load %a[%i, %k]
    %y = tir.load %b[%j, %k]
    %p = arith.mulf %x, %y : f32
    tir.store add %p, %c[%i, %j]
  }
}
