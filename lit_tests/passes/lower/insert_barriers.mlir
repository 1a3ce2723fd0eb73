// RUN: tilewright-opt %s -p tir-insert-barriers | filecheck %s

!t = !tir.buffer<[n], f32>

// CHECK-LABEL: tir.func @main
tir.func @main(%x: !t, %a: !t, %b: !t, %y: !t) {
  // CHECK: tir.for %first
  tir.for %first < n parallel {
    %v = tir.load %x[%first]
    tir.store %v, %a[%first]
  }
  // Reading the same buffer is no race.
  // CHECK-NOT: tir.barrier
  // CHECK: tir.for %second
  tir.for %second < n parallel {
    %v = tir.load %x[%second]
    tir.store %v, %b[%second]
  }
  // CHECK: tir.barrier
  // CHECK-NEXT: tir.for %third
  tir.for %third < n parallel {
    %v = tir.load %a[n - 1 - %third]
    tir.store %v, %y[%third]
  }
}

// One turn's threads must finish before the next turn's start.
// CHECK-LABEL: tir.func @repeated
// CHECK: tir.store
// CHECK-NEXT: }
// CHECK-NEXT: tir.barrier
tir.func @repeated(%a: !tir.buffer<[4, n], f32>) {
  tir.for %turn < 3 {
    tir.for %i < n parallel {
      %v = tir.load %a[%turn, n - 1 - %i]
      tir.store %v, %a[%turn + 1, %i]
    }
  }
}
