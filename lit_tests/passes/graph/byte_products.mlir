// RUN: tilewright-opt %s -p 'relax-byte-products{target="llvm -mtriple=x86_64-linux -mcpu=cascadelake"}' | filecheck %s
// RUN: tilewright-opt %s -p 'relax-byte-products{target="llvm -mtriple=x86_64-linux -mcpu=x86-64-v3"}' | filecheck %s --check-prefix=AVX2

// The bytes go in as they are, and the zero point times each column's sum comes off afterwards.
// CHECK-LABEL: relax.func @bytes
// CHECK: %[[PRODUCTS:.*]] = relax.matmul(%x, %w) {dtype = "int32"}
// CHECK: relax.sub(%[[PRODUCTS]],

// Weights that are not known could saturate 16 bits, so the other operand is widened instead.
// AVX2-LABEL: relax.func @bytes
// AVX2: %[[CENTERED:.*]] = relax.sub({{.*}} : !relax.tensor<[n, 8], i16>
// AVX2-NEXT: relax.matmul(%[[CENTERED]], %w) {dtype = "int32"}
relax.func @bytes(%x: !relax.tensor<[n, 8], ui8>, %zero: !relax.tensor<[], ui8>, %w: !relax.tensor<[8, 5], i8>) {
  %a = relax.cast(%x) {dtype = i32} : !relax.tensor<[n, 8], i32>
  %z = relax.cast(%zero) {dtype = i32} : !relax.tensor<[], i32>
  %centered = relax.sub(%a, %z) : !relax.tensor<[n, 8], i32>
  %b = relax.cast(%w) {dtype = i32} : !relax.tensor<[8, 5], i32>
  %y = relax.matmul(%centered, %b) : !relax.tensor<[n, 5], i32>
  relax.return(%y)
}

// A zero point that changes along the sum cannot be taken out of it.
// CHECK-LABEL: relax.func @varying
// CHECK: relax.matmul(%centered, %b) :
relax.func @varying(%x: !relax.tensor<[n, 8], ui8>, %zero: !relax.tensor<[8], ui8>, %w: !relax.tensor<[8, 5], i8>) {
  %a = relax.cast(%x) {dtype = i32} : !relax.tensor<[n, 8], i32>
  %z = relax.cast(%zero) {dtype = i32} : !relax.tensor<[8], i32>
  %centered = relax.sub(%a, %z) : !relax.tensor<[n, 8], i32>
  %b = relax.cast(%w) {dtype = i32} : !relax.tensor<[8, 5], i32>
  %y = relax.matmul(%centered, %b) : !relax.tensor<[n, 5], i32>
  relax.return(%y)
}
