// RUN: tilewright-opt %s | filecheck %s
// RUN: tilewright-opt %s --print-op-generic | tilewright-opt | filecheck %s

!vector = !relax.tensor<[n * 2], f32>

tir.func @kernel(%a: !tir.buffer<[size], f32>, %b: !tir.buffer<[size], f32>) {
}

// CHECK-LABEL: vm.func @main(%x: !relax.tensor<[n, 2], f32>) names ["x"] -> ["y"] {
vm.func @main(%x: !relax.tensor<[n, 2], f32>) names ["x"] -> ["y"] {
  // CHECK-NEXT: vm.check {condition = n, message = ["x is empty"]}
  vm.check {condition = n, message = ["x is empty"]}
  // CHECK-NEXT: %y = vm.alloc_output {index = 0} : !relax.tensor<[n * 2], f32>
  %y = vm.alloc_output {index = 0} : !vector
  // CHECK-NEXT: %arena = vm.alloc_storage {slot = 0, size = n * 8 + 64} : !vm.storage
  %arena = vm.alloc_storage {slot = 0, size = 64 + 8 * n} : !vm.storage
  // CHECK-NEXT: %spare = vm.view_storage(%arena) {offset = 64}
  %spare = vm.view_storage(%arena) {offset = 64} : !vector
  // CHECK-NEXT: %flat = vm.reshape_tensor(%x) : !relax.tensor<[n * 2], f32>
  %flat = vm.reshape_tensor(%x) : !vector
  // CHECK-NEXT: vm.let {symbols = [turn], values = [0]}
  vm.let {symbols = [turn], values = [0]}
  // CHECK-NEXT: vm.while {condition = -turn + 3} {
  vm.while {condition = 3 - turn} {
    // CHECK-NEXT: vm.call @kernel(%flat, %spare) {dims = [n * 2]}
    vm.call @kernel(%flat, %spare) {dims = [n * 2]}
    vm.let {symbols = [turn], values = [turn + 1]}
  }
  // CHECK:      vm.if {condition = n - 1} {
  // CHECK-NEXT:   vm.copy(%spare, %y)
  // CHECK-NEXT: } else {
  // CHECK-NEXT: }
  vm.if {condition = n - 1} {
    vm.copy(%spare, %y)
  } else {
  }
  // CHECK-NEXT: vm.return(%y)
  vm.return(%y)
}
