; The thread pool. The caller of a launch is thread 0, and workers are made when first wanted.
; Everything that a launch touches is reached through the pool's address, so one library's
; tw_launch and pool serve any other's contexts. Workers never exit: their code must stay loaded.

; A worker's place. Threads outside a team are not disturbed, as each waits on its own counter.
%Seat = type {
  %Counter,   ; 0 jobs given
  i64,        ; 1 jobs given, for callers alone: reading it leaves the counter's line in peace
  i64,        ; 2 pthread_t
  i32,        ; 3 the CPU that its affinity excludes, or -1
  [13 x i64],
  ptr,        ; 5 pool
  i64,        ; 6 thread index
  i32,        ; 7 the CPU that it was last seen on, or -1
  [13 x i64]
}

%Pool = type {
  %Counter,       ; 0 arrivals at barriers
  %Job,           ; 1 the current job
  i64,            ; 2 nanoseconds that its threads spin before yielding
  [7 x i64],
  i64,            ; 4 busy: 1 while a caller owns the pool
  i64,            ; 5 workers
  i64,            ; 6 CPUs that they may use
  [13 x i64],
  [1024 x %Seat]  ; 8 by thread index
}

@the_pool = internal global %Pool zeroinitializer, align 128
@fork_handler_once = internal global i32 0

; A child of fork has none of the workers, nor the thread that may have owned the pool.
define internal void @forget_workers() {
  store i64 0, ptr getelementptr (%Pool, ptr @the_pool, i64 0, i32 4)
  store i64 0, ptr getelementptr (%Pool, ptr @the_pool, i64 0, i32 5)
  call void @counter_reset(ptr @the_pool)
  ret void
}

define internal void @prepare_pool() {
  call void @counter_reset(ptr @the_pool)
  call i32 @__register_atfork(ptr null, ptr null, ptr @forget_workers, ptr null)
  ret void
}

; void *tw_pool(void): this library's pool, for `Context.pool`. It starts no thread.
define ptr @tw_pool() {
  call i32 @pthread_once(ptr @fork_handler_once, ptr @prepare_pool)
  ret ptr @the_pool
}

; Takes part in the pool's current job, and returns how long to spin before yielding.
define internal i64 @take_part(ptr %pool, i64 %thread, ptr %cursor) {
  %team = alloca %Team
  %job_field = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %job = load %Job, ptr %job_field
  %yield_field = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %yield_after = load i64, ptr %yield_field
  %threads = extractvalue %Job %job, 6
  %arrivals = extractvalue %Job %job, 7
  %team0 = insertvalue %Team poison, ptr @barrier, 0
  %team1 = insertvalue %Team %team0, ptr %pool, 1
  %team2 = insertvalue %Team %team1, i64 %arrivals, 2
  %team3 = insertvalue %Team %team2, i64 %threads, 3
  %team4 = insertvalue %Team %team3, i64 %yield_after, 4
  store %Team %team4, ptr %team
  call void @walk(%Job %job, i64 %thread, ptr %team, ptr %cursor)
  ret i64 %yield_after
}

define internal ptr @work(ptr %seat) {
entry:
  %pool_field = getelementptr %Seat, ptr %seat, i64 0, i32 5
  %pool = load ptr, ptr %pool_field
  %thread_field = getelementptr %Seat, ptr %seat, i64 0, i32 6
  %thread = load i64, ptr %thread_field
  %seen_field = getelementptr %Seat, ptr %seat, i64 0, i32 7
  br label %serve
serve:
  %job = phi i64 [ 1, %entry ], [ %next, %serve ]
  %yield_after = phi i64 [ 0, %entry ], [ %as_in_job, %serve ]
  ; A millisecond bridges the gap between two runs of a Python loop.
  call void @counter_wait(ptr %seat, i64 %job, i64 %yield_after, i64 1000000)
  %as_in_job = call i64 @take_part(ptr %pool, i64 %thread, ptr null)
  %cpu = call i32 @sched_getcpu()
  store atomic i32 %cpu, ptr %seen_field monotonic, align 4
  %next = add i64 %job, 1
  br label %serve
}

; Fills a 1024-bit mask with the CPUs that the caller may use. Returns their count, 0 if it is
; unknown, and notes it in the pool.
define internal i64 @allowed_cpus(ptr %pool, ptr %mask) {
  call void @llvm.memset.p0.i64(ptr %mask, i8 0, i64 128, i1 false)
  call i32 @sched_getaffinity(i32 0, i64 128, ptr %mask)
  %bits = call i32 @__sched_cpucount(i64 128, ptr %mask)
  %count = zext i32 %bits to i64
  %cpus_field = getelementptr %Pool, ptr %pool, i64 0, i32 6
  store i64 %count, ptr %cpus_field
  ret i64 %count
}

define internal i1 @start_worker(ptr %pool, i64 %thread) {
  %attributes = alloca %Opaque
  %mask = alloca [16 x i64]
  call i64 @allowed_cpus(ptr %pool, ptr %mask)
  %seat = getelementptr %Pool, ptr %pool, i64 0, i32 8, i64 %thread
  %given_field = getelementptr %Seat, ptr %seat, i64 0, i32 1
  %handle_field = getelementptr %Seat, ptr %seat, i64 0, i32 2
  %avoided_field = getelementptr %Seat, ptr %seat, i64 0, i32 3
  %pool_field = getelementptr %Seat, ptr %seat, i64 0, i32 5
  %thread_field = getelementptr %Seat, ptr %seat, i64 0, i32 6
  %seen_field = getelementptr %Seat, ptr %seat, i64 0, i32 7
  call void @counter_reset(ptr %seat)
  store i64 0, ptr %given_field
  store i32 -1, ptr %avoided_field
  store ptr %pool, ptr %pool_field
  store i64 %thread, ptr %thread_field
  ; A new thread may well start on its maker's CPU.
  %cpu = call i32 @sched_getcpu()
  store i32 %cpu, ptr %seen_field
  call i32 @pthread_attr_init(ptr %attributes)
  ; Over a megabyte, and too small for the kernel to back it with a huge page.
  call i32 @pthread_attr_setstacksize(ptr %attributes, i64 u0x1F0000)
  %status = call i32 @pthread_create(ptr %handle_field, ptr %attributes, ptr @work, ptr %seat)
  call i32 @pthread_attr_destroy(ptr %attributes)
  %started = icmp eq i32 %status, 0
  ret i1 %started
}

; Makes workers for a team of `wanted`, as far as the system allows. Returns the team's size.
define internal i64 @recruit(ptr %pool, i64 %wanted) {
entry:
  %workers_field = getelementptr %Pool, ptr %pool, i64 0, i32 5
  br label %test
test:
  %workers = load i64, ptr %workers_field
  %threads = add i64 %workers, 1
  %short = icmp slt i64 %threads, %wanted
  br i1 %short, label %start, label %done
start:
  %started = call i1 @start_worker(ptr %pool, i64 %threads)
  br i1 %started, label %count, label %done
count:
  store i64 %threads, ptr %workers_field
  br label %test
done:
  %size = call i64 @llvm.smin.i64(i64 %threads, i64 %wanted)
  ret i64 %size
}

; Lets a worker use all of the caller's CPUs but `cpu`, if that leaves one for each of the team.
define internal void @exclude_cpu(ptr %seat, i32 %cpu, i64 %threads) {
entry:
  %mask = alloca [16 x i64]
  %avoided_field = getelementptr %Seat, ptr %seat, i64 0, i32 3
  store i32 %cpu, ptr %avoided_field
  %pool_field = getelementptr %Seat, ptr %seat, i64 0, i32 5
  %pool = load ptr, ptr %pool_field
  %cpus = call i64 @allowed_cpus(ptr %pool, ptr %mask)
  %enough = icmp sge i64 %cpus, %threads
  %in_mask = icmp ult i32 %cpu, 1024
  %possible = and i1 %enough, %in_mask
  br i1 %possible, label %exclude, label %done
exclude:
  %index = lshr i32 %cpu, 5
  %position = and i32 %cpu, 31
  %bit = shl i32 1, %position
  %others = xor i32 %bit, -1
  %word_address = getelementptr i32, ptr %mask, i32 %index
  %word = load i32, ptr %word_address
  %cleared = and i32 %word, %others
  store i32 %cleared, ptr %word_address
  %handle_field = getelementptr %Seat, ptr %seat, i64 0, i32 2
  %handle = load i64, ptr %handle_field
  call i32 @pthread_setaffinity_np(i64 %handle, i64 128, ptr %mask)
  br label %done
done:
  ret void
}

; Gives a worker the current job. Linux likes to wake a thread on its waker's CPU, above all in a
; virtual machine, and the two then take turns for milliseconds beside an idle core. So a worker
; that sleeps, or was seen on the caller's CPU, is first barred from it.
define internal void @dispatch(ptr %seat, i32 %cpu, i64 %threads) {
entry:
  %avoided_field = getelementptr %Seat, ptr %seat, i64 0, i32 3
  %avoided = load i32, ptr %avoided_field
  %barred = icmp eq i32 %avoided, %cpu
  br i1 %barred, label %give, label %look
look:
  %asleep = call i1 @counter_has_sleepers(ptr %seat)
  %seen_field = getelementptr %Seat, ptr %seat, i64 0, i32 7
  %seen = load atomic i32, ptr %seen_field monotonic, align 4
  %here = icmp eq i32 %seen, %cpu
  %at_risk = or i1 %asleep, %here
  br i1 %at_risk, label %bar, label %give
bar:
  call void @exclude_cpu(ptr %seat, i32 %cpu, i64 %threads)
  br label %give
give:
  %given_field = getelementptr %Seat, ptr %seat, i64 0, i32 1
  %given = load i64, ptr %given_field
  %job = add i64 %given, 1
  store i64 %job, ptr %given_field
  call i1 @counter_advance(ptr %seat, i64 %job)
  ret void
}

; Runs a job on up to `wanted` threads. Returns false at once if another caller has the pool:
; its team is using the cores, and waiting for it would put a short run behind a long one.
define internal i1 @pool_try_run(ptr %pool, %Job %job, i64 %wanted, ptr %cursor) {
entry:
  %busy_field = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %busy = atomicrmw xchg ptr %busy_field, i64 1 acquire
  %ours = icmp eq i64 %busy, 0
  br i1 %ours, label %publish, label %done
publish:
  %threads = call i64 @recruit(ptr %pool, i64 %wanted)
  %arrivals = load atomic i64, ptr %pool monotonic, align 8
  %sized = insertvalue %Job %job, i64 %threads, 6
  %complete = insertvalue %Job %sized, i64 %arrivals, 7
  %job_field = getelementptr %Pool, ptr %pool, i64 0, i32 1
  store %Job %complete, ptr %job_field
  ; With more threads than CPUs, spinning only delays the thread that is awaited. Otherwise a
  ; yield is a last resort: it hands another process a whole time slice, and the team must wait.
  %cpus_field = getelementptr %Pool, ptr %pool, i64 0, i32 6
  %cpus = load i64, ptr %cpus_field
  %crowded = icmp sgt i64 %threads, %cpus
  %yield_after = select i1 %crowded, i64 0, i64 1000000
  %yield_field = getelementptr %Pool, ptr %pool, i64 0, i32 2
  store i64 %yield_after, ptr %yield_field
  %cpu = call i32 @sched_getcpu()
  br label %test
test:
  %thread = phi i64 [ 1, %publish ], [ %next, %give ]
  %more = icmp slt i64 %thread, %threads
  br i1 %more, label %give, label %run
give:
  %seat = getelementptr %Pool, ptr %pool, i64 0, i32 8, i64 %thread
  call void @dispatch(ptr %seat, i32 %cpu, i64 %threads)
  %next = add i64 %thread, 1
  br label %test
run:
  call i64 @take_part(ptr %pool, i64 0, ptr %cursor)
  store atomic i64 0, ptr %busy_field release, align 8
  br label %done
done:
  ret i1 %ours
}
