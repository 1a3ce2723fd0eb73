// RUN: tilewright-opt %s -p 'relax-legalize,tir-schedule-cpu{target="llvm -mtriple=aarch64-linux-gnu"}' | filecheck %s

// Too little work for threads. The tail is a shorter vector.
// CHECK-LABEL: tir.func @neg
// CHECK-NOT: parallel
// CHECK: tir.for %{{.*}} < 4 vectorized(4) {
// CHECK: tir.for %{{.*}} < 3 vectorized(4) {

// A row's statistics are computed beside it, in the thread's own memory.
// CHECK-LABEL: tir.func @softmax
// CHECK-NEXT: tir.for %task{{.*}} parallel {
// CHECK: %peak{{.*}} = tir.alloc : !tir.buffer<{{.*}}, local>
// CHECK: vectorized
// CHECK: math.exp
// CHECK-NOT: parallel

// A loop has an order, which no schedule changes.
// CHECK-LABEL: tir.func @running
// CHECK-NEXT: tir.for %i < 99999 {
// CHECK-NEXT: tir.load
relax.func @main(%small: !relax.tensor<[5, 7], f32>, %rows: !relax.tensor<[n, 100], f32>) {
  %a = relax.neg(%small) : !relax.tensor<[5, 7], f32>
  %b = relax.softmax(%rows) {axis = 1} : !relax.tensor<[n, 100], f32>
  relax.return(%a, %b)
}

tir.func @running(%a: !tir.buffer<[100000], f32>) {
  tir.for %i < 99999 {
    %v = tir.load %a[%i]
    tir.store %v, %a[%i + 1]
  }
}
