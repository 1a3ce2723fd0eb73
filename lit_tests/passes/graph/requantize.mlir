// RUN: tilewright-opt %s -p 'relax-requantize{target="llvm -mtriple=x86_64-linux -mcpu=cascadelake"}' | filecheck %s

!t = !relax.tensor<[4], f32>
!scalar = !relax.tensor<[], f32>

// The scales become one factor. The bytes become unsigned, as `vpdpbusd` takes them, and so their
// zero point of -128 becomes 0.
// CHECK-LABEL: relax.func @layer
// CHECK-NOT: relax.div
// CHECK: %[[FACTOR:.*]] = relax.constant {value = [0.125]}
// CHECK-NEXT: %[[STEPS:.*]] = relax.mul(%wide, %[[FACTOR]])
// CHECK-NEXT: %[[BYTES:.*]] = relax.quantize(%[[STEPS]], {{.*}}ui8>
// CHECK-NEXT: %[[NEXT:.*]] = relax.cast(%[[BYTES]]) {dtype = i32}
// CHECK-NEXT: relax.return(%[[NEXT]])
relax.func @layer(%sums: !relax.tensor<[4], i32>) {
  %unit = relax.constant {value = [0.5]} : !scalar
  %scale = relax.constant {value = [4.0]} : !scalar
  %zero = relax.constant {value = [-128]} : !relax.tensor<[], i8>
  %offset = relax.constant {value = [-128]} : !relax.tensor<[], i32>
  %wide = relax.cast(%sums) {dtype = f32} : !t
  %x = relax.mul(%wide, %unit) : !t
  %steps = relax.div(%x, %scale) : !t
  %bytes = relax.quantize(%steps, %zero) : !relax.tensor<[4], i8>
  %next = relax.cast(%bytes) {dtype = i32} : !relax.tensor<[4], i32>
  %centered = relax.sub(%next, %offset) : !relax.tensor<[4], i32>
  relax.return(%centered)
}

// Floats that were never quantized are divided, exactly as the model says.
// CHECK-LABEL: relax.func @floats
// CHECK: relax.div(%x, %scale)
relax.func @floats(%x: !t) {
  %scale = relax.constant {value = [0.1]} : !scalar
  %zero = relax.constant {value = [0]} : !relax.tensor<[], ui8>
  %steps = relax.div(%x, %scale) : !t
  %bytes = relax.quantize(%steps, %zero) : !relax.tensor<[4], ui8>
  relax.return(%bytes)
}
