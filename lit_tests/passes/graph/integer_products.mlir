// RUN: tilewright-opt %s -p relax-integer-products | filecheck %s

!bytes = !relax.tensor<[2, 2], ui8>
!t = !relax.tensor<[2, 2], f32>
!scalar = !relax.tensor<[], f32>

// CHECK-LABEL: relax.func @by_column
// CHECK: %[[A:.*]] = relax.sub({{.*}} : !relax.tensor<[2, 2], i32>
// CHECK-NEXT: %[[B:.*]] = relax.cast(%b) {{.*}}i32>
// CHECK-NEXT: %[[SUMS:.*]] = relax.matmul(%[[A]], %[[B]])
// CHECK-NEXT: %[[Y:.*]] = relax.cast(%[[SUMS]])
// CHECK-NEXT: %[[SCALE:.*]] = relax.mul(%s, %columns)
// CHECK-NEXT: relax.mul(%[[Y]], %[[SCALE]])
relax.func @by_column(%a: !bytes, %zero: !relax.tensor<[], ui8>, %s: !scalar, %b: !bytes, %columns: !relax.tensor<[2], f32>) {
  %wide = relax.cast(%a) {dtype = f32} : !t
  %offset = relax.cast(%zero) {dtype = f32} : !scalar
  %centered = relax.sub(%wide, %offset) : !t
  %left = relax.mul(%centered, %s) : !t
  %weight = relax.cast(%b) {dtype = f32} : !t
  %right = relax.mul(%weight, %columns) : !t
  %y = relax.matmul(%left, %right) : !t
  relax.return(%y)
}

// A scale that varies along the sum cannot be taken out of it.
// CHECK-LABEL: relax.func @along_the_sum
// CHECK: relax.matmul(%x, %x) : !relax.tensor<[2, 2], f32>
relax.func @along_the_sum(%a: !bytes, %columns: !relax.tensor<[2], f32>) {
  %wide = relax.cast(%a) {dtype = f32} : !t
  %x = relax.mul(%wide, %columns) : !t
  %y = relax.matmul(%x, %x) : !t
  relax.return(%y)
}

// CHECK-LABEL: relax.func @round_trip
// CHECK: %[[MOVED:.*]] = relax.transpose(%a)
// CHECK: relax.return(%[[MOVED]], %rescaled)
relax.func @round_trip(%a: !bytes) {
  %s = relax.constant {value = [0.1]} : !scalar
  %other = relax.constant {value = [0.2]} : !scalar
  %wide = relax.cast(%a) {dtype = f32} : !t
  %x = relax.mul(%wide, %s) : !t
  %moved = relax.transpose(%x) {perm = [1, 0]} : !t
  %steps = relax.div(%moved, %s) : !t
  %zero = relax.constant {value = [0]} : !relax.tensor<[], ui8>
  %same = relax.quantize(%steps, %zero) : !bytes
  %fewer = relax.div(%moved, %other) : !t
  %rescaled = relax.quantize(%fewer, %zero) : !bytes
  relax.return(%same, %rescaled)
}
