// RUN: tilewright-opt %s -p relax-unify-dims,relax-simplify | filecheck %s

// `size` has to equal `n`, so the broadcast to it does nothing. The check stays.
// CHECK-LABEL: relax.func @checked
// CHECK: relax.check
// CHECK-NEXT: relax.exp(%x) : !relax.tensor<[n], f32>
relax.func @checked(%x: !relax.tensor<[n], f32>, %y: !relax.tensor<[m], f32>) {
  relax.let {symbols = [size], values = [max(n, m)]}
  %wide = relax.broadcast_to(%x) {shape = [size]} : !relax.tensor<[size], f32>
  relax.check {condition = min(max(size - n + 1, 0), 1) * min(max(n - size + 1, 0), 1), message = ["differ"]}
  %z = relax.exp(%wide) : !relax.tensor<[size], f32>
  relax.return(%z)
}

// An inequality says too little.
// CHECK-LABEL: relax.func @bounded
// CHECK: relax.broadcast_to(%x) {shape = [size]}
relax.func @bounded(%x: !relax.tensor<[n], f32>, %y: !relax.tensor<[m], f32>) {
  relax.let {symbols = [size], values = [max(n, m)]}
  %wide = relax.broadcast_to(%x) {shape = [size]} : !relax.tensor<[size], f32>
  relax.check {condition = min(max(size - n + 1, 0), 1), message = ["too small"]}
  relax.return(%wide)
}
