// RUN: tilewright-opt %s -p vm-plan-memory | filecheck %s

!t = !relax.tensor<[16], f32>

// The third tensor takes the place of the first.
// CHECK-LABEL: vm.func @chain
// CHECK-NEXT: %[[ARENA:.*]] = vm.alloc_storage {slot = 0, size = 128}
// CHECK: %a = vm.view_storage(%[[ARENA]]) :
// CHECK: %b = vm.view_storage(%[[ARENA]]) {offset = 64}
// CHECK: %c = vm.view_storage(%[[ARENA]]) :
vm.func @chain() {
  %a = vm.alloc_tensor : !t
  %b = vm.alloc_tensor : !t
  vm.copy(%a, %b)
  %c = vm.alloc_tensor : !t
  vm.copy(%b, %c)
  vm.return
}

// A view keeps its source's place.
// CHECK-LABEL: vm.func @view
// CHECK: %b = vm.view_storage(%{{.*}}) {offset = 64}
vm.func @view() {
  %a = vm.alloc_tensor : !t
  %view = vm.reshape_tensor(%a) : !t
  %b = vm.alloc_tensor : !t
  vm.copy(%view, %b)
  vm.return
}

// Memory is reserved once its size is known and checked.
// CHECK-LABEL: vm.func @from_data
// CHECK-NEXT: vm.match_cast
// CHECK-NEXT: vm.check
// CHECK: vm.alloc_storage
vm.func @from_data(%count: !relax.tensor<[1], i64>) {
  vm.match_cast(%count) {symbols = [n]}
  %a = vm.alloc_tensor : !relax.tensor<[n], f32>
  vm.check {condition = n, message = ["nothing to do"]}
  vm.return
}

// Open sizes share a place even if either may be the larger.
// CHECK-LABEL: vm.func @open_sizes
// CHECK-NEXT: vm.let {symbols = [offset], values = [m * 64]}
// CHECK-NEXT: vm.let {symbols = {{\[}}[[END:.*]]], values = [max({{.*}}n * 64{{.*}})]}
// CHECK-NEXT: vm.alloc_storage {slot = {{.*}}, size = [[END]]}
// CHECK-NOT: {offset =
vm.func @open_sizes(%x: !relax.tensor<[m, 16], f32>, %y: !relax.tensor<[n, 16], f32>) {
  %a = vm.alloc_tensor : !relax.tensor<[m, 16], f32>
  vm.copy(%x, %a)
  %b = vm.alloc_tensor : !relax.tensor<[n, 16], f32>
  vm.copy(%y, %b)
  vm.return
}
