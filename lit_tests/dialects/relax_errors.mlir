// RUN: tilewright-opt %s --split-input-file --verify-diagnostics --parsing-diagnostics | filecheck %s

// CHECK: the result's type should be <[n, 3], f32>
relax.func @f(%x: !relax.tensor<[3, n], f32>) {
  %y = relax.transpose(%x) {perm = [1, 0]} : !relax.tensor<[3, n], f32>
  relax.return(%y)
}

// -----
// CHECK: shapes [n] and [m] do not broadcast
relax.func @f(%x: !relax.tensor<[n], f32>, %y: !relax.tensor<[m], f32>) {
  %z = relax.add(%x, %y) : !relax.tensor<[n], f32>
  relax.return(%z)
}

// -----
// CHECK: exp is not defined for int32
relax.func @f(%x: !relax.tensor<[2], i32>) {
  %y = relax.exp(%x) : !relax.tensor<[2], i32>
  relax.return(%y)
}

// -----
// CHECK: cannot multiply <[2, 3], f32> by <[2, 3], f32>
relax.func @f(%x: !relax.tensor<[2, 3], f32>) {
  %y = relax.matmul(%x, %x) : !relax.tensor<[2, 3], f32>
  relax.return(%y)
}

// -----
// CHECK: the slice reaches outside its operand
relax.func @f(%x: !relax.tensor<[4], f32>) {
  %y = relax.slice(%x) {starts = [2], steps = [1], shape = [3]} : !relax.tensor<[3], f32>
  relax.return(%y)
}

// -----
// CHECK: nothing binds the dimension m
relax.func @f(%x: !relax.tensor<[1], f32>) {
  %y = relax.broadcast_to(%x) {shape = [m]} : !relax.tensor<[m], f32>
  relax.return(%y)
}

// -----
// CHECK: the dimension n is already bound
relax.func @f(%x: !relax.tensor<[n], f32>) {
  relax.let {symbols = [n], values = [n * 2]}
  relax.return(%x)
}

// -----
// CHECK: the elements do not fit uint8
relax.func @f() {
  %y = relax.constant {value = [256]} : !relax.tensor<[], ui8>
  relax.return(%y)
}

// -----
// CHECK: a relax.func cannot contain arith.constant
relax.func @f() {
  %y = arith.constant 1 : i64
  relax.return
}

// -----
// CHECK: @kernel takes <[4], f32>, <[4], f32>
tir.func @kernel(%a: !tir.buffer<[4], f32>, %b: !tir.buffer<[4], f32>) {
}
relax.func @f(%x: !relax.tensor<[5], f32>) {
  %y = relax.call_tir @kernel(%x) : !relax.tensor<[4], f32>
  relax.return(%y)
}

// -----
// CHECK: @kernel writes an operand
tir.func @kernel(%a: !tir.buffer<[], f32>, %b: !tir.buffer<[], f32>) {
  %one = arith.constant 1.0 : f32
  tir.store %one, %a[]
}
relax.func @f(%x: !relax.tensor<[], f32>) {
  %y = relax.call_tir @kernel(%x) : !relax.tensor<[], f32>
  relax.return(%y)
}

// -----
// CHECK: there is no relax.func @missing
relax.func @f() {
  relax.call @missing
  relax.return
}

// -----
// CHECK: <[2], f32> does not fit <[3], f32>
relax.func @f(%x: !relax.tensor<[2], f32>, %y: !relax.tensor<[3], f32>) {
  %z = relax.if {condition = 1} {
    relax.yield(%x)
  } else {
    relax.yield(%y)
  } : !relax.tensor<[3], f32>
  relax.return(%z)
}

// -----
// CHECK: relax.softmax has no property 'axes'
relax.func @f(%x: !relax.tensor<[2], f32>) {
  %y = relax.softmax(%x) {axes = [0]} : !relax.tensor<[2], f32>
  relax.return(%y)
}

// -----
// CHECK: %y is not defined
relax.func @f() {
  relax.return(%y)
}

// -----
// CHECK: the state <[4], f32> cannot become <[4], i32>
relax.func @f(%x: !relax.tensor<[4], i32>, %h: !relax.tensor<[4], f32>) states [-1] {
  relax.return(%x)
}

// -----
// CHECK: only a state that grows can have one
relax.func @f(%h: !relax.tensor<[4], f32>) states [-1] rooms [room] {
  relax.return(%h)
}

// -----
// CHECK: needs a result of relax.call_tir that nothing else uses
relax.func @f(%h: !relax.tensor<[n], f32>) states [0] rooms [room] {
  %next = relax.append(%h, %h) {start = n, end = n} : !relax.tensor<[n], f32>
  relax.return(%next)
}

// -----
// CHECK: needs results of relax.call_tir or relax.join from its own block
relax.func @f(%x: !relax.tensor<[n], f32>) {
  %y = relax.join(%x) : !relax.tensor<[n], f32>
  relax.return(%y)
}
