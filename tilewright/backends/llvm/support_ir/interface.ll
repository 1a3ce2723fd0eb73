; The types of docs/native-interface.md, and all that the support code takes from libc.
; The files of this folder are joined into one module, with the one for the architecture.

%Storage = type { ptr, i64 }            ; data, capacity
%Arg = type { i64, i64 }                ; slot, offset
%Call = type { ptr, ptr, i64, i64 }     ; kernel, args, count, parallel
%Context = type {
  ptr,        ; 0 weights
  ptr,        ; 1 storages
  ptr,        ; 2 reserve
  ptr,        ; 3 launch
  ptr,        ; 4 pool
  i64,        ; 5 threads
  %Storage,   ; 6 scratch
  ptr,        ; 7 times
  i64,        ; 8 error
  [8 x i64]   ; 9 error_values
}

; Room for a mutex, a condition variable or thread attributes on either architecture.
%Opaque = type [8 x i64]

declare i32 @posix_memalign(ptr, i64, i64)
declare void @free(ptr)
declare ptr @mmap(ptr, i64, i32, i32, i32, i64)
declare i32 @munmap(ptr, i64)
declare i32 @madvise(ptr, i64, i32)
declare ptr @fopen(ptr, ptr)
declare i32 @fscanf(ptr, ptr, ...)
declare i32 @fclose(ptr)
declare i32 @clock_gettime(i32, ptr)
declare i32 @sched_yield()
declare i32 @sched_getcpu()
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @__sched_cpucount(i64, ptr)  ; CPU_COUNT
declare i32 @pthread_setaffinity_np(i64, i64, ptr)
declare i32 @pthread_once(ptr, ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_attr_init(ptr)
declare i32 @pthread_attr_setstacksize(ptr, i64)
declare i32 @pthread_attr_destroy(ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
; What pthread_atfork calls. glibc keeps that wrapper in a static archive, out of a JIT's reach.
declare i32 @__register_atfork(ptr, ptr, ptr, ptr)

define internal i64 @nanoseconds() {
  %time = alloca { i64, i64 }
  call i32 @clock_gettime(i32 1, ptr %time)  ; CLOCK_MONOTONIC
  %both = load { i64, i64 }, ptr %time
  %seconds = extractvalue { i64, i64 } %both, 0
  %fraction = extractvalue { i64, i64 } %both, 1
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %fraction
  ret i64 %now
}

; `multiple` is a power of two.
define internal i64 @round_up(i64 %value, i64 %multiple) {
  %slack = sub i64 %multiple, 1
  %over = add i64 %value, %slack
  %mask = sub i64 0, %multiple
  %rounded = and i64 %over, %mask
  ret i64 %rounded
}
