// RUN: tilewright-opt %s -p relax-simplify | filecheck %s

!t = !relax.tensor<[n, 6], f32>
!scalar = !relax.tensor<[], f32>

// CHECK-LABEL: relax.func @identities
// CHECK-NEXT: relax.return(%x)
relax.func @identities(%x: !t) {
  %a = relax.transpose(%x) {perm = [1, 0]} : !relax.tensor<[6, n], f32>
  %b = relax.transpose(%a) {perm = [1, 0]} : !t
  %c = relax.reshape(%b) {shape = [n * 6]} : !relax.tensor<[n * 6], f32>
  %d = relax.reshape(%c) {shape = [n, 6]} : !t
  %one = relax.constant {value = [1.0]} : !scalar
  %e = relax.mul(%one, %d) : !t
  relax.return(%e)
}

// CHECK-LABEL: relax.func @square
// CHECK-NEXT: relax.mul(%x, %x)
relax.func @square(%x: !t) {
  %two = relax.constant {value = [2.0]} : !scalar
  %y = relax.pow(%x, %two) : !t
  relax.return(%y)
}

// CHECK-LABEL: relax.func @padding
// CHECK: relax.conv(%x, %w) {{.*}}pads = [2, 3]
// CHECK: relax.conv(%with_ones, %w) {{.*}}pads = [1, 1]
relax.func @padding(%x: !relax.tensor<[1, 1, 4], f32>, %w: !relax.tensor<[1, 1, 3], f32>) {
  %zero = relax.constant {value = [0.0]} : !scalar
  %one = relax.constant {value = [1.0]} : !scalar
  %with_zeros = relax.pad(%x, %zero) {before = [0, 0, 1], after = [0, 0, 2]} : !relax.tensor<[1, 1, 7], f32>
  %with_ones = relax.pad(%x, %one) {before = [0, 0, 1], after = [0, 0, 2]} : !relax.tensor<[1, 1, 7], f32>
  %a = relax.conv(%with_zeros, %w) {strides = [1], dilations = [1], pads = [1, 1]} : !relax.tensor<[1, 1, 7], f32>
  %b = relax.conv(%with_ones, %w) {strides = [1], dilations = [1], pads = [1, 1]} : !relax.tensor<[1, 1, 7], f32>
  relax.return(%a, %b)
}

// CHECK-LABEL: relax.func @not_identities
// CHECK: relax.div(%one, %x)
// CHECK: relax.slice(%x)
relax.func @not_identities(%x: !t) {
  %one = relax.constant {value = [1.0]} : !scalar
  %inverse = relax.div(%one, %x) : !t
  %mirror = relax.slice(%x) {starts = [0, 5], steps = [1, -1], shape = [n, 6]} : !t
  relax.return(%inverse, %mirror)
}

// CHECK-LABEL: relax.func @choices
// CHECK: %either = relax.where(%some, %a, %b)
// CHECK-NEXT: relax.return(%b, %either)
relax.func @choices(%a: !relax.tensor<[2], f32>, %b: !relax.tensor<[2], f32>) {
  %none = relax.constant {value = [0, 0]} : !relax.tensor<[2], i1>
  %some = relax.constant {value = [0, 1]} : !relax.tensor<[2], i1>
  %second = relax.where(%none, %a, %b) : !relax.tensor<[2], f32>
  %either = relax.where(%some, %a, %b) : !relax.tensor<[2], f32>
  relax.return(%second, %either)
}

// A softmax needs no flat rows, unless they are longer than the last axis.
// CHECK-LABEL: relax.func @flattened
// CHECK: relax.softmax(%x) {axis = 2}
// CHECK: relax.softmax(%wide) {axis = 1}
relax.func @flattened(%x: !relax.tensor<[2, 3, 4], f32>) {
  %rows = relax.reshape(%x) {shape = [6, 4]} : !relax.tensor<[6, 4], f32>
  %a = relax.softmax(%rows) {axis = 1} : !relax.tensor<[6, 4], f32>
  %y = relax.reshape(%a) {shape = [2, 3, 4]} : !relax.tensor<[2, 3, 4], f32>
  %wide = relax.reshape(%x) {shape = [2, 12]} : !relax.tensor<[2, 12], f32>
  %b = relax.softmax(%wide) {axis = 1} : !relax.tensor<[2, 12], f32>
  %z = relax.reshape(%b) {shape = [2, 3, 4]} : !relax.tensor<[2, 3, 4], f32>
  relax.return(%y, %z)
}

// Matrices that are tiled for each sample are broadcast by the product. Repeating each is different.
// CHECK-LABEL: relax.func @tiled
// CHECK: relax.matmul({{.*}}) : !relax.tensor<[n, 2, 5, 4], f32>
// CHECK: relax.matmul(%x, %repeated)
relax.func @tiled(%samples: !relax.tensor<[n], f32>, %x: !relax.tensor<[n * 2, 5, 3], f32>, %a: !relax.tensor<[1, 2, 3, 4], f32>, %b: !relax.tensor<[2, 1, 3, 4], f32>) {
  %outer = relax.broadcast_to(%a) {shape = [n, 2, 3, 4]} : !relax.tensor<[n, 2, 3, 4], f32>
  %tiled = relax.reshape(%outer) {shape = [n * 2, 3, 4]} : !relax.tensor<[n * 2, 3, 4], f32>
  %y = relax.matmul(%x, %tiled) : !relax.tensor<[n * 2, 5, 4], f32>
  %inner = relax.broadcast_to(%b) {shape = [2, n, 3, 4]} : !relax.tensor<[2, n, 3, 4], f32>
  %repeated = relax.reshape(%inner) {shape = [n * 2, 3, 4]} : !relax.tensor<[n * 2, 3, 4], f32>
  %z = relax.matmul(%x, %repeated) : !relax.tensor<[n * 2, 5, 4], f32>
  relax.return(%y, %z)
}
