; A counter that only goes up, and that threads can wait on. It is the pool's one way to
; synchronize: a wait first spins, then yields the core, and at last sleeps.

%Counter = type {
  i64,        ; 0 value
  i64,        ; 1 sleepers: on the value's cache line, so that looking at it is free
  [14 x i64], ;   The prefetcher fetches lines in pairs, so hot words stay 128 bytes apart.
  %Opaque,    ; 3 mutex
  %Opaque     ; 4 condition
}

; Also after a fork, when the counter may have been in any state.
define internal void @counter_reset(ptr %counter) {
  %sleepers = getelementptr %Counter, ptr %counter, i64 0, i32 1
  %mutex = getelementptr %Counter, ptr %counter, i64 0, i32 3
  %condition = getelementptr %Counter, ptr %counter, i64 0, i32 4
  store i64 0, ptr %counter
  store i64 0, ptr %sleepers
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  ret void
}

define internal i1 @counter_has_sleepers(ptr %counter) {
  %sleepers = getelementptr %Counter, ptr %counter, i64 0, i32 1
  %count = load atomic i64, ptr %sleepers seq_cst, align 8
  %any = icmp ne i64 %count, 0
  ret i1 %any
}

define internal i1 @counter_reached(ptr %counter, i64 %goal) {
  %value = load atomic i64, ptr %counter seq_cst, align 8
  %reached = icmp sge i64 %value, %goal
  ret i1 %reached
}

; Adds one. If that reaches `goal`, it wakes the sleepers and returns true.
;
; This side writes the value and then reads the sleepers, and a sleeper does the reverse, all in
; one total order. So at least one of them sees the other, and no wake-up is lost.
define internal i1 @counter_advance(ptr %counter, i64 %goal) {
entry:
  %before = atomicrmw add ptr %counter, i64 1 seq_cst
  %after = add i64 %before, 1
  %reached = icmp eq i64 %after, %goal
  %asleep = call i1 @counter_has_sleepers(ptr %counter)
  %needed = and i1 %reached, %asleep
  br i1 %needed, label %wake, label %done
wake:
  %mutex = getelementptr %Counter, ptr %counter, i64 0, i32 3
  %condition = getelementptr %Counter, ptr %counter, i64 0, i32 4
  ; A sleeper holds the mutex from its last look at the value until it is asleep.
  call i32 @pthread_mutex_lock(ptr %mutex)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_broadcast(ptr %condition)
  br label %done
done:
  ret i1 %reached
}

define internal void @counter_sleep(ptr %counter, i64 %goal) {
entry:
  %sleepers = getelementptr %Counter, ptr %counter, i64 0, i32 1
  %mutex = getelementptr %Counter, ptr %counter, i64 0, i32 3
  %condition = getelementptr %Counter, ptr %counter, i64 0, i32 4
  call i32 @pthread_mutex_lock(ptr %mutex)
  atomicrmw add ptr %sleepers, i64 1 seq_cst
  br label %look
look:
  %reached = call i1 @counter_reached(ptr %counter, i64 %goal)
  br i1 %reached, label %done, label %sleep
sleep:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %look
done:
  atomicrmw sub ptr %sleepers, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr %mutex)
  ret void
}

; Spins for a microsecond or so, and says whether the goal was reached.
define internal i1 @counter_spin(ptr %counter, i64 %goal) {
entry:
  br label %look
look:
  %turn = phi i64 [ 0, %entry ], [ %next, %pause ]
  %reached = call i1 @counter_reached(ptr %counter, i64 %goal)
  br i1 %reached, label %done, label %pause
pause:
  call void @relax()
  %next = add i64 %turn, 1
  %again = icmp ult i64 %next, 48
  br i1 %again, label %look, label %done
done:
  ret i1 %reached
}

; Waits for the value to reach `goal`. After `yield_after` nanoseconds it offers its core between
; spins, since the awaited thread may be waiting for just that. After `sleep_after` it sleeps.
define internal void @counter_wait(ptr %counter, i64 %goal, i64 %yield_after, i64 %sleep_after) {
entry:
  %at_once = call i1 @counter_spin(ptr %counter, i64 %goal)
  br i1 %at_once, label %done, label %slow
slow:
  %start = call i64 @nanoseconds()
  br label %choose
choose:
  %waited = phi i64 [ 0, %slow ], [ %elapsed, %measure ]
  %polite = icmp sge i64 %waited, %yield_after
  br i1 %polite, label %yield, label %spin
yield:
  call i32 @sched_yield()
  br label %spin
spin:
  %reached = call i1 @counter_spin(ptr %counter, i64 %goal)
  br i1 %reached, label %done, label %measure
measure:
  %now = call i64 @nanoseconds()
  %elapsed = sub i64 %now, %start
  %tired = icmp sge i64 %elapsed, %sleep_after
  br i1 %tired, label %sleep, label %choose
sleep:
  call void @counter_sleep(ptr %counter, i64 %goal)
  br label %done
done:
  ret void
}
