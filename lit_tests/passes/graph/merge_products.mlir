// RUN: tilewright-opt %s -p relax-merge-products | filecheck %s

!t = !relax.tensor<[n, 2], f32>
!heads = !relax.tensor<[n, 2, 1], f32>
!weight = !relax.tensor<[2, 2], f32>

// CHECK-LABEL: relax.func @projections
// CHECK: %[[W:.*]] = relax.constant {value = [1.0, 2.0, 5.0, 6.0, 3.0, 4.0, 7.0, 8.0]}
// CHECK-NEXT: %[[Y:.*]] = relax.matmul(%x, %[[W]]) : !relax.tensor<[n, 4], f32>
// CHECK-NEXT: relax.slice(%[[Y]]) {starts = [0, 0]
// CHECK-NEXT: relax.slice(%[[Y]]) {starts = [0, 2]
// CHECK-NOT: relax.matmul
relax.func @projections(%x: !t) {
  %wq = relax.constant {value = [1.0, 2.0, 3.0, 4.0]} : !weight
  %q = relax.matmul(%x, %wq) : !t
  %wk = relax.constant {value = [5.0, 6.0, 7.0, 8.0]} : !weight
  %k = relax.matmul(%x, %wk) : !t
  %q_heads = relax.reshape(%q) {shape = [n, 2, 1]} : !heads
  %k_heads = relax.reshape(%k) {shape = [n, 2, 1]} : !heads
  relax.return(%q_heads, %k_heads)
}

// These are better off with their epilogues.
// CHECK-LABEL: relax.func @gate
// CHECK: relax.matmul(%x, %wa)
// CHECK: relax.matmul(%x, %wb)
relax.func @gate(%x: !t) {
  %wa = relax.constant {value = [1.0, 2.0, 3.0, 4.0]} : !weight
  %wb = relax.constant {value = [5.0, 6.0, 7.0, 8.0]} : !weight
  %a = relax.matmul(%x, %wa) : !t
  %b = relax.matmul(%x, %wb) : !t
  %y = relax.mul(%a, %b) : !t
  relax.return(%y)
}

// The operands of these are already of the types that an instruction takes.
// CHECK-LABEL: relax.func @bytes
// CHECK: relax.matmul(%x, %wq) {dtype = "int32"}
// CHECK: relax.matmul(%x, %wk) {dtype = "int32"}
relax.func @bytes(%x: !relax.tensor<[n, 2], ui8>) {
  %wq = relax.constant {value = [1, 2, 3, 4]} : !relax.tensor<[2, 2], i8>
  %q = relax.matmul(%x, %wq) {dtype = "int32"} : !relax.tensor<[n, 2], i32>
  %wk = relax.constant {value = [5, 6, 7, 8]} : !relax.tensor<[2, 2], i8>
  %k = relax.matmul(%x, %wk) {dtype = "int32"} : !relax.tensor<[n, 2], i32>
  %q_heads = relax.reshape(%q) {shape = [n, 2, 1]} : !relax.tensor<[n, 2, 1], i32>
  %k_heads = relax.reshape(%k) {shape = [n, 2, 1]} : !relax.tensor<[n, 2, 1], i32>
  relax.return(%q_heads, %k_heads)
}
