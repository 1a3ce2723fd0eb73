; Generated from tilewright/runtime/native/support by make support-ir.
%struct.pool = type { %struct.counter, %struct.job, [56 x i8], i64, i64, i64, [104 x i8], [1024 x %struct.worker] }
%struct.counter = type { i64, i64, [112 x i8], %union.pthread_mutex_t, [16 x i8], %union.pthread_cond_t, [16 x i8] }
%union.pthread_mutex_t = type { %struct.__pthread_mutex_s, [8 x i8] }
%struct.__pthread_mutex_s = type { i32, i32, i32, i32, i32, i32, %struct.__pthread_internal_list }
%struct.__pthread_internal_list = type { ptr, ptr }
%union.pthread_cond_t = type { %struct.__pthread_cond_s }
%struct.__pthread_cond_s = type { %union.__atomic_wide_counter, %union.__atomic_wide_counter, [2 x i32], i32, i32, [2 x i32], i32, i32 }
%union.__atomic_wide_counter = type { i64 }
%struct.job = type { ptr, i64, ptr, ptr, ptr, i64, i64, i64, i64 }
%struct.worker = type { %struct.counter, i64, i64, i32, [108 x i8], ptr, i64, i32, [108 x i8] }
%struct.twi_storage = type { ptr, i64 }
%struct.team = type { %struct.twi_team, ptr, i64, i64, i64 }
%struct.twi_team = type { ptr }
%struct.cpu_set_t = type { [16 x i64] }
%union.pthread_attr_t = type { i64, [56 x i8] }
%struct.twi_call = type { ptr, ptr, i64, i64 }
%struct.timespec = type { i64, i64 }
%struct.twi_arg = type { i64, i64 }
@tw_pool.once = internal global i32 0, align 4
@the_pool = internal global %struct.pool zeroinitializer, align 128
@.str = private unnamed_addr constant [48 x i8] c"MemTotal:%*s kB MemFree:%*s kB MemAvailable:%ld\00", align 1
@.str.1 = private unnamed_addr constant [14 x i8] c"/proc/meminfo\00", align 1
@.str.2 = private unnamed_addr constant [26 x i8] c"/sys/fs/cgroup/memory.max\00", align 1
@.str.3 = private unnamed_addr constant [4 x i8] c"%ld\00", align 1
@.str.4 = private unnamed_addr constant [44 x i8] c"/sys/fs/cgroup/memory/memory.limit_in_bytes\00", align 1
@.str.5 = private unnamed_addr constant [3 x i8] c"re\00", align 1
define void @tw_release(ptr captures(none) %0) {
  %2 = load ptr, ptr %0, align 8
  %3 = getelementptr inbounds nuw i8, ptr %0, i64 8
  %4 = load i64, ptr %3, align 8
  %5 = icmp sgt i64 %4, 2097151
  tail call void @llvm.memset.p0.i64(ptr nonnull align 8 dereferenceable(16) %0, i8 0, i64 16, i1 false)
  br i1 %5, label %6, label %8
6:
  %7 = tail call i32 @munmap(ptr %2, i64 %4)
  br label %9
8:
  tail call void @free(ptr %2)
  br label %9
9:
  ret void
}
declare void @llvm.memcpy.p0.p0.i64(ptr noalias writeonly captures(none), ptr noalias readonly captures(none), i64, i1 immarg)
declare i32 @munmap(ptr, i64)
declare void @free(ptr allocptr captures(none))
define ptr @tw_reserve(ptr captures(none) %0, i64 %1, i64 %2) {
  %4 = alloca %struct.twi_storage, align 8
  %5 = load ptr, ptr %0, align 8
  %6 = icmp eq ptr %5, null
  br i1 %6, label %11, label %7
7:
  %8 = getelementptr inbounds nuw i8, ptr %0, i64 8
  %9 = load i64, ptr %8, align 8
  %10 = icmp ugt i64 %1, %9
  br i1 %10, label %11, label %32
11:
  %12 = icmp ugt i64 %1, 281474976710656
  br i1 %12, label %32, label %13
13:
  %14 = icmp eq i64 %2, 0
  br i1 %14, label %18, label %15
15:
  %16 = getelementptr inbounds nuw i8, ptr %0, i64 8
  %17 = load i64, ptr %16, align 8
  br label %18
18:
  %19 = phi i64 [ %17, %15 ], [ 0, %13 ]
  %20 = shl i64 %19, 1
  %21 = tail call i64 @llvm.umax.i64(i64 %1, i64 %20)
  %22 = call fastcc i1 @allocate(ptr %4, i64 %21)
  br i1 %22, label %25, label %23
23:
  %24 = call fastcc i1 @allocate(ptr %4, i64 %1)
  br i1 %24, label %25, label %32
25:
  %26 = icmp eq i64 %19, 0
  br i1 %26, label %30, label %27
27:
  %28 = load ptr, ptr %4, align 8
  %29 = load ptr, ptr %0, align 8
  call void @llvm.memcpy.p0.p0.i64(ptr align 1 %28, ptr align 1 %29, i64 %19, i1 false)
  br label %30
30:
  call void @tw_release(ptr nonnull %0)
  call void @llvm.memcpy.p0.p0.i64(ptr nonnull align 8 dereferenceable(16) %0, ptr nonnull align 8 dereferenceable(16) %4, i64 16, i1 false)
  %31 = load ptr, ptr %4, align 8
  br label %32
32:
  %33 = phi ptr [ null, %11 ], [ %5, %7 ], [ %31, %30 ], [ null, %23 ]
  ret ptr %33
}
define internal fastcc i1 @allocate(ptr nonnull initializes((8, 16)) %0, i64 %1) unnamed_addr {
  %3 = icmp ugt i64 %1, 1048575
  br i1 %3, label %4, label %36
4:
  %5 = add i64 %1, 2097151
  %6 = and i64 %5, -2097152
  %7 = getelementptr inbounds nuw i8, ptr %0, i64 8
  store i64 %6, ptr %7, align 8
  %8 = icmp ult i64 %5, 268435456
  br i1 %8, label %19, label %9
9:
  %10 = tail call fastcc i64 @read_limit(ptr nonnull @.str.1, ptr nonnull @.str)
  %11 = shl i64 %10, 10
  %12 = icmp ugt i64 %6, %11
  br i1 %12, label %33, label %13
13:
  %14 = tail call fastcc i64 @read_limit(ptr nonnull @.str.2, ptr nonnull @.str.3)
  %15 = icmp ugt i64 %6, %14
  br i1 %15, label %33, label %16
16:
  %17 = tail call fastcc i64 @read_limit(ptr nonnull @.str.4, ptr nonnull @.str.3)
  %18 = icmp ugt i64 %6, %17
  br i1 %18, label %33, label %19
19:
  %20 = add i64 %6, 2097152
  %21 = tail call ptr @mmap(ptr null, i64 %20, i32 3, i32 34, i32 -1, i64 0)
  %22 = icmp eq ptr %21, inttoptr (i64 -1 to ptr)
  br i1 %22, label %33, label %23
23:
  %24 = ptrtoint ptr %21 to i64
  %25 = sub i64 0, %24
  %26 = and i64 %25, 2097151
  %27 = getelementptr inbounds nuw i8, ptr %21, i64 %26
  %28 = tail call i32 @munmap(ptr %21, i64 %26)
  %29 = getelementptr inbounds nuw i8, ptr %27, i64 %6
  %30 = sub nuw nsw i64 2097152, %26
  %31 = tail call i32 @munmap(ptr %29, i64 %30)
  %32 = tail call i32 @madvise(ptr %27, i64 range(i64 0, -2097151) %6, i32 14)
  br label %33
33:
  %34 = phi ptr [ null, %16 ], [ %27, %23 ], [ null, %19 ], [ null, %13 ], [ null, %9 ]
  store ptr %34, ptr %0, align 8
  %35 = icmp ne ptr %34, null
  br label %43
36:
  %37 = tail call i64 @llvm.umax.i64(i64 %1, i64 1)
  %38 = add nuw nsw i64 %37, 63
  %39 = and i64 %38, 2097088
  %40 = getelementptr inbounds nuw i8, ptr %0, i64 8
  store i64 %39, ptr %40, align 8
  %41 = tail call i32 @posix_memalign(ptr nonnull %0, i64 64, i64 %39)
  %42 = icmp eq i32 %41, 0
  br label %43
43:
  %44 = phi i1 [ %35, %33 ], [ %42, %36 ]
  ret i1 %44
}
define nonnull ptr @tw_pool() {
  %1 = tail call i32 @pthread_once(ptr nonnull @tw_pool.once, ptr nonnull @prepare_pool)
  ret ptr @the_pool
}
declare i32 @pthread_once(ptr, ptr)
define internal void @prepare_pool() {
  tail call void @llvm.memset.p0.i64(ptr nonnull align 128 dereferenceable(16) @the_pool, i8 0, i64 16, i1 false)
  %1 = tail call i32 @pthread_mutex_init(ptr nonnull getelementptr inbounds nuw (i8, ptr @the_pool, i64 128), ptr null)
  %2 = tail call i32 @pthread_cond_init(ptr nonnull getelementptr inbounds nuw (i8, ptr @the_pool, i64 192), ptr null)
  %3 = tail call i32 @__register_atfork(ptr null, ptr null, ptr nonnull @reset_pool, ptr null)
  ret void
}
define range(i32 0, 3) i32 @tw_launch(ptr %0, ptr %1, i64 %2, ptr %3, i64 %4) {
  %6 = alloca %struct.job, align 8
  %7 = alloca %struct.team, align 8
  %8 = alloca %struct.cpu_set_t, align 8
  %9 = alloca %struct.cpu_set_t, align 8
  %10 = alloca %union.pthread_attr_t, align 8
  %11 = alloca %struct.job, align 8
  %12 = alloca %struct.twi_team, align 8
  %13 = icmp slt i64 %2, 1
  br i1 %13, label %177, label %14
14:
  %15 = phi i64 [ %20, %14 ], [ 0, %5 ]
  %16 = getelementptr inbounds nuw %struct.twi_call, ptr %1, i64 %15
  %17 = getelementptr inbounds nuw i8, ptr %16, i64 24
  %18 = load i64, ptr %17, align 8
  %19 = icmp ne i64 %18, 0
  %20 = add nuw nsw i64 %15, 1
  %21 = icmp eq i64 %20, %2
  %22 = select i1 %19, i1 true, i1 %21
  br i1 %22, label %23, label %14
23:
  br i1 %19, label %24, label %29
24:
  %25 = getelementptr inbounds nuw i8, ptr %0, i64 40
  %26 = load i64, ptr %25, align 8
  %27 = tail call i64 @llvm.smax.i64(i64 %26, i64 1)
  %28 = tail call i64 @llvm.umin.i64(i64 %27, i64 1024)
  br label %29
29:
  %30 = phi i64 [ %28, %24 ], [ 1, %23 ]
  %31 = tail call i64 @llvm.umin.i64(i64 %4, i64 1125899906842624)
  %32 = add nuw nsw i64 %31, 127
  %33 = and i64 %32, 4503599627370368
  %34 = getelementptr inbounds nuw i8, ptr %0, i64 16
  %35 = load ptr, ptr %34, align 8
  %36 = getelementptr inbounds nuw i8, ptr %0, i64 48
  %37 = mul nuw nsw i64 %30, %33
  %38 = tail call ptr %35(ptr nonnull %36, i64 %37, i64 0)
  %39 = icmp eq ptr %38, null
  br i1 %39, label %177, label %40
40:
  store ptr %1, ptr %11, align 8
  %41 = getelementptr inbounds nuw i8, ptr %11, i64 8
  store i64 %2, ptr %41, align 8
  %42 = getelementptr inbounds nuw i8, ptr %11, i64 16
  store ptr %3, ptr %42, align 8
  %43 = getelementptr inbounds nuw i8, ptr %11, i64 24
  %44 = load ptr, ptr %0, align 8
  store ptr %44, ptr %43, align 8
  %45 = getelementptr inbounds nuw i8, ptr %11, i64 32
  store ptr %38, ptr %45, align 8
  %46 = getelementptr inbounds nuw i8, ptr %11, i64 40
  store i64 %33, ptr %46, align 8
  %47 = getelementptr inbounds nuw i8, ptr %11, i64 48
  store i64 1, ptr %47, align 8
  %48 = getelementptr inbounds nuw i8, ptr %11, i64 56
  %49 = getelementptr inbounds nuw i8, ptr %0, i64 64
  call void @llvm.memset.p0.i64(ptr nonnull align 8 dereferenceable(16) %48, i8 0, i64 16, i1 false)
  %50 = load ptr, ptr %49, align 8
  %51 = icmp eq ptr %50, null
  %52 = select i1 %51, ptr null, ptr %49
  %53 = icmp eq i64 %30, 1
  br i1 %53, label %176, label %54
54:
  %55 = getelementptr inbounds nuw i8, ptr %0, i64 32
  %56 = load ptr, ptr %55, align 8
  %57 = icmp eq ptr %56, null
  br i1 %57, label %176, label %58
58:
  %59 = getelementptr inbounds nuw i8, ptr %56, i64 384
  %60 = atomicrmw xchg ptr %59, i64 1 acquire, align 128
  %61 = icmp eq i64 %60, 0
  br i1 %61, label %62, label %176
62:
  %63 = getelementptr inbounds nuw i8, ptr %56, i64 392
  %64 = load i64, ptr %63, align 8
  %65 = add i64 %64, 1
  %66 = icmp slt i64 %65, %30
  br i1 %66, label %67, label %100
67:
  %68 = getelementptr inbounds nuw i8, ptr %56, i64 400
  %69 = getelementptr inbounds nuw i8, ptr %56, i64 512
  br label %70
70:
  %71 = phi i64 [ %65, %67 ], [ %95, %93 ]
  call void @llvm.lifetime.start.p0(ptr nonnull %9)
  call void @llvm.lifetime.start.p0(ptr nonnull %10)
  call void @llvm.memset.p0.i64(ptr nonnull align 8 dereferenceable(128) %9, i8 0, i64 128, i1 false)
  %72 = call i32 @sched_getaffinity(i32 0, i64 128, ptr nonnull %9)
  %73 = call i32 @__sched_cpucount(i64 128, ptr nonnull %9)
  %74 = sext i32 %73 to i64
  store i64 %74, ptr %68, align 16
  %75 = getelementptr inbounds %struct.worker, ptr %69, i64 %71
  %76 = getelementptr inbounds nuw i8, ptr %75, i64 128
  call void @llvm.memset.p0.i64(ptr nonnull align 8 dereferenceable(16) %75, i8 0, i64 16, i1 false)
  %77 = call i32 @pthread_mutex_init(ptr nonnull %76, ptr null)
  %78 = getelementptr inbounds nuw i8, ptr %75, i64 192
  %79 = call i32 @pthread_cond_init(ptr nonnull %78, ptr null)
  %80 = getelementptr inbounds nuw i8, ptr %75, i64 256
  store i64 0, ptr %80, align 128
  %81 = getelementptr inbounds nuw i8, ptr %75, i64 272
  store i32 -1, ptr %81, align 16
  %82 = getelementptr inbounds nuw i8, ptr %75, i64 384
  store ptr %56, ptr %82, align 128
  %83 = getelementptr inbounds nuw i8, ptr %75, i64 392
  store i64 %71, ptr %83, align 8
  %84 = getelementptr inbounds nuw i8, ptr %75, i64 400
  %85 = call i32 @sched_getcpu()
  store i32 %85, ptr %84, align 16
  %86 = call i32 @pthread_attr_init(ptr nonnull %10)
  %87 = call i32 @pthread_attr_setstacksize(ptr nonnull %10, i64 2031616)
  %88 = getelementptr inbounds nuw i8, ptr %75, i64 264
  %89 = call i32 @pthread_create(ptr nonnull %88, ptr nonnull %10, ptr nonnull @work, ptr nonnull %75)
  %90 = call i32 @pthread_attr_destroy(ptr nonnull %10)
  %91 = icmp eq i32 %89, 0
  call void @llvm.lifetime.end.p0(ptr nonnull %9)
  call void @llvm.lifetime.end.p0(ptr nonnull %10)
  %92 = load i64, ptr %63, align 8
  br i1 %91, label %93, label %97
93:
  %94 = add nsw i64 %92, 1
  store i64 %94, ptr %63, align 8
  %95 = add nsw i64 %92, 2
  %96 = icmp slt i64 %95, %30
  br i1 %96, label %70, label %97
97:
  %98 = phi i64 [ %94, %93 ], [ %92, %70 ]
  %99 = add i64 %98, 1
  br label %100
100:
  %101 = phi i64 [ %99, %97 ], [ %65, %62 ]
  %102 = phi i64 [ %98, %97 ], [ %64, %62 ]
  %103 = call i64 @llvm.smin.i64(i64 %101, i64 range(i64 2, -9223372036854775808) %30)
  %104 = load atomic i64, ptr %56 monotonic, align 128
  %105 = getelementptr inbounds nuw i8, ptr %56, i64 256
  call void @llvm.memcpy.p0.p0.i64(ptr nonnull align 128 dereferenceable(72) %105, ptr nonnull readonly align 8 dereferenceable(72) %11, i64 72, i1 false)
  %106 = getelementptr inbounds nuw i8, ptr %56, i64 304
  store i64 %103, ptr %106, align 16
  %107 = getelementptr inbounds nuw i8, ptr %56, i64 312
  store i64 %104, ptr %107, align 8
  %108 = getelementptr inbounds nuw i8, ptr %56, i64 400
  %109 = load i64, ptr %108, align 16
  %110 = icmp sgt i64 %103, %109
  %111 = select i1 %110, i64 0, i64 1000000
  %112 = getelementptr inbounds nuw i8, ptr %56, i64 320
  store i64 %111, ptr %112, align 64
  %113 = call i32 @sched_getcpu()
  %114 = icmp sgt i64 %102, 0
  br i1 %114, label %115, label %165
115:
  %116 = getelementptr inbounds nuw i8, ptr %56, i64 512
  %117 = icmp ugt i32 %113, 1023
  %118 = zext nneg i32 %113 to i64
  %119 = and i64 %118, 63
  %120 = shl nuw i64 1, %119
  %121 = xor i64 %120, -1
  %122 = lshr i64 %118, 6
  %123 = getelementptr inbounds nuw i64, ptr %8, i64 %122
  %124 = call i64 @llvm.smax.i64(i64 %103, i64 2)
  br label %125
125:
  %126 = phi i64 [ 1, %115 ], [ %163, %158 ]
  %127 = getelementptr inbounds nuw %struct.worker, ptr %116, i64 %126
  %128 = getelementptr inbounds nuw i8, ptr %127, i64 272
  %129 = load i32, ptr %128, align 16
  %130 = icmp eq i32 %129, %113
  br i1 %130, label %158, label %131
131:
  %132 = getelementptr inbounds nuw i8, ptr %127, i64 8
  %133 = load atomic i64, ptr %132 seq_cst, align 8
  %134 = icmp eq i64 %133, 0
  br i1 %134, label %135, label %139
135:
  %136 = getelementptr inbounds nuw i8, ptr %127, i64 400
  %137 = load atomic i32, ptr %136 monotonic, align 16
  %138 = icmp eq i32 %137, %113
  br i1 %138, label %139, label %158
139:
  call void @llvm.lifetime.start.p0(ptr nonnull %8)
  store i32 %113, ptr %128, align 16
  %140 = getelementptr inbounds nuw i8, ptr %127, i64 384
  %141 = load ptr, ptr %140, align 128
  call void @llvm.memset.p0.i64(ptr nonnull align 8 dereferenceable(128) %8, i8 0, i64 128, i1 false)
  %142 = call i32 @sched_getaffinity(i32 0, i64 128, ptr nonnull %8)
  %143 = call i32 @__sched_cpucount(i64 128, ptr nonnull %8)
  %144 = sext i32 %143 to i64
  %145 = getelementptr inbounds nuw i8, ptr %141, i64 400
  store i64 %144, ptr %145, align 16
  %146 = load ptr, ptr %140, align 128
  %147 = getelementptr inbounds nuw i8, ptr %146, i64 400
  %148 = load i64, ptr %147, align 16
  %149 = icmp slt i64 %148, %103
  %150 = or i1 %117, %149
  br i1 %150, label %157, label %151
151:
  %152 = load i64, ptr %123, align 8
  %153 = and i64 %152, %121
  store i64 %153, ptr %123, align 8
  %154 = getelementptr inbounds nuw i8, ptr %127, i64 264
  %155 = load i64, ptr %154, align 8
  %156 = call i32 @pthread_setaffinity_np(i64 %155, i64 128, ptr nonnull %8)
  br label %157
157:
  call void @llvm.lifetime.end.p0(ptr nonnull %8)
  br label %158
158:
  %159 = getelementptr inbounds nuw i8, ptr %127, i64 256
  %160 = load i64, ptr %159, align 128
  %161 = add nsw i64 %160, 1
  store i64 %161, ptr %159, align 128
  %162 = call fastcc i1 @counter_advance(ptr nonnull %127, i64 %161)
  %163 = add nuw nsw i64 %126, 1
  %164 = icmp eq i64 %163, %124
  br i1 %164, label %165, label %125
165:
  call void @llvm.lifetime.start.p0(ptr nonnull %6)
  call void @llvm.lifetime.start.p0(ptr nonnull %7)
  call void @llvm.memcpy.p0.p0.i64(ptr nonnull align 8 dereferenceable(72) %6, ptr nonnull align 128 dereferenceable(72) %105, i64 72, i1 false)
  store ptr @barrier, ptr %7, align 8
  %166 = getelementptr inbounds nuw i8, ptr %7, i64 8
  store ptr %56, ptr %166, align 8
  %167 = getelementptr inbounds nuw i8, ptr %7, i64 16
  %168 = getelementptr inbounds nuw i8, ptr %6, i64 56
  %169 = load i64, ptr %168, align 8
  store i64 %169, ptr %167, align 8
  %170 = getelementptr inbounds nuw i8, ptr %7, i64 24
  %171 = getelementptr inbounds nuw i8, ptr %6, i64 48
  %172 = load i64, ptr %171, align 8
  store i64 %172, ptr %170, align 8
  %173 = getelementptr inbounds nuw i8, ptr %7, i64 32
  %174 = getelementptr inbounds nuw i8, ptr %6, i64 64
  %175 = load i64, ptr %174, align 8
  store i64 %175, ptr %173, align 8
  call fastcc void @run_job(ptr %6, i64 0, ptr %7, ptr %52)
  call void @llvm.lifetime.end.p0(ptr nonnull %6)
  call void @llvm.lifetime.end.p0(ptr nonnull %7)
  store atomic i64 0, ptr %59 release, align 128
  br label %177
176:
  store ptr @no_barrier, ptr %12, align 8
  call fastcc void @run_job(ptr %11, i64 0, ptr %12, ptr %52)
  br label %177
177:
  %178 = phi i32 [ 0, %5 ], [ 2, %29 ], [ 0, %176 ], [ 0, %165 ]
  ret i32 %178
}
define internal fastcc void @run_job(ptr nonnull readonly captures(none) %0, i64 %1, ptr nonnull %2, ptr captures(address_is_null) %3) unnamed_addr {
  %5 = alloca %struct.timespec, align 8
  %6 = alloca %struct.timespec, align 8
  %7 = alloca %struct.twi_team, align 8
  store i64 ptrtoint (ptr @no_barrier to i64), ptr %7, align 8
  %8 = icmp eq ptr %3, null
  br i1 %8, label %16, label %9
9:
  call void @llvm.lifetime.start.p0(ptr nonnull %6)
  %10 = call i32 @clock_gettime(i32 1, ptr nonnull %6)
  %11 = load i64, ptr %6, align 8
  %12 = mul nsw i64 %11, 1000000000
  %13 = getelementptr inbounds nuw i8, ptr %6, i64 8
  %14 = load i64, ptr %13, align 8
  %15 = add nsw i64 %12, %14
  call void @llvm.lifetime.end.p0(ptr nonnull %6)
  br label %16
16:
  %17 = phi i64 [ %15, %9 ], [ 0, %4 ]
  %18 = getelementptr inbounds nuw i8, ptr %0, i64 8
  %19 = load i64, ptr %18, align 8
  %20 = icmp sgt i64 %19, 0
  br i1 %20, label %21, label %84
21:
  %22 = getelementptr inbounds nuw i8, ptr %0, i64 48
  %23 = icmp eq i64 %1, 0
  %24 = icmp ne i64 %1, 0
  %25 = getelementptr inbounds nuw i8, ptr %5, i64 8
  br label %26
26:
  %27 = phi i64 [ %19, %21 ], [ %82, %80 ]
  %28 = phi i64 [ %17, %21 ], [ %81, %80 ]
  %29 = phi i64 [ 0, %21 ], [ %70, %80 ]
  %30 = load ptr, ptr %0, align 8
  %31 = getelementptr inbounds nuw %struct.twi_call, ptr %30, i64 %29
  %32 = getelementptr inbounds nuw i8, ptr %31, i64 24
  %33 = load i64, ptr %32, align 8
  %34 = icmp eq i64 %33, 0
  br i1 %34, label %38, label %35
35:
  %36 = load i64, ptr %22, align 8
  call fastcc void @run_call(ptr %0, ptr nonnull %31, i64 %1, i64 %36, ptr %2)
  %37 = load i64, ptr %18, align 8
  br label %43
38:
  br i1 %23, label %39, label %43
39:
  call fastcc void @run_call(ptr %0, ptr nonnull %31, i64 0, i64 1, ptr %7)
  %40 = add nuw nsw i64 %29, 1
  %41 = load i64, ptr %18, align 8
  %42 = icmp eq i64 %40, %41
  br i1 %42, label %66, label %58
43:
  %44 = phi i64 [ %27, %38 ], [ %37, %35 ]
  %45 = add nuw nsw i64 %29, 1
  %46 = icmp eq i64 %45, %44
  %47 = and i1 %24, %46
  br i1 %47, label %48, label %57
48:
  %49 = getelementptr inbounds nuw i8, ptr %2, i64 24
  %50 = load i64, ptr %49, align 8
  %51 = getelementptr inbounds nuw i8, ptr %2, i64 16
  %52 = load i64, ptr %51, align 8
  %53 = add nsw i64 %52, %50
  store i64 %53, ptr %51, align 8
  %54 = getelementptr inbounds nuw i8, ptr %2, i64 8
  %55 = load ptr, ptr %54, align 8
  %56 = call fastcc i1 @counter_advance(ptr %55, i64 %53)
  br label %84
57:
  br i1 %46, label %66, label %58
58:
  %59 = phi i64 [ %40, %39 ], [ %45, %57 ]
  %60 = load i64, ptr %32, align 8
  %61 = icmp eq i64 %60, 0
  br i1 %61, label %62, label %66
62:
  %63 = getelementptr inbounds nuw i8, ptr %31, i64 56
  %64 = load i64, ptr %63, align 8
  %65 = icmp eq i64 %64, 0
  br i1 %65, label %69, label %66
66:
  %67 = phi i64 [ %40, %39 ], [ %59, %62 ], [ %59, %58 ], [ %44, %57 ]
  %68 = load ptr, ptr %2, align 8
  call void %68(ptr nonnull %2)
  br label %69
69:
  %70 = phi i64 [ %67, %66 ], [ %59, %62 ]
  br i1 %8, label %80, label %71
71:
  call void @llvm.lifetime.start.p0(ptr nonnull %5)
  %72 = call i32 @clock_gettime(i32 1, ptr nonnull %5)
  %73 = load i64, ptr %5, align 8
  %74 = mul nsw i64 %73, 1000000000
  %75 = load i64, ptr %25, align 8
  %76 = add nsw i64 %74, %75
  call void @llvm.lifetime.end.p0(ptr nonnull %5)
  %77 = sub nsw i64 %76, %28
  %78 = load ptr, ptr %3, align 8
  %79 = getelementptr inbounds nuw i8, ptr %78, i64 8
  store ptr %79, ptr %3, align 8
  store i64 %77, ptr %78, align 8
  br label %80
80:
  %81 = phi i64 [ %76, %71 ], [ %28, %69 ]
  %82 = load i64, ptr %18, align 8
  %83 = icmp slt i64 %70, %82
  br i1 %83, label %26, label %84
84:
  ret void
}
define internal void @no_barrier(ptr readnone captures(none) %0) {
  ret void
}
declare i32 @posix_memalign(ptr, i64, i64)
declare ptr @mmap(ptr, i64, i32, i32, i32, i64)
declare i32 @madvise(ptr, i64, i32)
define internal fastcc i64 @read_limit(ptr readonly captures(none) %0, ptr %1) unnamed_addr {
  %3 = alloca i64, align 8
  store i64 281474976710656, ptr %3, align 8
  %4 = tail call noalias ptr @fopen(ptr %0, ptr nonnull @.str.5)
  %5 = icmp eq ptr %4, null
  br i1 %5, label %10, label %6
6:
  %7 = call i32 (ptr, ptr, ...) @__isoc99_fscanf(ptr nonnull %4, ptr %1, ptr nonnull %3)
  %8 = call i32 @fclose(ptr nonnull %4)
  %9 = load i64, ptr %3, align 8
  br label %10
10:
  %11 = phi i64 [ %9, %6 ], [ 281474976710656, %2 ]
  ret i64 %11
}
declare noalias ptr @fopen(ptr readonly captures(none), ptr readonly captures(none))
declare i32 @__isoc99_fscanf(ptr, ptr, ...)
declare i32 @fclose(ptr captures(none))
declare i32 @__register_atfork(ptr, ptr, ptr, ptr)
define internal void @reset_pool() {
  tail call void @llvm.memset.p0.i64(ptr nonnull align 128 dereferenceable(16) @the_pool, i8 0, i64 16, i1 false)
  tail call void @llvm.memset.p0.i64(ptr nonnull align 128 dereferenceable(16) getelementptr inbounds nuw (i8, ptr @the_pool, i64 384), i8 0, i64 16, i1 false)
  %1 = tail call i32 @pthread_mutex_init(ptr nonnull getelementptr inbounds nuw (i8, ptr @the_pool, i64 128), ptr null)
  %2 = tail call i32 @pthread_cond_init(ptr nonnull getelementptr inbounds nuw (i8, ptr @the_pool, i64 192), ptr null)
  ret void
}
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @sched_getcpu()
declare i32 @pthread_attr_init(ptr)
declare i32 @pthread_attr_setstacksize(ptr, i64)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
define internal noalias nonnull ptr @work(ptr %0) {
  %2 = alloca %struct.job, align 8
  %3 = alloca %struct.team, align 8
  %4 = getelementptr inbounds nuw i8, ptr %0, i64 384
  %5 = getelementptr inbounds nuw i8, ptr %0, i64 392
  %6 = getelementptr inbounds nuw i8, ptr %3, i64 8
  %7 = getelementptr inbounds nuw i8, ptr %3, i64 16
  %8 = getelementptr inbounds nuw i8, ptr %2, i64 56
  %9 = getelementptr inbounds nuw i8, ptr %3, i64 24
  %10 = getelementptr inbounds nuw i8, ptr %2, i64 48
  %11 = getelementptr inbounds nuw i8, ptr %3, i64 32
  %12 = getelementptr inbounds nuw i8, ptr %2, i64 64
  %13 = getelementptr inbounds nuw i8, ptr %0, i64 400
  br label %14
14:
  %15 = phi i64 [ 0, %1 ], [ %22, %14 ]
  %16 = phi i64 [ 1, %1 ], [ %24, %14 ]
  call fastcc void @counter_wait(ptr %0, i64 %16, i64 %15, i64 1000000)
  %17 = load ptr, ptr %4, align 128
  %18 = load i64, ptr %5, align 8
  call void @llvm.lifetime.start.p0(ptr nonnull %2)
  call void @llvm.lifetime.start.p0(ptr nonnull %3)
  %19 = getelementptr inbounds nuw i8, ptr %17, i64 256
  call void @llvm.memcpy.p0.p0.i64(ptr nonnull align 8 dereferenceable(72) %2, ptr nonnull align 128 dereferenceable(72) %19, i64 72, i1 false)
  store ptr @barrier, ptr %3, align 8
  store ptr %17, ptr %6, align 8
  %20 = load i64, ptr %8, align 8
  store i64 %20, ptr %7, align 8
  %21 = load i64, ptr %10, align 8
  store i64 %21, ptr %9, align 8
  %22 = load i64, ptr %12, align 8
  store i64 %22, ptr %11, align 8
  call fastcc void @run_job(ptr %2, i64 %18, ptr %3, ptr null)
  call void @llvm.lifetime.end.p0(ptr nonnull %2)
  call void @llvm.lifetime.end.p0(ptr nonnull %3)
  %23 = call i32 @sched_getcpu()
  store atomic i32 %23, ptr %13 monotonic, align 16
  %24 = add nuw nsw i64 %16, 1
  br label %14
}
declare i32 @pthread_attr_destroy(ptr)
declare void @llvm.memset.p0.i64(ptr writeonly captures(none), i8, i64, i1 immarg)
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @__sched_cpucount(i64, ptr)
define internal fastcc void @counter_wait(ptr %0, i64 %1, i64 %2, i64 range(i64 1000000, 20000001) %3) unnamed_addr {
  %5 = alloca %struct.timespec, align 8
  %6 = alloca %struct.timespec, align 8
  br label %7
7:
  %8 = phi i32 [ 0, %4 ], [ %12, %11 ]
  %9 = load atomic i64, ptr %0 seq_cst, align 8
  %10 = icmp slt i64 %9, %1
  br i1 %10, label %11, label %58
11:
  tail call void @spin_hint()
  %12 = add nuw nsw i32 %8, 1
  %13 = icmp eq i32 %12, 48
  br i1 %13, label %14, label %7
14:
  call void @llvm.lifetime.start.p0(ptr nonnull %6)
  %15 = call i32 @clock_gettime(i32 1, ptr nonnull %6)
  %16 = load i64, ptr %6, align 8
  %17 = getelementptr inbounds nuw i8, ptr %6, i64 8
  %18 = load i64, ptr %17, align 8
  call void @llvm.lifetime.end.p0(ptr nonnull %6)
  %19 = getelementptr inbounds nuw i8, ptr %5, i64 8
  br label %20
20:
  %21 = phi i64 [ 0, %14 ], [ %40, %33 ]
  %22 = icmp slt i64 %21, %2
  br i1 %22, label %25, label %23
23:
  %24 = call i32 @sched_yield()
  br label %25
25:
  br label %26
26:
  %27 = phi i32 [ %31, %30 ], [ 0, %25 ]
  %28 = load atomic i64, ptr %0 seq_cst, align 8
  %29 = icmp slt i64 %28, %1
  br i1 %29, label %30, label %58
30:
  call void @spin_hint()
  %31 = add nuw nsw i32 %27, 1
  %32 = icmp eq i32 %31, 48
  br i1 %32, label %33, label %26
33:
  call void @llvm.lifetime.start.p0(ptr nonnull %5)
  %34 = call i32 @clock_gettime(i32 1, ptr nonnull %5)
  %35 = load i64, ptr %5, align 8
  %36 = load i64, ptr %19, align 8
  call void @llvm.lifetime.end.p0(ptr nonnull %5)
  %37 = sub i64 %35, %16
  %38 = mul i64 %37, 1000000000
  %39 = sub i64 %36, %18
  %40 = add i64 %39, %38
  %41 = icmp slt i64 %40, %3
  br i1 %41, label %20, label %42
42:
  %43 = getelementptr inbounds nuw i8, ptr %0, i64 128
  %44 = call i32 @pthread_mutex_lock(ptr nonnull %43)
  %45 = getelementptr inbounds nuw i8, ptr %0, i64 8
  %46 = atomicrmw add ptr %45, i64 1 seq_cst, align 8
  %47 = load atomic i64, ptr %0 seq_cst, align 8
  %48 = icmp slt i64 %47, %1
  br i1 %48, label %49, label %55
49:
  %50 = getelementptr inbounds nuw i8, ptr %0, i64 192
  br label %51
51:
  %52 = call i32 @pthread_cond_wait(ptr nonnull %50, ptr nonnull %43)
  %53 = load atomic i64, ptr %0 seq_cst, align 8
  %54 = icmp slt i64 %53, %1
  br i1 %54, label %51, label %55
55:
  %56 = atomicrmw sub ptr %45, i64 1 seq_cst, align 8
  %57 = call i32 @pthread_mutex_unlock(ptr nonnull %43)
  br label %58
58:
  ret void
}
declare i32 @sched_yield()
declare void @spin_hint()
declare i32 @clock_gettime(i32, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_mutex_unlock(ptr)
define internal fastcc i1 @counter_advance(ptr %0, i64 %1) unnamed_addr {
  %3 = atomicrmw add ptr %0, i64 1 seq_cst, align 128
  %4 = add i64 %3, 1
  %5 = icmp eq i64 %4, %1
  %6 = getelementptr inbounds nuw i8, ptr %0, i64 8
  %7 = load atomic i64, ptr %6 seq_cst, align 8
  %8 = icmp ne i64 %7, 0
  %9 = select i1 %8, i1 %5, i1 false
  br i1 %9, label %10, label %16
10:
  %11 = getelementptr inbounds nuw i8, ptr %0, i64 128
  %12 = tail call i32 @pthread_mutex_lock(ptr nonnull %11)
  %13 = tail call i32 @pthread_mutex_unlock(ptr nonnull %11)
  %14 = getelementptr inbounds nuw i8, ptr %0, i64 192
  %15 = tail call i32 @pthread_cond_broadcast(ptr nonnull %14)
  br label %16
16:
  ret i1 %5
}
declare i32 @pthread_setaffinity_np(i64, i64, ptr)
declare i32 @pthread_cond_broadcast(ptr)
define internal void @barrier(ptr captures(none) %0) {
  %2 = getelementptr inbounds nuw i8, ptr %0, i64 24
  %3 = load i64, ptr %2, align 8
  %4 = getelementptr inbounds nuw i8, ptr %0, i64 16
  %5 = load i64, ptr %4, align 8
  %6 = add nsw i64 %5, %3
  store i64 %6, ptr %4, align 8
  %7 = getelementptr inbounds nuw i8, ptr %0, i64 8
  %8 = load ptr, ptr %7, align 8
  %9 = tail call fastcc i1 @counter_advance(ptr %8, i64 %6)
  br i1 %9, label %15, label %10
10:
  %11 = load ptr, ptr %7, align 8
  %12 = load i64, ptr %4, align 8
  %13 = getelementptr inbounds nuw i8, ptr %0, i64 32
  %14 = load i64, ptr %13, align 8
  tail call fastcc void @counter_wait(ptr %11, i64 %12, i64 %14, i64 20000000)
  br label %15
15:
  ret void
}
define internal fastcc void @run_call(ptr nonnull readonly captures(none) %0, ptr readonly captures(none) %1, i64 %2, i64 %3, ptr nonnull %4) unnamed_addr {
  %6 = getelementptr inbounds nuw i8, ptr %1, i64 16
  %7 = load i64, ptr %6, align 8
  %8 = shl i64 %7, 3
  %9 = alloca i8, i64 %8, align 16
  %10 = icmp sgt i64 %7, 0
  br i1 %10, label %11, label %39
11:
  %12 = getelementptr inbounds nuw i8, ptr %1, i64 8
  %13 = load ptr, ptr %12, align 8
  %14 = getelementptr inbounds nuw i8, ptr %0, i64 24
  %15 = getelementptr inbounds nuw i8, ptr %0, i64 16
  br label %16
16:
  %17 = phi i64 [ 0, %11 ], [ %37, %33 ]
  %18 = getelementptr inbounds nuw %struct.twi_arg, ptr %13, i64 %17
  %19 = load i64, ptr %18, align 8
  %20 = getelementptr inbounds nuw i8, ptr %18, i64 8
  %21 = load i64, ptr %20, align 8
  %22 = icmp sgt i64 %19, -1
  br i1 %22, label %23, label %27
23:
  %24 = load ptr, ptr %15, align 8
  %25 = getelementptr inbounds nuw i64, ptr %24, i64 %19
  %26 = load i64, ptr %25, align 8
  br label %33
27:
  %28 = load ptr, ptr %14, align 8
  %29 = xor i64 %19, -1
  %30 = getelementptr inbounds nuw ptr, ptr %28, i64 %29
  %31 = load ptr, ptr %30, align 8
  %32 = ptrtoint ptr %31 to i64
  br label %33
33:
  %34 = phi i64 [ %26, %23 ], [ %32, %27 ]
  %35 = add i64 %34, %21
  %36 = getelementptr inbounds nuw i64, ptr %9, i64 %17
  store i64 %35, ptr %36, align 8
  %37 = add nuw nsw i64 %17, 1
  %38 = icmp eq i64 %37, %7
  br i1 %38, label %39, label %16
39:
  %40 = load ptr, ptr %1, align 8
  %41 = getelementptr inbounds nuw i8, ptr %0, i64 32
  %42 = load ptr, ptr %41, align 8
  %43 = getelementptr inbounds nuw i8, ptr %0, i64 40
  %44 = load i64, ptr %43, align 8
  %45 = mul nsw i64 %44, %2
  %46 = getelementptr inbounds i8, ptr %42, i64 %45
  call void %40(ptr nonnull %9, i64 %2, i64 %3, ptr %46, ptr nonnull %4)
  ret void
}
declare i64 @llvm.umax.i64(i64, i64)
declare i64 @llvm.umin.i64(i64, i64)
declare void @llvm.lifetime.start.p0(ptr captures(none))
declare void @llvm.lifetime.end.p0(ptr captures(none))
declare i64 @llvm.smin.i64(i64, i64)
declare i64 @llvm.smax.i64(i64, i64)
