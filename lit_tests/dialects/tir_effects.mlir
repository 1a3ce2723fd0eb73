// xDSL's own passes on kernels. tests/dialects/test_effects.py runs what they make of this file.

// RUN: tilewright-opt %s -p cse | filecheck %s --check-prefix=CSE
// RUN: tilewright-opt %s -p dce | filecheck %s --check-prefix=DCE
// RUN: tilewright-opt %s -p tir-licm | filecheck %s --check-prefix=LICM
// RUN: tilewright-opt %s -p licm | filecheck %s --check-prefix=STOCK

!row = !tir.buffer<[8], i64>

// Two loads become one, unless a store, a loop that stores or a barrier lies between them.
// CSE-LABEL: tir.func @loads
// CSE-NEXT: %a = tir.load %x[0]
// CSE-NEXT: arith.addi %a, %a
// CSE-NEXT: tir.store
// CSE-NEXT: %after_store = tir.load %x[0]
// CSE: %before_loop = tir.load %y[1]
// CSE: %after_loop = tir.load %y[1]
tir.func @loads(%x: !row, %y: !row) {
  %a = tir.load %x[0]
  %b = tir.load %x[0]
  %sum = arith.addi %a, %b : i64
  tir.store %sum, %x[0]
  %after_store = tir.load %x[0]
  tir.store %after_store, %y[0]
  %before_loop = tir.load %y[1]
  %odd = arith.trunci %before_loop : i64 to i1
  tir.if %odd {
    tir.for %i < 2 {
      %v = tir.load %x[%i]
      tir.store add %v, %y[1]
    }
  }
  %after_loop = tir.load %y[1]
  tir.store %after_loop, %y[2]
}

// CSE-LABEL: tir.func @barrier
// CSE-NEXT: %before = tir.load %x[0]
// CSE-NEXT: tir.barrier
// CSE-NEXT: %after = tir.load %x[0]
tir.func @barrier(%x: !row, %y: !row) {
  %before = tir.load %x[0]
  tir.barrier
  %after = tir.load %x[0]
  %sum = arith.addi %before, %after : i64
  tir.store %sum, %y[0]
}

// `%i` is another variable in each loop, and two equal buffers are still two.
// CSE-LABEL: tir.func @same_names
// CSE-NEXT: %p = tir.alloc
// CSE-NEXT: %q = tir.alloc
// CSE-NEXT: tir.for %i < 8 {
// CSE-NEXT: %first = tir.index %i
// CSE-NEXT: arith.muli %first, %first
// CSE: tir.for %i < 8 {
// CSE-NEXT: %second = tir.index %i
tir.func @same_names(%x: !row, %y: !row) {
  %p = tir.alloc : !row
  %q = tir.alloc : !row
  tir.for %i < 8 {
    %first = tir.index %i
    %again = tir.index %i
    %square = arith.muli %first, %again : i64
    tir.store %square, %p[%i]
  }
  tir.for %i < 8 {
    %second = tir.index %i
    tir.store %second, %q[%i]
  }
  tir.for %i < 8 {
    %a = tir.load %p[%i]
    %b = tir.load %q[7 - %i]
    %sum = arith.addi %a, %b : i64
    tir.store %sum, %y[%i]
  }
}

// An unused buffer, an unused load and a loop that only reads go. All else has an effect.
// DCE-LABEL: tir.func @dead
// DCE-NEXT: tir.prefetch
// DCE-NEXT: tir.barrier
// DCE-NEXT: tir.block "y"
// DCE-NEXT: %used = tir.load
// DCE-NEXT: tir.store
// DCE-NEXT: }
// DCE-NEXT: }
tir.func @dead(%x: !row, %y: !row) {
  %spare = tir.alloc : !row
  tir.for %i < 8 {
    %v = tir.load %spare[%i]
  }
  tir.prefetch(%x) {offset = 0}
  tir.barrier
  tir.block "y" spatial(%i < 8) {
    %unused = tir.load %x[0]
    %used = tir.load %x[%i]
    tir.store %used, %y[%i]
  }
}

// Each value rises to the loop whose variable it names, and no further. Loads stay.
// LICM-LABEL: tir.func @invariants
// LICM-NEXT: %three = arith.constant 3
// LICM-NEXT: tir.for %i < 2 {
// LICM-NEXT: %row = tir.index %i
// LICM-NEXT: %late = tir.test (%i >= 1)
// LICM-NEXT: %scaled = arith.muli %row, %three
// LICM-NEXT: tir.for %j < 4 {
// LICM-NEXT: %column = tir.index %j
// LICM-NEXT: %early = tir.test (%i >= %j)
// LICM-NEXT: %last = tir.load %y[0]

// xDSL's `licm` pass looks only for `scf.for`, so it moves nothing here.
// STOCK-LABEL: tir.func @invariants
// STOCK-NEXT: tir.for %i < 2 {
// STOCK-NEXT: tir.for %j < 4 {
tir.func @invariants(%x: !row, %y: !row) {
  tir.for %i < 2 {
    tir.for %j < 4 {
      %three = arith.constant 3 : i64
      %row = tir.index %i
      %late = tir.test (%i >= 1)
      %scaled = arith.muli %row, %three : i64
      %column = tir.index %j
      %early = tir.test (%i >= %j)
      %last = tir.load %y[0]
      %a = arith.select %late, %scaled, %column : i64
      %b = arith.select %early, %last, %three : i64
      %sum = arith.addi %a, %b : i64
      tir.store add %sum, %y[%j]
    }
  }
}
