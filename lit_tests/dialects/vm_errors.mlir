// RUN: tilewright-opt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK: result 0 must come from vm.alloc_output with that index
vm.func @f(%x: !relax.tensor<[4], f32>) {
  vm.return(%x)
}

// -----
// CHECK: the view is larger than its source
vm.func @f(%x: !relax.tensor<[n], f32>) {
  %y = vm.reshape_tensor(%x) : !relax.tensor<[n + 1], f32>
  vm.return
}

// -----
// CHECK: a copy cannot change the element type
vm.func @f(%x: !relax.tensor<[4], f32>, %y: !relax.tensor<[4], i32>) {
  vm.copy(%x, %y)
  vm.return
}

// -----
// CHECK: nothing binds the dimension bytes
vm.func @f() {
  %arena = vm.alloc_storage {slot = 0, size = bytes} : !vm.storage
  vm.return
}

// -----
// CHECK: needs one more piece of text than values
vm.func @f() {
  vm.check {condition = 0, message = ["too large"], values = [5]}
  vm.return
}

// -----
// CHECK: there is no tir.func @missing
vm.func @f() {
  vm.call @missing
  vm.return
}

// -----
// CHECK: there is no state 1
vm.func @f(%h: !relax.tensor<[4], f32>) states [-1] {
  vm.keep_state {shape = [4], index = 1}
  vm.return
}
