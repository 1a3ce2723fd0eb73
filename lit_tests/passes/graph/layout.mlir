// RUN: tilewright-opt %s -p relax-channels-last | filecheck %s

!image = !relax.tensor<[1, 4, 6, 6], f32>

// Only the two ends of the network are transposed.
// CHECK-LABEL: relax.func @network
// CHECK-NEXT: relax.transpose(%x) {perm = [0, 2, 3, 1]}
// CHECK-NEXT: relax.conv{{.*}}layout = "channels_last"} : !relax.tensor<[1, 6, 6, 4], f32>
// CHECK-NEXT: relax.softmax({{.*}}) {axis = 3}
// CHECK-NEXT: relax.pool{{.*}}layout = "channels_last"}
// CHECK-NEXT: relax.transpose({{.*}}) {perm = [0, 3, 1, 2]}
// CHECK-NEXT: relax.return
relax.func @network(%x: !image, %w: !relax.tensor<[4, 4, 1, 1], f32>) {
  %a = relax.conv(%x, %w) {strides = [1, 1], dilations = [1, 1], pads = [0, 0, 0, 0]} : !image
  %b = relax.softmax(%a) {axis = 1} : !image
  %c = relax.pool(%b) {size = [3, 3], combiner = "max", strides = [1, 1], dilations = [1, 1], pads = [1, 1, 1, 1]} : !image
  relax.return(%c)
}

// Sinking this transpose would add another, on %y.
// CHECK-LABEL: relax.func @stuck
// CHECK-NEXT: %a = relax.transpose(%x)
// CHECK-NEXT: relax.add(%a, %y)
relax.func @stuck(%x: !image, %y: !image) {
  %a = relax.transpose(%x) {perm = [0, 1, 3, 2]} : !image
  %b = relax.add(%a, %y) : !image
  relax.return(%b)
}

// Repeating each column, as a resize does, leaves the channels last.
// CHECK-LABEL: relax.func @repeated
// CHECK: relax.broadcast_to({{.*}}) {shape = [1, 6, 6, 2, 4]}
// CHECK-NEXT: relax.reshape({{.*}}) {shape = [1, 6, 12, 4]}
// CHECK-NEXT: relax.transpose({{.*}}) {perm = [0, 3, 1, 2]}
relax.func @repeated(%x: !relax.tensor<[1, 6, 6, 4], f32>) {
  %a = relax.transpose(%x) {perm = [0, 3, 1, 2]} : !image
  %b = relax.reshape(%a) {shape = [1, 4, 6, 6, 1]} : !relax.tensor<[1, 4, 6, 6, 1], f32>
  %c = relax.broadcast_to(%b) {shape = [1, 4, 6, 6, 2]} : !relax.tensor<[1, 4, 6, 6, 2], f32>
  %d = relax.reshape(%c) {shape = [1, 4, 6, 12]} : !relax.tensor<[1, 4, 6, 12], f32>
  relax.return(%d)
}
