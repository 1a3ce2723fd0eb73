// RUN: tilewright-opt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK: 2 indices for rank 1
tir.func @f(%a: !tir.buffer<[4], f32>) {
  %v = tir.load %a[0, 0]
}

// -----
// CHECK: a value of type f64 for a buffer of float32
tir.func @f(%a: !tir.buffer<[4], f32>) {
  %v = arith.constant 1.0 : f64
  tir.store %v, %a[0]
}

// -----
// CHECK: a constant buffer cannot be written
tir.func @f(%a: !tir.buffer<[4], f32, constant>) {
  %v = tir.load %a[1]
  tir.store %v, %a[0]
}

// -----
// CHECK: %j is not the variable of an enclosing loop or block
tir.func @f(%a: !tir.buffer<[4], f32>) {
  %v = tir.load %a[%j]
  tir.store %v, %a[0]
}

// -----
// CHECK: uses a value that was loaded before a store to the same buffer
tir.func @f(%a: !tir.buffer<[2], f32>) {
  %first = tir.load %a[0]
  %second = tir.load %a[1]
  tir.store %first, %a[1]
  tir.store %second, %a[0]
}

// -----
// CHECK: block 'sum' reduces %k without a combiner
tir.func @f(%a: !tir.buffer<[4], f32>, %b: !tir.buffer<[], f32>) {
  tir.block "sum" reduce(%k < 4) {
    %v = tir.load %a[%k]
    tir.store %v, %b[]
  }
}

// -----
// CHECK: block 'shift' reads an element that another of its points writes
tir.func @f(%a: !tir.buffer<[9], f32>) {
  tir.block "shift" spatial(%i < 8) {
    %v = tir.load %a[%i]
    tir.store %v, %a[%i + 1]
  }
}

// -----
// CHECK: vectorized loop %i carries a dependence through 'a'
tir.func @f(%a: !tir.buffer<[9], f32>) {
  tir.for %i < 8 vectorized(8) {
    %v = tir.load %a[%i]
    tir.store %v, %a[%i + 1]
  }
}

// -----
// CHECK: vectorized loop %i carries a dependence through 'counts'
tir.func @f(%ids: !tir.buffer<[8], i64>, %counts: !tir.buffer<[4], i64>) {
  tir.for %i < 8 vectorized(8) {
    %id = tir.load %ids[%i]
    tir.store add %id, %counts[at(%id)]
  }
}

// -----
// CHECK: parallel loop %i carries a dependence through 'a'
tir.func @f(%a: !tir.buffer<[n], f32>) {
  tir.for %i < n - 1 parallel {
    %v = tir.load %a[%i]
    tir.store %v, %a[%i + 1]
  }
}

// -----
// CHECK: parallel loop %i carries a dependence through 'total'
tir.func @f(%a: !tir.buffer<[n], f32>, %total: !tir.buffer<[], f32>) {
  tir.for %i < n parallel {
    %v = tir.load %a[%i]
    tir.store add %v, %total[]
  }
}

// -----
// CHECK: loop %i may be longer than its 8 lanes
tir.func @f(%a: !tir.buffer<[n], f32>) {
  tir.for %i < n vectorized(8) {
  }
}

// -----
// CHECK: unrolled loop %i needs a constant extent
tir.func @f(%a: !tir.buffer<[n], f32>) {
  tir.for %i < n unrolled {
  }
}

// -----
// CHECK: buffer 'shared' is nested, so must be local
tir.func @f() {
  tir.for %i < 2 {
    %shared = tir.alloc : !tir.buffer<[4], f32>
  }
}

// -----
// CHECK: a kernel cannot contain math.ctpop
tir.func @f(%a: !tir.buffer<[], i32>) {
  %v = tir.load %a[]
  %bits = math.ctpop %v : i32
}

// -----
// CHECK: %num_threads is the size of the team; name the loop otherwise
tir.func @f() {
  tir.for %num_threads < 2 {
  }
}
