; A launch: every thread of a team walks the same list of calls.

%Job = type {
  ptr,  ; 0 calls
  i64,  ; 1 count
  ptr,  ; 2 frame
  ptr,  ; 3 weights
  ptr,  ; 4 scratch
  i64,  ; 5 scratch bytes of each thread
  i64,  ; 6 threads
  i64   ; 7 arrivals at the pool's barriers before this job
}

; Each thread has its own. A barrier is passed when the pool's count of arrivals has gone up by
; the team's size, so nothing is ever reset, and the last to arrive writes one word and goes on.
%Team = type {
  ptr,  ; 0 barrier
  ptr,  ; 1 the counter of arrivals
  i64,  ; 2 its value when the last barrier was passed
  i64,  ; 3 threads
  i64   ; 4 nanoseconds to spin before yielding
}

define internal void @no_barrier(ptr %team) {
  ret void
}

; Tells the others that this thread is at the next barrier. True if it was the last.
define internal i1 @arrive(ptr %team) {
  %state = load %Team, ptr %team
  %arrivals = extractvalue %Team %state, 1
  %passed = extractvalue %Team %state, 2
  %threads = extractvalue %Team %state, 3
  %goal = add i64 %passed, %threads
  %passed_field = getelementptr %Team, ptr %team, i64 0, i32 2
  store i64 %goal, ptr %passed_field
  %last = call i1 @counter_advance(ptr %arrivals, i64 %goal)
  ret i1 %last
}

define internal void @barrier(ptr %team) {
entry:
  %last = call i1 @arrive(ptr %team)
  br i1 %last, label %done, label %wait
wait:
  %state = load %Team, ptr %team
  %arrivals = extractvalue %Team %state, 1
  %goal = extractvalue %Team %state, 2
  %yield_after = extractvalue %Team %state, 4
  ; Sleep only after 20 ms: a thread woken in mid-launch may land on a teammate's core.
  call void @counter_wait(ptr %arrivals, i64 %goal, i64 %yield_after, i64 20000000)
  br label %done
done:
  ret void
}

define internal i1 @is_parallel(ptr %calls, i64 %index) {
  %field = getelementptr %Call, ptr %calls, i64 %index, i32 3
  %flag = load i64, ptr %field
  %parallel = icmp ne i64 %flag, 0
  ret i1 %parallel
}

; Each thread resolves the arguments for itself, which is cheaper than sharing them.
define internal void @run_call(
    ptr %call, ptr %frame, ptr %weights, i64 %thread, i64 %threads, ptr %scratch, ptr %team
) {
entry:
  %fields = load %Call, ptr %call
  %kernel = extractvalue %Call %fields, 0
  %args = extractvalue %Call %fields, 1
  %count = extractvalue %Call %fields, 2
  %values = alloca i64, i64 %count
  br label %test
test:
  %index = phi i64 [ 0, %entry ], [ %next, %resolve ]
  %more = icmp slt i64 %index, %count
  br i1 %more, label %resolve, label %run
resolve:
  %arg_address = getelementptr %Arg, ptr %args, i64 %index
  %arg = load %Arg, ptr %arg_address
  %slot = extractvalue %Arg %arg, 0
  %offset = extractvalue %Arg %arg, 1
  %is_weight = icmp slt i64 %slot, 0
  %weight = xor i64 %slot, -1
  %table = select i1 %is_weight, ptr %weights, ptr %frame
  %row = select i1 %is_weight, i64 %weight, i64 %slot
  %base_address = getelementptr i64, ptr %table, i64 %row
  %base = load i64, ptr %base_address
  %value = add i64 %base, %offset
  %value_address = getelementptr i64, ptr %values, i64 %index
  store i64 %value, ptr %value_address
  %next = add i64 %index, 1
  br label %test
run:
  call void %kernel(ptr %values, i64 %thread, i64 %threads, ptr %scratch, ptr %team)
  ret void
}

; Appends the time since `*mark` to the list that `*cursor` points into, and moves both on.
define internal void @record_time(ptr %cursor, ptr %mark) {
  %now = call i64 @nanoseconds()
  %then = load i64, ptr %mark
  store i64 %now, ptr %mark
  %elapsed = sub i64 %now, %then
  %place = load ptr, ptr %cursor
  store i64 %elapsed, ptr %place
  %after = getelementptr i64, ptr %place, i64 1
  store ptr %after, ptr %cursor
  ret void
}

; One thread's part of a job of one call or more. `cursor` is null unless it records times.
define internal void @walk(%Job %job, i64 %thread, ptr %team, ptr %cursor) {
entry:
  %alone = alloca ptr
  store ptr @no_barrier, ptr %alone
  %mark = alloca i64
  %calls = extractvalue %Job %job, 0
  %count = extractvalue %Job %job, 1
  %frame = extractvalue %Job %job, 2
  %weights = extractvalue %Job %job, 3
  %all_scratch = extractvalue %Job %job, 4
  %stride = extractvalue %Job %job, 5
  %threads = extractvalue %Job %job, 6
  %offset = mul i64 %thread, %stride
  %scratch = getelementptr i8, ptr %all_scratch, i64 %offset
  %meet = load ptr, ptr %team
  %is_caller = icmp eq i64 %thread, 0
  %timed = icmp ne ptr %cursor, null
  br i1 %timed, label %start_clock, label %step
start_clock:
  %start = call i64 @nanoseconds()
  store i64 %start, ptr %mark
  br label %step
step:
  %index = phi i64 [ 0, %entry ], [ 0, %start_clock ], [ %next, %continue ]
  %parallel = call i1 @is_parallel(ptr %calls, i64 %index)
  %takes_part = or i1 %parallel, %is_caller
  br i1 %takes_part, label %run, label %ran
run:
  %call = getelementptr %Call, ptr %calls, i64 %index
  %size = select i1 %parallel, i64 %threads, i64 1
  %whose = select i1 %parallel, ptr %team, ptr %alone
  call void @run_call(
      ptr %call, ptr %frame, ptr %weights, i64 %thread, i64 %size, ptr %scratch, ptr %whose)
  br label %ran
ran:
  %next = add i64 %index, 1
  %finished = icmp eq i64 %next, %count
  br i1 %finished, label %join, label %between
between:
  %next_parallel = call i1 @is_parallel(ptr %calls, i64 %next)
  %shared = or i1 %parallel, %next_parallel
  br i1 %shared, label %synchronize, label %met
join:
  br i1 %is_caller, label %synchronize, label %leave
leave:
  ; Only the caller needs to know that all are done. The job may be gone once a worker has arrived.
  call i1 @arrive(ptr %team)
  ret void
synchronize:
  call void %meet(ptr %team)
  br label %met
met:
  br i1 %timed, label %record, label %continue
record:
  call void @record_time(ptr %cursor, ptr %mark)
  br label %continue
continue:
  br i1 %finished, label %done, label %step
done:
  ret void
}

; How many threads the calls could use.
define internal i64 @threads_wanted(ptr %context, ptr %calls, i64 %count) {
entry:
  br label %test
test:
  %index = phi i64 [ 0, %entry ], [ %next, %look ]
  %more = icmp slt i64 %index, %count
  br i1 %more, label %look, label %one
look:
  %parallel = call i1 @is_parallel(ptr %calls, i64 %index)
  %next = add i64 %index, 1
  br i1 %parallel, label %many, label %test
many:
  %field = getelementptr %Context, ptr %context, i64 0, i32 5
  %asked = load i64, ptr %field
  %positive = call i64 @llvm.smax.i64(i64 %asked, i64 1)
  %seated = call i64 @llvm.smin.i64(i64 %positive, i64 1024)
  ret i64 %seated
one:
  ret i64 1
}

; int32_t tw_launch(struct Context *, const struct Call *, int64_t count, const int64_t *frame,
;                   int64_t scratch_bytes_per_thread): 0, or 2 if there is no room for scratch.
define i32 @tw_launch(ptr %context, ptr %calls, i64 %count, ptr %frame, i64 %scratch_bytes) {
entry:
  %alone = alloca ptr
  store ptr @no_barrier, ptr %alone
  %empty = icmp sle i64 %count, 0
  br i1 %empty, label %done, label %find_scratch
find_scratch:
  %wanted = call i64 @threads_wanted(ptr %context, ptr %calls, i64 %count)
  ; 2^50 is more than can be reserved, and too little for the product to overflow.
  %bounded = call i64 @llvm.umin.i64(i64 %scratch_bytes, i64 u0x4000000000000)
  %stride = call i64 @round_up(i64 %bounded, i64 128)
  %total = mul i64 %stride, %wanted
  %reserve_field = getelementptr %Context, ptr %context, i64 0, i32 2
  %reserve = load ptr, ptr %reserve_field
  %storage = getelementptr %Context, ptr %context, i64 0, i32 6
  %scratch = call ptr %reserve(ptr %storage, i64 %total, i64 0)
  %no_scratch = icmp eq ptr %scratch, null
  br i1 %no_scratch, label %fail, label %describe
describe:
  %weights = load ptr, ptr %context
  %pool_field = getelementptr %Context, ptr %context, i64 0, i32 4
  %pool = load ptr, ptr %pool_field
  %times_field = getelementptr %Context, ptr %context, i64 0, i32 7
  %times = load ptr, ptr %times_field
  %timed = icmp ne ptr %times, null
  %cursor = select i1 %timed, ptr %times_field, ptr null
  %job0 = insertvalue %Job zeroinitializer, ptr %calls, 0
  %job1 = insertvalue %Job %job0, i64 %count, 1
  %job2 = insertvalue %Job %job1, ptr %frame, 2
  %job3 = insertvalue %Job %job2, ptr %weights, 3
  %job4 = insertvalue %Job %job3, ptr %scratch, 4
  %job5 = insertvalue %Job %job4, i64 %stride, 5
  %job = insertvalue %Job %job5, i64 1, 6
  %several = icmp sgt i64 %wanted, 1
  %has_pool = icmp ne ptr %pool, null
  %worth_sharing = and i1 %several, %has_pool
  br i1 %worth_sharing, label %share, label %solo
share:
  %ran = call i1 @pool_try_run(ptr %pool, %Job %job, i64 %wanted, ptr %cursor)
  br i1 %ran, label %done, label %solo
solo:
  call void @walk(%Job %job, i64 0, ptr %alone, ptr %cursor)
  br label %done
done:
  ret i32 0
fail:
  ret i32 2
}
