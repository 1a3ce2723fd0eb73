; Storage that only grows. A block is either under 2 MB and from malloc, or a whole number of huge
; pages and mapped, so its capacity tells how to free it.

@read_only = private constant [3 x i8] c"re\00"
@meminfo = private constant [14 x i8] c"/proc/meminfo\00"
@mem_available = private constant [48 x i8] c"MemTotal:%*s kB MemFree:%*s kB MemAvailable:%ld\00"
@cgroup_v2 = private constant [26 x i8] c"/sys/fs/cgroup/memory.max\00"
@cgroup_v1 = private constant [44 x i8] c"/sys/fs/cgroup/memory/memory.limit_in_bytes\00"
@number = private constant [4 x i8] c"%ld\00"

; The number that `format` picks from a file, or 2^48 (no limit) if there is none.
define internal i64 @read_limit(ptr %path, ptr %format) {
entry:
  %limit = alloca i64
  store i64 u0x1000000000000, ptr %limit
  %file = call ptr @fopen(ptr %path, ptr @read_only)
  %missing = icmp eq ptr %file, null
  br i1 %missing, label %done, label %read
read:
  call i32 (ptr, ptr, ...) @fscanf(ptr %file, ptr %format, ptr %limit)
  call i32 @fclose(ptr %file)
  br label %done
done:
  %value = load i64, ptr %limit
  ret i64 %value
}

; Linux grants more memory than it has, and kills the process that touches it. So ask first,
; for blocks so large that reading three files costs nothing beside touching them.
define internal i1 @can_be_had(i64 %bytes) {
entry:
  %modest = icmp ult i64 %bytes, u0x10000000  ; 256 MB
  br i1 %modest, label %yes, label %ask
yes:
  ret i1 true
ask:
  %kilobytes = call i64 @read_limit(ptr @meminfo, ptr @mem_available)
  %available = shl i64 %kilobytes, 10
  %v2 = call i64 @read_limit(ptr @cgroup_v2, ptr @number)
  %v1 = call i64 @read_limit(ptr @cgroup_v1, ptr @number)
  %allowed = call i64 @llvm.umin.i64(i64 %v1, i64 %v2)
  %limit = call i64 @llvm.umin.i64(i64 %available, i64 %allowed)
  %fits = icmp ule i64 %bytes, %limit
  ret i1 %fits
}

; `bytes` is a multiple of 2 MB. Map one huge page more, and trim both ends to align the block.
define internal ptr @map_huge_pages(i64 %bytes) {
entry:
  %possible = call i1 @can_be_had(i64 %bytes)
  br i1 %possible, label %map, label %fail
map:
  %padded = add i64 %bytes, u0x200000
  ; PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS
  %mapping = call ptr @mmap(ptr null, i64 %padded, i32 3, i32 34, i32 -1, i64 0)
  %start = ptrtoint ptr %mapping to i64
  %failed = icmp eq i64 %start, -1
  br i1 %failed, label %fail, label %trim
trim:
  %aligned = call i64 @round_up(i64 %start, i64 u0x200000)
  %head = sub i64 %aligned, %start
  %tail = sub i64 u0x200000, %head
  %block = getelementptr i8, ptr %mapping, i64 %head
  %end = getelementptr i8, ptr %block, i64 %bytes
  call i32 @munmap(ptr %mapping, i64 %head)  ; Refused, harmlessly, if the head is empty.
  call i32 @munmap(ptr %end, i64 %tail)
  call i32 @madvise(ptr %block, i64 %bytes, i32 14)  ; MADV_HUGEPAGE
  ret ptr %block
fail:
  ret ptr null
}

; A new block of at least `bytes`. Its data is null if there is none.
define internal %Storage @allocate(i64 %bytes) {
entry:
  %result = alloca ptr
  %is_large = icmp uge i64 %bytes, u0x100000  ; From 1 MB on, a huge page is worth its waste.
  br i1 %is_large, label %large, label %small
large:
  %pages = call i64 @round_up(i64 %bytes, i64 u0x200000)
  %mapped = call ptr @map_huge_pages(i64 %pages)
  br label %done
small:
  %nonzero = call i64 @llvm.umax.i64(i64 %bytes, i64 1)
  %lines = call i64 @round_up(i64 %nonzero, i64 64)
  store ptr null, ptr %result
  call i32 @posix_memalign(ptr %result, i64 64, i64 %lines)
  %allocated = load ptr, ptr %result
  br label %done
done:
  %data = phi ptr [ %mapped, %large ], [ %allocated, %small ]
  %capacity = phi i64 [ %pages, %large ], [ %lines, %small ]
  %half = insertvalue %Storage poison, ptr %data, 0
  %block = insertvalue %Storage %half, i64 %capacity, 1
  ret %Storage %block
}

; void tw_release(struct Storage *): frees the block and leaves the storage empty.
define void @tw_release(ptr %storage) {
entry:
  %block = load %Storage, ptr %storage
  store %Storage zeroinitializer, ptr %storage
  %data = extractvalue %Storage %block, 0
  %capacity = extractvalue %Storage %block, 1
  %is_mapped = icmp uge i64 %capacity, u0x200000
  br i1 %is_mapped, label %mapped, label %allocated
mapped:
  call i32 @munmap(ptr %data, i64 %capacity)
  ret void
allocated:
  call void @free(ptr %data)
  ret void
}

; The old block is freed last, so a failure leaves the storage as it was.
define internal ptr @grow(ptr %storage, i64 %bytes, i1 %keep) {
entry:
  %old = load %Storage, ptr %storage
  %old_data = extractvalue %Storage %old, 0
  %old_capacity = extractvalue %Storage %old, 1
  %kept = select i1 %keep, i64 %old_capacity, i64 0
  %absurd = icmp ugt i64 %bytes, u0x1000000000000  ; Negative sizes too.
  br i1 %absurd, label %fail, label %generous
generous:
  ; Doubling makes a loop that appends copy each byte a bounded number of times.
  %doubled = shl i64 %kept, 1
  %wish = call i64 @llvm.umax.i64(i64 %bytes, i64 %doubled)
  %roomy = call %Storage @allocate(i64 %wish)
  %roomy_data = extractvalue %Storage %roomy, 0
  %no_room = icmp eq ptr %roomy_data, null
  br i1 %no_room, label %exact, label %move
exact:
  %tight = call %Storage @allocate(i64 %bytes)
  %tight_data = extractvalue %Storage %tight, 0
  %no_memory = icmp eq ptr %tight_data, null
  br i1 %no_memory, label %fail, label %move
move:
  %new = phi %Storage [ %roomy, %generous ], [ %tight, %exact ]
  %data = extractvalue %Storage %new, 0
  call void @llvm.memcpy.p0.p0.i64(ptr %data, ptr %old_data, i64 %kept, i1 false)
  call void @tw_release(ptr %storage)
  store %Storage %new, ptr %storage
  ret ptr %data
fail:
  ret ptr null
}

; void *tw_reserve(struct Storage *, int64_t bytes, int64_t keep): null only on failure.
define ptr @tw_reserve(ptr %storage, i64 %bytes, i64 %keep) {
entry:
  %block = load %Storage, ptr %storage
  %data = extractvalue %Storage %block, 0
  %capacity = extractvalue %Storage %block, 1
  %exists = icmp ne ptr %data, null
  %fits = icmp ule i64 %bytes, %capacity
  %enough = and i1 %exists, %fits
  br i1 %enough, label %reuse, label %replace
reuse:
  ret ptr %data
replace:
  %keeping = icmp ne i64 %keep, 0
  %grown = call ptr @grow(ptr %storage, i64 %bytes, i1 %keeping)
  ret ptr %grown
}
