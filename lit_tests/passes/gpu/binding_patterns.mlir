// Each pattern of tir-default-gpu-schedule alone, on a kernel that it changes and on one that it
// must leave as it is. binding.mlir has them together.

// RUN: tilewright-opt %s -p 'tir-default-gpu-schedule{patterns=lower-block}' | filecheck %s --check-prefix=BLOCK
// RUN: tilewright-opt %s -p 'tir-default-gpu-schedule{patterns=serialize-inner-loop}' | filecheck %s --check-prefix=INNER
// RUN: tilewright-opt %s -p 'tir-default-gpu-schedule{patterns=erase-cpu-hints}' | filecheck %s --check-prefix=HINTS
// RUN: tilewright-opt %s -p 'tir-default-gpu-schedule{patterns=globalize-top-buffer}' | filecheck %s --check-prefix=TOP
// RUN: tilewright-opt %s -p 'tir-default-gpu-schedule{patterns=spill-large-buffer}' | filecheck %s --check-prefix=SPILL
// RUN: tilewright-opt %s -p 'tir-default-gpu-schedule{patterns=bind-parallel-loop}' | filecheck %s --check-prefix=BIND
// RUN: tilewright-opt %s -p 'tir-default-gpu-schedule{patterns=bind-serial-work}' | filecheck %s --check-prefix=SERIAL
// RUN: not tilewright-opt %s -p 'tir-default-gpu-schedule{patterns=bind}' 2>&1 | filecheck %s --check-prefix=UNKNOWN

// UNKNOWN: there is no pattern 'bind'; use lower-block,

// The block at the top level gets a parallel loop. The one in a loop must not.
// BLOCK-LABEL: tir.func @blocks
// BLOCK-NEXT: tir.for %{{.*}} < n * 8 parallel {
// BLOCK: tir.for %step < 3 {
// BLOCK-NEXT: tir.for %{{.*}} < n {
// BLOCK-NOT: tir.block
// BLOCK-NOT: parallel
// BLOCK-LABEL: tir.func @loops
tir.func @blocks(%x: !tir.buffer<[n, 8], f32>, %y: !tir.buffer<[n, 8], f32>) {
  tir.block "copy" spatial(%i < n, %j < 8) {
    %v = tir.load %x[%i, %j]
    tir.store %v, %y[%i, %j]
  }
  tir.for %step < 3 {
    tir.block "column" spatial(%i < n) {
      %v = tir.load %x[%i, 0]
      tir.store %v, %y[%i, %step]
    }
  }
}

// Only the parallel loop that is inside another loop becomes serial.
// INNER-LABEL: tir.func @loops
// INNER-NEXT: tir.for %open < n parallel {
// INNER: tir.for %step < 3 {
// INNER-NEXT: tir.for %inner < n {

// Only those at the top level become launches, and only spare threads need a test.
// BIND-LABEL: tir.func @loops
// BIND-NEXT: tir.for %open.block < ((n + 127) floordiv 128) blocks(128) {
// BIND-NEXT: tir.for %open.thread < 128 threads {
// BIND-NEXT: tir.test (n >= %open.block * 128 + %open.thread + 1)
// BIND-NEXT: tir.if
// BIND-NEXT: tir.index %open.block * 128 + %open.thread
// BIND-NEXT: tir.store %{{.*}}, %y[%open.block * 128 + %open.thread]
// BIND: tir.for %even.block < 2 blocks(128) {
// BIND-NEXT: tir.for %even.thread < 128 threads {
// BIND-NEXT: tir.index
// BIND: tir.for %step < 3 {
// BIND-NEXT: tir.for %inner < n parallel {
tir.func @loops(%y: !tir.buffer<[n], i64>, %z: !tir.buffer<[256], i64>) {
  tir.for %open < n parallel {
    %v = tir.index %open
    tir.store %v, %y[%open]
  }
  tir.for %even < 256 parallel {
    %v = tir.index %even
    tir.store %v, %z[%even]
  }
  tir.for %step < 3 {
    tir.for %inner < n parallel {
      %v = tir.index %step
      tir.store add %v, %y[%inner]
    }
  }
}

// The barrier inside the launch stays.
// HINTS-LABEL: tir.func @hints
// HINTS-NEXT: tir.for %i < n parallel {
// HINTS-NEXT: tir.load
// HINTS-NEXT: tir.store
// HINTS-NEXT: }
// HINTS-NEXT: tir.for %b < 1 blocks(32) {
// HINTS-NEXT: tir.barrier
tir.func @hints(%x: !tir.buffer<[n], f32>, %y: !tir.buffer<[n], f32>) {
  tir.for %i < n parallel {
    tir.prefetch(%x) {offset = %i + 64}
    %v = tir.load %x[%i]
    tir.store %v, %y[%i]
  }
  tir.barrier
  tir.for %b < 1 blocks(32) {
    tir.barrier
  }
}

// TOP-LABEL: tir.func @buffers
// TOP-NEXT: %top = tir.alloc : !tir.buffer<[4], f32>
// TOP-NEXT: parallel
// TOP-NEXT: %small = tir.alloc : !tir.buffer<[1024], f32, local>

// The small buffer stays, and so do the one at the top level and the one in a launch.
// SPILL-LABEL: tir.func @buffers
// SPILL-NEXT: %top = tir.alloc : !tir.buffer<[4], f32, local>
// SPILL-NEXT: %large = tir.alloc : !tir.buffer<[n, 1025], f32>
// SPILL-NEXT: tir.for %i < n parallel {
// SPILL-NEXT: %small = tir.alloc : !tir.buffer<[1024], f32, local>
// SPILL: tir.store %{{.*}}, %large[%i, 7]
// SPILL: tir.load %large[%i, at(%{{.*}})]
// SPILL: blocks(1)
// SPILL-NEXT: %bound = tir.alloc : !tir.buffer<[1025], f32, local>
tir.func @buffers(%x: !tir.buffer<[n], f32>, %where: !tir.buffer<[n], i64>) {
  %top = tir.alloc : !tir.buffer<[4], f32, local>
  tir.for %i < n parallel {
    %small = tir.alloc : !tir.buffer<[1024], f32, local>
    %large = tir.alloc : !tir.buffer<[1025], f32, local>
    %v = tir.load %x[%i]
    tir.store %v, %large[7]
    %at = tir.load %where[%i]
    %w = tir.load %large[at(%at)]
    tir.store %w, %x[%i]
  }
  tir.for %b < 1 blocks(1) {
    %bound = tir.alloc : !tir.buffer<[1025], f32, local>
  }
}

// Neighbours share a launch. The buffer and the parallel loop stay outside it.
// SERIAL-LABEL: tir.func @serial
// SERIAL-NEXT: %spare = tir.alloc
// SERIAL-NEXT: tir.for %only < 1 blocks(1) {
// SERIAL-NEXT: tir.load %x[0]
// SERIAL-NEXT: tir.store
// SERIAL-NEXT: tir.for %i < 7 {
// SERIAL-NEXT: tir.load
// SERIAL-NEXT: tir.store
// SERIAL-NEXT: }
// SERIAL-NEXT: }
// SERIAL-NEXT: tir.for %j < 7 parallel {
// SERIAL: tir.for %only < 1 blocks(1) {
// SERIAL-NEXT: tir.load %x[2]
tir.func @serial(%x: !tir.buffer<[8], f32>) {
  %first = tir.load %x[0]
  tir.store %first, %x[7]
  %spare = tir.alloc : !tir.buffer<[7], f32>
  tir.for %i < 7 {
    %v = tir.load %x[%i + 1]
    tir.store %v, %spare[%i]
  }
  tir.for %j < 7 parallel {
    %v = tir.load %spare[%j]
    tir.store %v, %x[%j]
  }
  %last = tir.load %x[2]
  tir.store %last, %x[7]
}
