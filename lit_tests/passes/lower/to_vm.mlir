// RUN: tilewright-opt %s -p relax-legalize,relax-find-views,vm-lower | filecheck %s

!t = !relax.tensor<[n, 2], f32>

// The last kernel writes into the output, even through a reshape.
// CHECK-LABEL: vm.func @direct
// CHECK-NEXT: %[[A:.*]] = vm.alloc_tensor
// CHECK-NEXT: vm.call @exp(%{{.*}}, %[[A]])
// CHECK-NEXT: %[[OUT:.*]] = vm.alloc_output {index = 0} : !relax.tensor<[n * 2], f32>
// CHECK-NEXT: %[[B:.*]] = vm.reshape_tensor(%[[OUT]])
// CHECK-NEXT: vm.call @neg(%[[A]], %[[B]])
// CHECK-NOT: vm.copy
relax.func @direct(%x: !t) {
  %a = relax.exp(%x) : !t
  %b = relax.neg(%a) : !t
  %flat = relax.reshape(%b) {shape = [n * 2]} : !relax.tensor<[n * 2], f32>
  relax.return(%flat)
}

// An output must not be the caller's own input.
// CHECK-LABEL: vm.func @identity
// CHECK-NEXT: %[[OUT:.*]] = vm.alloc_output
// CHECK-NEXT: vm.copy(%{{.*}}, %[[OUT]])
relax.func @identity(%x: !t) {
  relax.return(%x)
}

// CHECK-LABEL: vm.func @loop
// CHECK: vm.let {symbols = [i, going], values = [0, 1]}
// CHECK-NEXT: vm.while
// CHECK: vm.call @neg
// CHECK: vm.let {symbols = [i, going], values = [i + 1, 1]}
relax.func @loop(%x: !t) {
  %y = relax.loop(%x) {index = i, limit = n} args(%carried: !t) {
    %next = relax.neg(%carried) : !t
    relax.yield(%next)
  } : !t
  relax.return(%y)
}

// Counters get memory that is cleared once, which kernels share. Other results are planned as usual.
// CHECK-LABEL: vm.func @counting
// CHECK: vm.alloc_tensor
// CHECK-NEXT: %[[ZEROS:.*]] = vm.alloc_storage {slot = [[SLOT:.*]], size = 16, zeroed = 1}
// CHECK-NEXT: %[[COUNTS:.*]] = vm.view_storage(%[[ZEROS]])
// CHECK-NEXT: vm.call @count(%{{.*}}, %{{.*}}, %[[COUNTS]])
// CHECK: vm.alloc_storage {slot = [[SLOT]], size = 16, zeroed = 1}
tir.func @count(%x: !tir.buffer<[4], i32>, %y: !tir.buffer<[4], i32>, %counts: !tir.buffer<[4], i32, counters>) {
  tir.for %i < 4 {
    %count = tir.load %counts[%i]
    tir.store %count, %y[%i]
  }
}
!four = !relax.tensor<[4], i32>
relax.func @counting(%x: !four) {
  %y, %first = relax.call_tir @count(%x) : !four, !four
  %z, %second = relax.call_tir @count(%y) : !four, !four
  relax.return(%z)
}
