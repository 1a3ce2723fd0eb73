// RUN: tilewright-opt %s -p relax-keep-weights-packed | filecheck %s

!bytes = !relax.tensor<[128, 256], i8>
!floats = !relax.tensor<[128, 256], f32>

// CHECK-LABEL: relax.func @main
// CHECK: %[[W:.*]] = relax.call_tir @dequantize(%codes, %columns)
// CHECK-NEXT: relax.matmul(%x, %[[W]])
// Only the rows that are looked up are dequantized.
// CHECK: relax.take(%codes, %ids)
// CHECK: relax.call_tir @dequantize{{.*}} : !relax.tensor<[n, 256], f32>
// A scale for each term of the sum leaves no block to take it out of.
// CHECK: relax.matmul(%x, %by_row)
relax.func @main(%x: !relax.tensor<[n, 128], f32>, %ids: !relax.tensor<[n], i64>) {
  %codes = relax.constant {value = "codes"} : !bytes
  %columns = relax.constant {value = "columns"} : !relax.tensor<[256], f32>
  %rows = relax.constant {value = "rows"} : !relax.tensor<[128, 1], f32>
  %wide = relax.cast(%codes) {dtype = f32} : !floats
  %by_column = relax.mul(%wide, %columns) : !floats
  %a = relax.matmul(%x, %by_column) : !relax.tensor<[n, 256], f32>
  %by_row = relax.mul(%wide, %rows) : !floats
  %b = relax.take(%by_row, %ids) {axis = 0} : !relax.tensor<[n, 256], f32>
  %c = relax.matmul(%x, %by_row) : !relax.tensor<[n, 256], f32>
  relax.return(%a, %b, %c)
}
