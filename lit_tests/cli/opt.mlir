// A failure is a message and a status, not a traceback.
// RUN: not tilewright-opt %s -p relax-inline 2>&1 | filecheck %s
// CHECK-NOT: Traceback
// CHECK: error: @forever calls itself

// xDSL's own tool finds the dialects through the entry point.
// RUN: xdsl-opt %s -p relax-dce | filecheck %s --check-prefix=STOCK
// STOCK: relax.func @forever

relax.func @forever() {
  relax.call @forever
  relax.return
}
