// RUN: tilewright-opt %s -p 'relax-legalize,tir-schedule-cpu{target="llvm -mtriple=x86_64-linux -mcpu=x86-64-v3"}' | tilewright-opt | filecheck %s

// Four panels are too few tasks for a large team. This long sum goes in blocks, which all of a
// task's rows share, so the rows are cut only as far as the team needs. The sums' buffer is fixed.
// CHECK-LABEL: tir.func @matmul(
// CHECK: tir.for %task.0 < {{.*}}%num_threads{{.*}} parallel
// CHECK-NEXT: tir.alloc {{.*}}: !tir.buffer<[{{[0-9]+}}, 16], f32, local>
relax.func @few_panels(%x: !relax.tensor<[20, 4096], f32>, %w: !relax.tensor<[4096, 64], f32>) {
  %y = relax.matmul(%x, %w) : !relax.tensor<[20, 64], f32>
  relax.return(%y)
}

// A short sum loses nothing if each register tile is a task.
// CHECK-LABEL: tir.func @matmul_1(
// CHECK: tir.for %task.0 < 128 parallel
// CHECK-NOT: %num_threads
relax.func @short_sum(%x: !relax.tensor<[20, 512], f32>, %w: !relax.tensor<[512, 512], f32>) {
  %y = relax.matmul(%x, %w) : !relax.tensor<[20, 512], f32>
  relax.return(%y)
}

// With rows enough, a small team divides them and not the panels. Only the tasks' order changes.
// CHECK-LABEL: tir.func @matmul_2(
// CHECK: tir.for %task.0 < {{[0-9]+}} parallel
// CHECK: %num_threads
relax.func @groups(%x: !relax.tensor<[200, 512], f32>, %w: !relax.tensor<[512, 512], f32>) {
  %y = relax.matmul(%x, %w) : !relax.tensor<[200, 512], f32>
  relax.return(%y)
}
