// RUN: tilewright-opt %s -p relax-legalize,relax-fuse | filecheck %s

!t = !relax.tensor<[64, 64], f32>

// CHECK-LABEL: relax.func @epilogue
// CHECK-NEXT: relax.call_tir @fused_transpose_matmul_add_relu(%x, %w)
// CHECK-NEXT: relax.return
relax.func @epilogue(%x: !t, %w: !t) {
  %turned = relax.transpose(%w) {perm = [1, 0]} : !t
  %product = relax.matmul(%x, %turned) : !t
  %sum = relax.add(%product, %x) : !t
  %y = relax.relu(%sum) : !t
  relax.return(%y)
}

// CHECK-LABEL: relax.func @diamond
// CHECK-NEXT: relax.call_tir @fused_{{.*}}(%x)
// CHECK-NEXT: relax.return
relax.func @diamond(%x: !t) {
  %top = relax.exp(%x) : !t
  %left = relax.neg(%top) : !t
  %right = relax.sqrt(%top) : !t
  %y = relax.add(%left, %right) : !t
  relax.return(%y)
}

// Fusing would compute each exp 64 times, or the product twice.
// CHECK-LABEL: relax.func @repeated_work
// CHECK-NEXT: relax.call_tir @exp
// CHECK-NEXT: relax.call_tir @matmul
// CHECK-NEXT: relax.call_tir @relu
relax.func @repeated_work(%x: !t) {
  %powers = relax.exp(%x) : !t
  %product = relax.matmul(%powers, %x) : !t
  %y = relax.relu(%product) : !t
  relax.return(%product, %y)
}

// Each product keeps an epilogue of its own, though the two could be one chain.
// CHECK-LABEL: relax.func @two_epilogues
// CHECK-NEXT: relax.call_tir @fused_matmul_relu
// CHECK-NEXT: relax.call_tir @fused_matmul_mul
// CHECK-NEXT: relax.return
relax.func @two_epilogues(%x: !t, %w: !t, %v: !t) {
  %gate = relax.matmul(%x, %w) : !t
  %active = relax.relu(%gate) : !t
  %up = relax.matmul(%x, %v) : !t
  %y = relax.mul(%up, %active) : !t
  relax.return(%y)
}

// Bytes are stored as they are, and their reader widens them.
// CHECK-LABEL: relax.func @bytes
// CHECK: relax.call_tir @fused_matmul_quantize{{.*}}ui8>
// CHECK-NEXT: relax.call_tir @fused_cast_{{.*}}reduce
relax.func @bytes(%x: !t, %zero: !relax.tensor<[], ui8>) {
  %product = relax.matmul(%x, %x) : !t
  %bytes = relax.quantize(%product, %zero) : !relax.tensor<[64, 64], ui8>
  %wide = relax.cast(%bytes) {dtype = f32} : !t
  %y = relax.reduce(%wide) {axes = [0], combiner = "add"} : !relax.tensor<[1, 64], f32>
  relax.return(%y)
}

// A lookup runs along its own rows, so it is not inlined into a transposition.
// CHECK-LABEL: relax.func @lookup
// CHECK-NEXT: relax.call_tir @take
// CHECK-NEXT: relax.call_tir @transpose
relax.func @lookup(%table: !relax.tensor<[100, 64], f32>, %ids: !relax.tensor<[n], i64>) {
  %rows = relax.take(%table, %ids) {axis = 0} : !relax.tensor<[n, 64], f32>
  %y = relax.transpose(%rows) {perm = [1, 0]} : !relax.tensor<[64, n], f32>
  relax.return(%y)
}

// An epilogue multiplies its columns' scales by one number itself. A sum would repeat more work.
// CHECK-LABEL: relax.func @scales
// CHECK-NEXT: relax.call_tir @fused_mul_matmul_mul
// CHECK-NEXT: relax.call_tir @mul
// CHECK-NEXT: relax.call_tir @matmul
relax.func @scales(%x: !t, %columns: !relax.tensor<[1, 64], f32>, %scale: !relax.tensor<[], f32>) {
  %scales = relax.mul(%columns, %scale) : !relax.tensor<[1, 64], f32>
  %product = relax.matmul(%x, %x) : !t
  %y = relax.mul(%product, %scales) : !t
  %row = relax.mul(%scale, %columns) : !relax.tensor<[1, 64], f32>
  %z = relax.matmul(%row, %x) : !relax.tensor<[1, 64], f32>
  relax.return(%y, %z)
}
