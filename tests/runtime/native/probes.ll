; Kernels that show what the pool does. `cells` has one int64 for each thread.

define internal i64 @number(ptr %args, i64 %index) {
  %address = getelementptr i64, ptr %args, i64 %index
  %value = load i64, ptr %address
  ret i64 %value
}

define internal ptr @cell(ptr %args, i64 %index, i64 %position) {
  %address = getelementptr ptr, ptr %args, i64 %index
  %cells = load ptr, ptr %address
  %cell = getelementptr i64, ptr %cells, i64 %position
  ret ptr %cell
}

; (cells): the team's size.
define void @census(ptr %args, i64 %thread, i64 %threads, ptr %scratch, ptr %team) {
  %barrier = load ptr, ptr %team
  call void %barrier(ptr %team)
  %mine = call ptr @cell(ptr %args, i64 0, i64 %thread)
  store i64 %threads, ptr %mine
  ret void
}

; (cells): the address of each thread's scratch space.
define void @locate(ptr %args, i64 %thread, i64 %threads, ptr %scratch, ptr %team) {
  %mine = call ptr @cell(ptr %args, i64 0, i64 %thread)
  store ptr %scratch, ptr %mine
  ret void
}

; (source, target): one more than the next thread's cell. A missed barrier loses a count.
define void @relay(ptr %args, i64 %thread, i64 %threads, ptr %scratch, ptr %team) {
  %after = add i64 %thread, 1
  %neighbour = urem i64 %after, %threads
  %theirs = call ptr @cell(ptr %args, i64 0, i64 %neighbour)
  %mine = call ptr @cell(ptr %args, i64 1, i64 %thread)
  %value = load i64, ptr %theirs
  %more = add i64 %value, 1
  store i64 %more, ptr %mine
  ret void
}

; (cells, other cells): `relay` there and back, with the team's barrier between.
define void @round_trip(ptr %args, i64 %thread, i64 %threads, ptr %scratch, ptr %team) {
  %back = alloca <2 x i64>
  %both = load <2 x i64>, ptr %args, align 8
  %swapped = shufflevector <2 x i64> %both, <2 x i64> poison, <2 x i32> <i32 1, i32 0>
  store <2 x i64> %swapped, ptr %back
  call void @relay(ptr %args, i64 %thread, i64 %threads, ptr %scratch, ptr %team)
  %barrier = load ptr, ptr %team
  call void %barrier(ptr %team)
  call void @relay(ptr %back, i64 %thread, i64 %threads, ptr %scratch, ptr %team)
  ret void
}

; (cells, count): adds one to each of the cells.
define void @bump(ptr %args, i64 %thread, i64 %threads, ptr %scratch, ptr %team) {
entry:
  %count = call i64 @number(ptr %args, i64 1)
  br label %loop
loop:
  %index = phi i64 [ 0, %entry ], [ %next, %loop ]
  %cell = call ptr @cell(ptr %args, i64 0, i64 %index)
  atomicrmw add ptr %cell, i64 1 monotonic
  %next = add i64 %index, 1
  %more = icmp slt i64 %next, %count
  br i1 %more, label %loop, label %done
done:
  ret void
}

; (target, count, ...): copies `count` further arguments.
define void @echo(ptr %args, i64 %thread, i64 %threads, ptr %scratch, ptr %team) {
  %target = load ptr, ptr %args
  %count = call i64 @number(ptr %args, i64 1)
  %bytes = mul i64 %count, 8
  %rest = getelementptr i64, ptr %args, i64 2
  call void @llvm.memcpy.p0.p0.i64(ptr %target, ptr %rest, i64 %bytes, i1 false)
  ret void
}

declare i32 @usleep(i32)

; (flags, holder): thread `holder` raises the first flag, and waits for the test to raise the second.
define void @hold(ptr %args, i64 %thread, i64 %threads, ptr %scratch, ptr %team) {
entry:
  %holder = call i64 @number(ptr %args, i64 1)
  %holds = icmp eq i64 %thread, %holder
  br i1 %holds, label %raise, label %done
raise:
  %entered = call ptr @cell(ptr %args, i64 0, i64 0)
  %released = call ptr @cell(ptr %args, i64 0, i64 1)
  store atomic i64 1, ptr %entered seq_cst, align 8
  br label %wait
wait:
  call i32 @usleep(i32 200)
  %flag = load atomic i64, ptr %released seq_cst, align 8
  %free = icmp ne i64 %flag, 0
  br i1 %free, label %done, label %wait
done:
  ret void
}
