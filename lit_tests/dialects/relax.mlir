// RUN: tilewright-opt %s | filecheck %s
// RUN: tilewright-opt %s --print-op-generic | tilewright-opt | filecheck %s

!rows = !relax.tensor<[n, 8], f32>

// CHECK-LABEL: relax.func @tensors(%x: !relax.tensor<[n, 8], f32>, %ids: !relax.tensor<["past length"], i64>) names ["x", "größe \22"] -> ["y"] {
relax.func @tensors(%x: !rows, %ids: !relax.tensor<["past length"], i64>) names ["x", "größe \22"] -> ["y"] {
  // CHECK: %w = relax.constant {value = "dense.weight"} : !relax.tensor<[8, 8], f32>
  %w = relax.constant {value = "dense.weight"} : !relax.tensor<[8, 8], f32>
  // CHECK: relax.constant {value = [1.0e-05, -inf, nan, -0.0]}
  %odd = relax.constant {value = [1.0e-05, -inf, nan, -0.0]} : !relax.tensor<[4], f32>
  %zero = relax.constant {value = [0.0]} : !relax.tensor<[], f32>
  // CHECK: %product = relax.matmul(%x, %w) : !relax.tensor<[n, 8], f32>
  %product = relax.matmul(%x, %w) : !rows
  // CHECK: relax.layer_norm(%product) {axes = [1], epsilon = 1.0e-05}
  %normed = relax.layer_norm(%product) {axes = [1], epsilon = 1.0e-05} : !rows
  // CHECK: relax.reduce(%normed) {axes = [1], combiner = "max"} : !relax.tensor<[n, 1], f32>
  %peak = relax.reduce(%normed) {axes = [1], combiner = "max"} : !relax.tensor<[n, 1], f32>
  %less = relax.lt(%x, %peak) : !relax.tensor<[n, 8], i1>
  // CHECK: relax.cast(%less) {dtype = bf16}
  %cast = relax.cast(%less) {dtype = bf16} : !relax.tensor<[n, 8], bf16>
  %taken = relax.take(%x, %ids) {axis = 0} : !relax.tensor<["past length", 8], f32>
  // CHECK: relax.concat(%x, %taken) {axis = 0} : !relax.tensor<["past length" + n, 8], f32>
  %joined = relax.concat(%x, %taken) {axis = 0} : !relax.tensor<[n + "past length", 8], f32>
  // CHECK: relax.slice(%x) {starts = [0, 7], steps = [2, -1], shape = [((n + 1) floordiv 2), 8]}
  %half = relax.slice(%x) {starts = [0, 7], steps = [2, -1], shape = [(n + 1) floordiv 2, 8]} : !relax.tensor<[(n + 1) floordiv 2, 8], f32>
  %padded = relax.pad(%x, %zero) {before = [0, 1], after = [n, -1]} : !relax.tensor<[n * 2, 8], f32>
  // CHECK: relax.shape_tensor {values = [(n mod 3), min(n, 4)]}
  %shape = relax.shape_tensor {values = [n mod 3, min(4, n)]} : !relax.tensor<[2], i64>
  // CHECK: relax.return(%normed)
  relax.return(%normed)
}

// A property that has its default value is left out.
// CHECK-LABEL: relax.func @windows
// CHECK-SAME: weights 1 {
relax.func @windows(%x: !relax.tensor<[1, 4, h], f32>, %w: !relax.tensor<[6, 2, 3], f32>) weights 1 {
  // CHECK: relax.conv(%x, %w) {groups = 2, strides = [1], dilations = [1], pads = [1, 1]} :
  %y = relax.conv(%x, %w) {strides = [1], dilations = [1], pads = [1, 1], groups = 2, layout = "channels_first"} : !relax.tensor<[1, 6, h], f32>
  relax.return(%y)
}

// CHECK-LABEL: relax.func @control
relax.func @control(%x: !rows, %count: !relax.tensor<[1], i64>) {
  // CHECK: relax.match_cast(%count) {symbols = [?turns]}
  relax.match_cast(%count) {symbols = [?turns]}
  // CHECK: relax.check {condition = {{.*}}, message = ["bad count ", ""], values = [?turns]}
  relax.check {condition = max(?turns + 1, 0), message = ["bad count ", ""], values = [?turns]}
  // CHECK:      %last, %all = relax.loop(%x) {index = i, limit = ?turns} args(%carried: !relax.tensor<[n, 8], f32>) {
  // CHECK:        relax.yield(%next, %carried)
  // CHECK-NEXT: } : !relax.tensor<[n, 8], f32>, !relax.tensor<[turns, n, 8], f32>
  %last, %all = relax.loop(%x) {index = i, limit = ?turns} args(%carried: !rows) {
    %next = relax.add(%carried, %x) : !rows
    relax.yield(%next, %carried)
  } : !rows, !relax.tensor<[turns, n, 8], f32>
  // CHECK:      relax.if {condition = (n mod 2)} {
  // CHECK-NEXT:   relax.yield(%last)
  // CHECK-NEXT: } else {
  %either = relax.if {condition = n mod 2} {
    relax.yield(%last)
  } else {
    relax.yield(%x)
  } : !rows
  relax.return(%either, %all)
}
