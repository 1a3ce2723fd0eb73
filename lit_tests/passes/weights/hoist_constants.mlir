// RUN: tilewright-opt %s -p tir-hoist-constants | filecheck %s

tir.func @kernel(%x: !tir.buffer<[4], f32>, %w: !tir.buffer<[4], f32, constant>, %y: !tir.buffer<[4], f32>) {
  %packed = tir.alloc : !tir.buffer<[4], f32>
  tir.block "packed" spatial(%i < 4) {
    %v = tir.load %w[3 - %i]
    tir.store %v, %packed[%i]
  }
  %copied = tir.alloc : !tir.buffer<[4], f32>
  tir.block "copied" spatial(%i < 4) {
    %v = tir.load %x[3 - %i]
    tir.store %v, %copied[%i]
  }
  tir.block "y" spatial(%i < 4) {
    %a = tir.load %copied[%i]
    %b = tir.load %packed[%i]
    %v = arith.mulf %a, %b : f32
    tir.store %v, %y[%i]
  }
}

// CHECK-LABEL: tir.func @pack
// CHECK-NEXT: tir.block "packed"

// What reads an input stays.
// CHECK-LABEL: tir.func @kernel
// CHECK-SAME: %packed: !tir.buffer<[4], f32, constant>
// CHECK-NEXT: %copied = tir.alloc

// CHECK-LABEL: relax.func @main
// CHECK: %[[PACKED:.*]] = relax.call_tir @pack(%w)
// CHECK-NEXT: relax.call_tir @kernel(%x, %[[PACKED]])
relax.func @main(%x: !relax.tensor<[4], f32>) {
  %w = relax.constant {value = "w"} : !relax.tensor<[4], f32>
  %y = relax.call_tir @kernel(%x, %w) : !relax.tensor<[4], f32>
  relax.return(%y)
}
