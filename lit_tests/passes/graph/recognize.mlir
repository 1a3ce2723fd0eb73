// RUN: tilewright-opt %s -p relax-recognize-layers | filecheck %s

!t = !relax.tensor<[n, 8], f32>
!column = !relax.tensor<[n, 1], f32>
!scalar = !relax.tensor<[], f32>

// CHECK-LABEL: relax.func @layer_norm
// CHECK-NEXT: relax.layer_norm(%x) {axes = [1], epsilon = 0.25}
// CHECK-NEXT: relax.return
relax.func @layer_norm(%x: !t) {
  %epsilon = relax.constant {value = [0.25]} : !scalar
  %mean = relax.reduce(%x) {axes = [1], combiner = "mean"} : !column
  %centred = relax.sub(%x, %mean) : !t
  %squares = relax.mul(%centred, %centred) : !t
  %variance = relax.reduce(%squares) {axes = [1], combiner = "mean"} : !column
  %safe = relax.add(%variance, %epsilon) : !column
  %deviation = relax.sqrt(%safe) : !column
  %y = relax.div(%centred, %deviation) : !t
  relax.return(%y)
}

// CHECK-LABEL: relax.func @gates
// CHECK-DAG: relax.silu(%x)
// CHECK-DAG: %not_silu = relax.mul(%other, %gate)
relax.func @gates(%x: !t, %other: !t) {
  %gate = relax.sigmoid(%x) : !t
  %silu = relax.mul(%gate, %x) : !t
  %not_silu = relax.mul(%other, %gate) : !t
  relax.return(%silu, %not_silu)
}

// CHECK-LABEL: relax.func @log_softmax
// CHECK-DAG: relax.log_softmax(%x) {axis = 1}
// CHECK-DAG: %unshifted = relax.sub(%x, %log)
relax.func @log_softmax(%x: !t) {
  %peak = relax.reduce(%x) {axes = [1], combiner = "max"} : !column
  %shifted = relax.sub(%x, %peak) : !t
  %power = relax.exp(%shifted) : !t
  %total = relax.reduce(%power) {axes = [1], combiner = "add"} : !column
  %log = relax.log(%total) : !column
  %y = relax.sub(%shifted, %log) : !t
  %unshifted = relax.sub(%x, %log) : !t
  relax.return(%y, %unshifted)
}
