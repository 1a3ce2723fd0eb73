; Generated from tilewright/runtime/native/support by make support-ir.
%struct.pool = type { i64, [120 x i8], i64, i64, i64, i64, i64, [1024 x ptr], %union.pthread_mutex_t, [40 x i8] }
%union.pthread_mutex_t = type { %struct.__pthread_mutex_s, [8 x i8] }
%struct.__pthread_mutex_s = type { i32, i32, i32, i32, i32, i32, %struct.__pthread_internal_list }
%struct.__pthread_internal_list = type { ptr, ptr }
%struct.twi_storage = type { ptr, i64 }
%struct.timespec = type { i64, i64 }
%struct.seat = type { i32, i8, i8, i8, i64, %struct.post, [64 x i8], i64, i32, %union.sem_t, [80 x i8] }
%struct.post = type { ptr, ptr, ptr, ptr, i64, i32, i16, i16 }
%union.sem_t = type { i64, [24 x i8] }
%struct.pool_team = type { %struct.team, ptr, i64, i64, i32 }
%struct.team = type { %struct.twi_team, ptr, ptr, ptr, i64 }
%struct.twi_team = type { ptr, ptr, i64 }
%struct.twi_call = type { ptr, ptr, i64, i64 }
%struct.cpu_set_t = type { [16 x i64] }
%union.pthread_attr_t = type { i64, [56 x i8] }
%struct.twi_arg = type { i64, i64 }
@tw_pool.once = internal global i32 0, align 4
@the_pool = internal global %struct.pool zeroinitializer, align 128
@.str = private unnamed_addr constant [14 x i8] c"/proc/meminfo\00", align 1
@.str.1 = private unnamed_addr constant [3 x i8] c"re\00", align 1
@.str.2 = private unnamed_addr constant [48 x i8] c"MemTotal:%*s kB MemFree:%*s kB MemAvailable:%ld\00", align 1
@.str.3 = private unnamed_addr constant [7 x i8] c"memory\00", align 1
@.str.4 = private unnamed_addr constant [18 x i8] c"/proc/self/cgroup\00", align 1
@.str.5 = private unnamed_addr constant [2 x i8] c":\00", align 1
@.str.6 = private unnamed_addr constant [2 x i8] c"\0A\00", align 1
@.str.7 = private unnamed_addr constant [2 x i8] c",\00", align 1
@.str.8 = private unnamed_addr constant [20 x i8] c"/sys/fs/cgroup/%s%s\00", align 1
@.str.9 = private unnamed_addr constant [11 x i8] c"memory.max\00", align 1
@.str.10 = private unnamed_addr constant [22 x i8] c"memory.limit_in_bytes\00", align 1
@.str.11 = private unnamed_addr constant [6 x i8] c"%s/%s\00", align 1
@.str.12 = private unnamed_addr constant [4 x i8] c"%ld\00", align 1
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
  %3 = alloca [4096 x i8], align 16
  %4 = alloca i64, align 8
  %5 = alloca [4096 x i8], align 16
  %6 = alloca [4096 x i8], align 16
  %7 = alloca ptr, align 8
  %8 = alloca ptr, align 8
  %9 = alloca i64, align 8
  %10 = icmp ugt i64 %1, 1048575
  br i1 %10, label %11, label %100
11:
  %12 = add i64 %1, 2097151
  %13 = and i64 %12, -2097152
  %14 = getelementptr inbounds nuw i8, ptr %0, i64 8
  store i64 %13, ptr %14, align 8
  call void @llvm.lifetime.start.p0(ptr nonnull %9)
  %15 = icmp ult i64 %12, 268435456
  br i1 %15, label %16, label %17
16:
  call void @llvm.lifetime.end.p0(ptr nonnull %9)
  br label %83
17:
  store i64 281474976710656, ptr %9, align 8
  %18 = tail call noalias ptr @fopen(ptr nonnull @.str, ptr nonnull @.str.1)
  %19 = icmp eq ptr %18, null
  br i1 %19, label %28, label %20
20:
  %21 = call i32 (ptr, ptr, ...) @__isoc99_fscanf(ptr nonnull %18, ptr nonnull @.str.2, ptr nonnull %9)
  %22 = icmp eq i32 %21, 1
  br i1 %22, label %24, label %23
23:
  store i64 281474976710656, ptr %9, align 8
  br label %24
24:
  %25 = call i32 @fclose(ptr nonnull %18)
  %26 = load i64, ptr %9, align 8
  %27 = shl nsw i64 %26, 10
  br label %28
28:
  %29 = phi i64 [ %27, %24 ], [ 288230376151711744, %17 ]
  call void @llvm.lifetime.start.p0(ptr nonnull %5)
  call void @llvm.lifetime.start.p0(ptr nonnull %6)
  call void @llvm.lifetime.start.p0(ptr nonnull %7)
  call void @llvm.lifetime.start.p0(ptr nonnull %8)
  %30 = call noalias ptr @fopen(ptr nonnull @.str.4, ptr nonnull @.str.1)
  %31 = icmp eq ptr %30, null
  br i1 %31, label %80, label %32
32:
  %33 = phi i64 [ %29, %28 ], [ %74, %73 ]
  br label %34
34:
  br label %35
35:
  %36 = call ptr @fgets(ptr nonnull %5, i32 4096, ptr nonnull %30)
  %37 = icmp eq ptr %36, null
  br i1 %37, label %78, label %38
38:
  store ptr %5, ptr %7, align 8
  %39 = call ptr @strsep(ptr nonnull %7, ptr nonnull @.str.5)
  %40 = call ptr @strsep(ptr nonnull %7, ptr nonnull @.str.5)
  store ptr %40, ptr %8, align 8
  %41 = call ptr @strsep(ptr nonnull %7, ptr nonnull @.str.6)
  %42 = icmp eq ptr %41, null
  br i1 %42, label %35, label %43
43:
  %44 = call ptr @strsep(ptr nonnull %8, ptr nonnull @.str.7)
  %45 = icmp eq ptr %44, null
  br i1 %45, label %34, label %46
46:
  %47 = load i8, ptr %44, align 1
  %48 = icmp eq i8 %47, 0
  br i1 %48, label %52, label %49
49:
  %50 = call i32 @strcmp(ptr nonnull dereferenceable(1) %44, ptr nonnull dereferenceable(7) @.str.3)
  %51 = icmp eq i32 %50, 0
  br i1 %51, label %52, label %43
52:
  br label %53
53:
  %54 = phi i64 [ %33, %52 ], [ %74, %77 ]
  %55 = call i32 (ptr, i64, ptr, ...) @snprintf(ptr nonnull dereferenceable(1) %6, i64 4096, ptr nonnull @.str.8, ptr nonnull %44, ptr nonnull %41)
  %56 = icmp slt i32 %55, 4096
  br i1 %56, label %57, label %73
57:
  %58 = load i8, ptr %44, align 1
  %59 = icmp eq i8 %58, 0
  call void @llvm.lifetime.start.p0(ptr nonnull %4)
  store i64 %54, ptr %4, align 8
  %60 = select i1 %59, ptr @.str.9, ptr @.str.10
  call void @llvm.lifetime.start.p0(ptr nonnull %3)
  %61 = call i32 (ptr, i64, ptr, ...) @snprintf(ptr nonnull dereferenceable(1) %3, i64 4096, ptr nonnull @.str.11, ptr nonnull %6, ptr nonnull %60)
  %62 = icmp sgt i32 %61, 4095
  br i1 %62, label %71, label %63
63:
  %64 = call noalias ptr @fopen(ptr nonnull %3, ptr nonnull @.str.1)
  %65 = icmp eq ptr %64, null
  br i1 %65, label %71, label %66
66:
  %67 = call i32 (ptr, ptr, ...) @__isoc99_fscanf(ptr nonnull %64, ptr nonnull @.str.12, ptr nonnull %4)
  %68 = call i32 @fclose(ptr nonnull %64)
  %69 = load i64, ptr %4, align 8
  %70 = call i64 @llvm.smin.i64(i64 %54, i64 %69)
  br label %71
71:
  %72 = phi i64 [ %54, %57 ], [ %54, %63 ], [ %70, %66 ]
  call void @llvm.lifetime.end.p0(ptr nonnull %3)
  call void @llvm.lifetime.end.p0(ptr nonnull %4)
  br label %73
73:
  %74 = phi i64 [ %72, %71 ], [ %54, %53 ]
  %75 = call ptr @strrchr(ptr nonnull dereferenceable(1) %41, i32 47)
  %76 = icmp eq ptr %75, null
  br i1 %76, label %32, label %77
77:
  store i8 0, ptr %75, align 1
  br label %53
78:
  %79 = call i32 @fclose(ptr nonnull %30)
  br label %80
80:
  %81 = phi i64 [ %33, %78 ], [ %29, %28 ]
  call void @llvm.lifetime.end.p0(ptr nonnull %5)
  call void @llvm.lifetime.end.p0(ptr nonnull %6)
  call void @llvm.lifetime.end.p0(ptr nonnull %7)
  call void @llvm.lifetime.end.p0(ptr nonnull %8)
  %82 = icmp sgt i64 %13, %81
  call void @llvm.lifetime.end.p0(ptr nonnull %9)
  br i1 %82, label %97, label %83
83:
  %84 = add i64 %13, 2097152
  %85 = call ptr @mmap(ptr null, i64 %84, i32 3, i32 34, i32 -1, i64 0)
  %86 = icmp eq ptr %85, inttoptr (i64 -1 to ptr)
  br i1 %86, label %97, label %87
87:
  %88 = ptrtoint ptr %85 to i64
  %89 = sub i64 0, %88
  %90 = and i64 %89, 2097151
  %91 = getelementptr inbounds nuw i8, ptr %85, i64 %90
  %92 = call i32 @munmap(ptr %85, i64 %90)
  %93 = getelementptr inbounds nuw i8, ptr %91, i64 %13
  %94 = sub nuw nsw i64 2097152, %90
  %95 = call i32 @munmap(ptr %93, i64 %94)
  %96 = call i32 @madvise(ptr %91, i64 range(i64 0, -2097151) %13, i32 14)
  br label %97
97:
  %98 = phi ptr [ null, %80 ], [ %91, %87 ], [ null, %83 ]
  store ptr %98, ptr %0, align 8
  %99 = icmp ne ptr %98, null
  br label %107
100:
  %101 = tail call i64 @llvm.umax.i64(i64 %1, i64 1)
  %102 = add nuw nsw i64 %101, 63
  %103 = and i64 %102, 2097088
  %104 = getelementptr inbounds nuw i8, ptr %0, i64 8
  store i64 %103, ptr %104, align 8
  %105 = tail call i32 @posix_memalign(ptr nonnull %0, i64 64, i64 %103)
  %106 = icmp eq i32 %105, 0
  br label %107
107:
  %108 = phi i1 [ %99, %97 ], [ %106, %100 ]
  ret i1 %108
}
define nonnull ptr @tw_pool(i64 %0) {
  %2 = tail call i32 @pthread_once(ptr nonnull @tw_pool.once, ptr nonnull @prepare_pool)
  %3 = tail call i32 @pthread_mutex_lock(ptr nonnull getelementptr inbounds nuw (i8, ptr @the_pool, i64 8360))
  %4 = add i64 %0, -1
  %5 = icmp ult i64 %4, 1024
  br i1 %5, label %6, label %7
6:
  store i64 %0, ptr getelementptr inbounds nuw (i8, ptr @the_pool, i64 128), align 128
  br label %7
7:
  %8 = tail call i32 @pthread_mutex_unlock(ptr nonnull getelementptr inbounds nuw (i8, ptr @the_pool, i64 8360))
  ret ptr @the_pool
}
declare i32 @pthread_once(ptr, ptr)
define internal void @prepare_pool() {
  %1 = tail call i32 @pthread_mutex_init(ptr nonnull getelementptr inbounds nuw (i8, ptr @the_pool, i64 8360), ptr null)
  tail call void @llvm.memset.p0.i64(ptr nonnull align 16 dereferenceable(24) getelementptr inbounds nuw (i8, ptr @the_pool, i64 144), i8 0, i64 24, i1 false)
  %2 = tail call i32 @__register_atfork(ptr null, ptr null, ptr nonnull @reset_pool, ptr null)
  ret void
}
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
define i32 @tw_launch(ptr %0, ptr readonly captures(none) %1, i64 %2, ptr readonly captures(none) %3, i64 %4) {
  %6 = alloca %struct.timespec, align 8
  %7 = alloca %struct.timespec, align 8
  %8 = alloca %struct.seat, align 128
  %9 = alloca %struct.pool_team, align 8
  %10 = icmp slt i64 %2, 1
  br i1 %10, label %123, label %11
11:
  %12 = getelementptr inbounds nuw i8, ptr %0, i64 32
  %13 = load ptr, ptr %12, align 8
  %14 = icmp eq ptr %13, null
  br i1 %14, label %30, label %15
15:
  %16 = phi i64 [ %21, %15 ], [ 0, %11 ]
  %17 = getelementptr inbounds nuw %struct.twi_call, ptr %1, i64 %16
  %18 = getelementptr inbounds nuw i8, ptr %17, i64 24
  %19 = load i64, ptr %18, align 8
  %20 = icmp ne i64 %19, 0
  %21 = add nuw nsw i64 %16, 1
  %22 = icmp eq i64 %21, %2
  %23 = select i1 %20, i1 true, i1 %22
  br i1 %23, label %24, label %15
24:
  br i1 %20, label %25, label %30
25:
  %26 = getelementptr inbounds nuw i8, ptr %0, i64 40
  %27 = load i64, ptr %26, align 8
  %28 = tail call i64 @llvm.smax.i64(i64 %27, i64 1)
  %29 = tail call i64 @llvm.umin.i64(i64 %28, i64 1024)
  br label %30
30:
  %31 = phi i64 [ %29, %25 ], [ 1, %11 ], [ 1, %24 ]
  %32 = getelementptr inbounds nuw i8, ptr %9, i64 24
  store ptr @staff, ptr %32, align 8
  %33 = getelementptr inbounds nuw i8, ptr %9, i64 56
  store ptr %13, ptr %33, align 8
  %34 = getelementptr inbounds nuw i8, ptr %9, i64 64
  store i64 %31, ptr %34, align 8
  %35 = getelementptr inbounds nuw i8, ptr %9, i64 72
  store i64 -1, ptr %35, align 8
  %36 = getelementptr inbounds nuw i8, ptr %9, i64 80
  store i32 0, ptr %36, align 8
  %37 = getelementptr inbounds nuw i8, ptr %9, i64 84
  store i32 0, ptr %37, align 4
  %38 = shl nuw nsw i64 %31, 3
  %39 = alloca i8, i64 %38, align 16
  %40 = getelementptr inbounds nuw i8, ptr %9, i64 32
  store ptr %39, ptr %40, align 8
  call void @llvm.lifetime.start.p0(ptr nonnull %8)
  store ptr %8, ptr %39, align 16
  store ptr @no_barrier, ptr %9, align 8
  %41 = getelementptr inbounds nuw i8, ptr %9, i64 8
  store ptr @share, ptr %41, align 8
  %42 = getelementptr inbounds nuw i8, ptr %9, i64 16
  store i64 1, ptr %42, align 8
  %43 = call i64 @llvm.umin.i64(i64 %4, i64 1125899906842624)
  %44 = add nuw nsw i64 %43, 127
  %45 = and i64 %44, 4503599627370368
  %46 = getelementptr inbounds nuw i8, ptr %9, i64 48
  store i64 %45, ptr %46, align 8
  %47 = getelementptr inbounds nuw i8, ptr %0, i64 16
  %48 = load ptr, ptr %47, align 8
  %49 = getelementptr inbounds nuw i8, ptr %0, i64 48
  %50 = mul nuw nsw i64 %31, %45
  %51 = call ptr %48(ptr nonnull %49, i64 %50, i64 0)
  %52 = getelementptr inbounds nuw i8, ptr %9, i64 40
  store ptr %51, ptr %52, align 8
  %53 = icmp eq ptr %51, null
  br i1 %53, label %54, label %55
54:
  call void @llvm.lifetime.end.p0(ptr nonnull %8)
  br label %123
55:
  %56 = getelementptr inbounds nuw i8, ptr %0, i64 64
  %57 = load ptr, ptr %56, align 8
  %58 = icmp eq ptr %57, null
  br i1 %58, label %66, label %59
59:
  call void @llvm.lifetime.start.p0(ptr nonnull %7)
  call void @llvm.memset.p0.i64(ptr nonnull align 8 dereferenceable(16) %7, i8 0, i64 16, i1 false)
  %60 = call i32 @clock_gettime(i32 1, ptr nonnull %7)
  %61 = load i64, ptr %7, align 8
  %62 = mul nsw i64 %61, 1000000000
  %63 = getelementptr inbounds nuw i8, ptr %7, i64 8
  %64 = load i64, ptr %63, align 8
  %65 = add nsw i64 %62, %64
  call void @llvm.lifetime.end.p0(ptr nonnull %7)
  br label %66
66:
  %67 = phi i64 [ %65, %59 ], [ 0, %55 ]
  %68 = getelementptr inbounds nuw i8, ptr %6, i64 8
  br label %69
69:
  %70 = phi i64 [ %67, %66 ], [ %92, %91 ]
  %71 = phi i64 [ 0, %66 ], [ %93, %91 ]
  %72 = load ptr, ptr %32, align 8
  %73 = getelementptr inbounds nuw %struct.twi_call, ptr %1, i64 %71
  %74 = getelementptr inbounds nuw i8, ptr %73, i64 24
  %75 = load i64, ptr %74, align 8
  %76 = icmp ne i64 %75, 0
  %77 = call i32 %72(ptr nonnull %9, i1 %76)
  %78 = icmp eq i32 %77, 0
  br i1 %78, label %79, label %95
79:
  call fastcc void @run_call(ptr nonnull %0, ptr nonnull readonly %73, ptr readonly %3, ptr nonnull %9)
  %80 = load ptr, ptr %56, align 8
  %81 = icmp eq ptr %80, null
  br i1 %81, label %91, label %82
82:
  call void @llvm.lifetime.start.p0(ptr nonnull %6)
  call void @llvm.memset.p0.i64(ptr nonnull align 8 dereferenceable(16) %6, i8 0, i64 16, i1 false)
  %83 = call i32 @clock_gettime(i32 1, ptr nonnull %6)
  %84 = load i64, ptr %6, align 8
  %85 = mul nsw i64 %84, 1000000000
  %86 = load i64, ptr %68, align 8
  %87 = add nsw i64 %85, %86
  call void @llvm.lifetime.end.p0(ptr nonnull %6)
  %88 = sub nsw i64 %87, %70
  %89 = load ptr, ptr %56, align 8
  %90 = getelementptr inbounds nuw i8, ptr %89, i64 8
  store ptr %90, ptr %56, align 8
  store i64 %88, ptr %89, align 8
  br label %91
91:
  %92 = phi i64 [ %87, %82 ], [ %70, %79 ]
  %93 = add nuw nsw i64 %71, 1
  %94 = icmp eq i64 %93, %2
  br i1 %94, label %95, label %69
95:
  %96 = load i64, ptr %35, align 8
  %97 = icmp sgt i64 %96, -1
  call void @llvm.lifetime.end.p0(ptr nonnull %8)
  br i1 %97, label %98, label %123
98:
  %99 = getelementptr inbounds nuw i8, ptr %13, i64 8360
  %100 = call i32 @pthread_mutex_lock(ptr nonnull %99)
  %101 = load i64, ptr %42, align 8
  %102 = icmp sgt i64 %101, 1
  br i1 %102, label %103, label %117
103:
  %104 = phi i64 [ %115, %103 ], [ %101, %98 ]
  %105 = load ptr, ptr %40, align 8
  %106 = add nsw i64 %104, -1
  store i64 %106, ptr %42, align 8
  %107 = getelementptr inbounds ptr, ptr %105, i64 %106
  %108 = load ptr, ptr %107, align 8
  %109 = getelementptr inbounds nuw i8, ptr %108, i64 256
  store i8 0, ptr %109, align 128
  %110 = load ptr, ptr %33, align 8
  %111 = getelementptr inbounds nuw i8, ptr %110, i64 152
  %112 = load i64, ptr %111, align 8
  %113 = add nsw i64 %112, -1
  store i64 %113, ptr %111, align 8
  %114 = atomicrmw add ptr %110, i64 1 seq_cst, align 128
  %115 = load i64, ptr %42, align 8
  %116 = icmp sgt i64 %115, 1
  br i1 %116, label %103, label %117
117:
  %118 = getelementptr inbounds nuw i8, ptr %13, i64 144
  %119 = load i64, ptr %118, align 16
  %120 = add nsw i64 %119, -1
  store i64 %120, ptr %118, align 16
  %121 = atomicrmw add ptr %13, i64 1 seq_cst, align 128
  %122 = call i32 @pthread_mutex_unlock(ptr nonnull %99)
  br label %123
123:
  %124 = phi i32 [ 0, %5 ], [ %77, %117 ], [ %77, %95 ], [ 2, %54 ]
  ret i32 %124
}
declare void @llvm.memset.p0.i64(ptr writeonly captures(none), i8, i64, i1 immarg)
define internal i32 @staff(ptr captures(none) %0, i1 %1) {
  %3 = alloca %struct.cpu_set_t, align 8
  %4 = alloca %struct.cpu_set_t, align 8
  %5 = alloca %union.pthread_attr_t, align 8
  %6 = alloca %struct.cpu_set_t, align 8
  %7 = getelementptr inbounds nuw i8, ptr %0, i64 56
  %8 = load ptr, ptr %7, align 8
  br i1 %1, label %9, label %235
9:
  %10 = getelementptr inbounds nuw i8, ptr %0, i64 64
  %11 = load i64, ptr %10, align 8
  %12 = icmp eq i64 %11, 1
  br i1 %12, label %235, label %13
13:
  %14 = tail call i32 @sched_getcpu()
  %15 = getelementptr inbounds nuw i8, ptr %0, i64 72
  %16 = load i64, ptr %15, align 8
  %17 = load atomic i64, ptr %8 monotonic, align 128
  %18 = icmp eq i64 %16, %17
  br i1 %18, label %181, label %19
19:
  %20 = getelementptr inbounds nuw i8, ptr %8, i64 8360
  %21 = tail call i32 @pthread_mutex_lock(ptr nonnull %20)
  %22 = load i64, ptr %15, align 8
  %23 = icmp slt i64 %22, 0
  br i1 %23, label %24, label %29
24:
  %25 = getelementptr inbounds nuw i8, ptr %8, i64 144
  %26 = load i64, ptr %25, align 16
  %27 = add nsw i64 %26, 1
  store i64 %27, ptr %25, align 16
  %28 = atomicrmw add ptr %8, i64 1 seq_cst, align 128
  br label %29
29:
  call void @llvm.lifetime.start.p0(ptr nonnull %6)
  %30 = load ptr, ptr %7, align 8
  %31 = getelementptr inbounds nuw i8, ptr %0, i64 16
  %32 = getelementptr inbounds nuw i8, ptr %30, i64 128
  %33 = load i64, ptr %32, align 128
  %34 = load i64, ptr %10, align 8
  %35 = tail call i64 @llvm.smax.i64(i64 %33, i64 %34)
  %36 = getelementptr inbounds nuw i8, ptr %30, i64 144
  %37 = load i64, ptr %36, align 16
  %38 = sub nsw i64 %35, %37
  %39 = tail call i64 @llvm.smax.i64(i64 %38, i64 0)
  %40 = sdiv i64 %39, %37
  %41 = add nsw i64 %37, -1
  %42 = add nsw i64 %41, %39
  %43 = sdiv i64 %42, %37
  %44 = add nsw i64 %43, 1
  %45 = tail call i64 @llvm.smin.i64(i64 %44, i64 %34)
  %46 = add nsw i64 %40, 1
  %47 = load i64, ptr %31, align 8
  %48 = add nsw i64 %47, %39
  %49 = getelementptr inbounds nuw i8, ptr %30, i64 152
  %50 = load i64, ptr %49, align 8
  %51 = sub i64 %48, %50
  %52 = tail call i64 @llvm.smax.i64(i64 %51, i64 %46)
  %53 = tail call i64 @llvm.smin.i64(i64 %45, i64 %52)
  %54 = icmp sgt i64 %47, %53
  br i1 %54, label %55, label %72
55:
  %56 = getelementptr inbounds nuw i8, ptr %0, i64 32
  br label %57
57:
  %58 = phi i64 [ %47, %55 ], [ %70, %57 ]
  %59 = load ptr, ptr %56, align 8
  %60 = add nsw i64 %58, -1
  store i64 %60, ptr %31, align 8
  %61 = getelementptr inbounds ptr, ptr %59, i64 %60
  %62 = load ptr, ptr %61, align 8
  %63 = getelementptr inbounds nuw i8, ptr %62, i64 256
  store i8 0, ptr %63, align 128
  %64 = load ptr, ptr %7, align 8
  %65 = getelementptr inbounds nuw i8, ptr %64, i64 152
  %66 = load i64, ptr %65, align 8
  %67 = add nsw i64 %66, -1
  store i64 %67, ptr %65, align 8
  %68 = load ptr, ptr %7, align 8
  %69 = atomicrmw add ptr %68, i64 1 seq_cst, align 128
  %70 = load i64, ptr %31, align 8
  %71 = icmp sgt i64 %70, %53
  br i1 %71, label %57, label %72
72:
  %73 = phi i64 [ %47, %29 ], [ %70, %57 ]
  %74 = icmp slt i64 %73, %45
  br i1 %74, label %75, label %135
75:
  %76 = getelementptr inbounds nuw i8, ptr %30, i64 160
  %77 = getelementptr inbounds nuw i8, ptr %30, i64 136
  %78 = getelementptr inbounds nuw i8, ptr %30, i64 168
  %79 = getelementptr inbounds nuw i8, ptr %0, i64 32
  %80 = load i64, ptr %49, align 8
  %81 = icmp slt i64 %80, %39
  br i1 %81, label %86, label %135
82:
  %83 = add nuw nsw i64 %87, 1
  %84 = load i64, ptr %49, align 8
  %85 = icmp slt i64 %84, %39
  br i1 %85, label %86, label %135
86:
  %87 = phi i64 [ %83, %82 ], [ 0, %75 ]
  %88 = load i64, ptr %76, align 32
  %89 = icmp eq i64 %87, %88
  br i1 %89, label %90, label %117
90:
  call void @llvm.lifetime.start.p0(ptr nonnull %4)
  call void @llvm.lifetime.start.p0(ptr nonnull %5)
  call void @llvm.memset.p0.i64(ptr nonnull align 8 dereferenceable(128) %4, i8 0, i64 128, i1 false)
  %91 = call i32 @sched_getaffinity(i32 0, i64 128, ptr nonnull %4)
  %92 = call i32 @__sched_cpucount(i64 128, ptr nonnull %4)
  %93 = sext i32 %92 to i64
  store i64 %93, ptr %77, align 8
  %94 = call noalias align 128 dereferenceable_or_null(384) ptr @aligned_alloc(i64 128, i64 384)
  %95 = icmp eq ptr %94, null
  br i1 %95, label %111, label %96
96:
  call void @llvm.memset.p0.i64(ptr nonnull align 128 dereferenceable(136) %94, i8 0, i64 136, i1 false)
  %97 = getelementptr inbounds nuw i8, ptr %94, i64 140
  call void @llvm.memset.p0.i64(ptr nonnull align 4 dereferenceable(120) %97, i8 0, i64 120, i1 false)
  %98 = getelementptr inbounds nuw i8, ptr %94, i64 264
  call void @llvm.memset.p0.i64(ptr nonnull align 8 dereferenceable(120) %98, i8 0, i64 120, i1 false)
  %99 = call i32 @sched_getcpu()
  %100 = getelementptr inbounds nuw i8, ptr %94, i64 136
  store i32 %99, ptr %100, align 8
  %101 = getelementptr inbounds nuw i8, ptr %94, i64 260
  store i32 -1, ptr %101, align 4
  %102 = getelementptr inbounds nuw i8, ptr %94, i64 144
  %103 = call i32 @sem_init(ptr nonnull %102, i32 0, i32 0)
  %104 = call i32 @pthread_attr_init(ptr nonnull %5)
  %105 = call i32 @pthread_attr_setstacksize(ptr nonnull %5, i64 2031616)
  %106 = getelementptr inbounds nuw i8, ptr %94, i64 128
  %107 = call i32 @pthread_create(ptr nonnull %106, ptr nonnull %5, ptr nonnull @work, ptr nonnull %94)
  %108 = call i32 @pthread_attr_destroy(ptr nonnull %5)
  %109 = icmp eq i32 %107, 0
  br i1 %109, label %113, label %110
110:
  call void @free(ptr nonnull %94)
  br label %111
111:
  call void @llvm.lifetime.end.p0(ptr nonnull %4)
  call void @llvm.lifetime.end.p0(ptr nonnull %5)
  %112 = load i64, ptr %31, align 8
  br label %135
113:
  %114 = load i64, ptr %76, align 32
  %115 = add nsw i64 %114, 1
  store i64 %115, ptr %76, align 32
  %116 = getelementptr inbounds ptr, ptr %78, i64 %114
  store ptr %94, ptr %116, align 8
  call void @llvm.lifetime.end.p0(ptr nonnull %4)
  call void @llvm.lifetime.end.p0(ptr nonnull %5)
  br label %117
117:
  %118 = getelementptr inbounds nuw ptr, ptr %78, i64 %87
  %119 = load ptr, ptr %118, align 8
  %120 = getelementptr inbounds nuw i8, ptr %119, i64 256
  %121 = load i8, ptr %120, align 128
  %122 = trunc nuw i8 %121 to i1
  br i1 %122, label %131, label %123
123:
  store i8 1, ptr %120, align 128
  %124 = load i64, ptr %49, align 8
  %125 = add nsw i64 %124, 1
  store i64 %125, ptr %49, align 8
  %126 = load ptr, ptr %118, align 8
  %127 = load ptr, ptr %79, align 8
  %128 = load i64, ptr %31, align 8
  %129 = add nsw i64 %128, 1
  store i64 %129, ptr %31, align 8
  %130 = getelementptr inbounds ptr, ptr %127, i64 %128
  store ptr %126, ptr %130, align 8
  br label %131
131:
  %132 = load i64, ptr %31, align 8
  %133 = icmp slt i64 %132, %45
  br i1 %133, label %82, label %134
134:
  br label %135
135:
  %136 = phi i64 [ %112, %111 ], [ %73, %72 ], [ %132, %134 ], [ %73, %75 ], [ %132, %82 ]
  %137 = icmp sgt i64 %136, 1
  br i1 %137, label %138, label %151
138:
  %139 = getelementptr inbounds nuw i8, ptr %0, i64 32
  %140 = load ptr, ptr %139, align 8
  %141 = getelementptr inbounds nuw i8, ptr %140, i64 8
  %142 = load ptr, ptr %141, align 8
  %143 = getelementptr inbounds nuw i8, ptr %142, i64 4
  %144 = load atomic i8, ptr %143 seq_cst, align 1
  %145 = trunc i8 %144 to i1
  br i1 %145, label %146, label %151
146:
  call void @llvm.memset.p0.i64(ptr nonnull align 8 dereferenceable(128) %6, i8 0, i64 128, i1 false)
  %147 = call i32 @sched_getaffinity(i32 0, i64 128, ptr nonnull %6)
  %148 = call i32 @__sched_cpucount(i64 128, ptr nonnull %6)
  %149 = sext i32 %148 to i64
  %150 = getelementptr inbounds nuw i8, ptr %30, i64 136
  store i64 %149, ptr %150, align 8
  br label %151
151:
  %152 = load i64, ptr %31, align 8
  %153 = icmp sgt i64 %152, 1
  br i1 %153, label %154, label %178
154:
  %155 = getelementptr inbounds nuw i8, ptr %0, i64 32
  %156 = getelementptr inbounds nuw i8, ptr %30, i64 136
  br label %157
157:
  %158 = phi i64 [ 1, %154 ], [ %175, %174 ]
  %159 = load ptr, ptr %155, align 8
  %160 = getelementptr inbounds nuw ptr, ptr %159, i64 %158
  %161 = load ptr, ptr %160, align 8
  %162 = getelementptr inbounds nuw i8, ptr %161, i64 5
  %163 = load atomic i8, ptr %162 seq_cst, align 1
  %164 = load i64, ptr %156, align 8
  %165 = icmp sgt i64 %35, %164
  %166 = trunc i8 %163 to i1
  %167 = xor i1 %165, %166
  br i1 %167, label %168, label %174
168:
  %169 = load ptr, ptr %155, align 8
  %170 = getelementptr inbounds nuw ptr, ptr %169, i64 %158
  %171 = load ptr, ptr %170, align 8
  %172 = getelementptr inbounds nuw i8, ptr %171, i64 5
  %173 = zext i1 %165 to i8
  store atomic i8 %173, ptr %172 seq_cst, align 1
  br label %174
174:
  %175 = add nuw nsw i64 %158, 1
  %176 = load i64, ptr %31, align 8
  %177 = icmp slt i64 %175, %176
  br i1 %177, label %157, label %178
178:
  %179 = load atomic i64, ptr %30 seq_cst, align 8
  store i64 %179, ptr %15, align 8
  call void @llvm.lifetime.end.p0(ptr nonnull %6)
  %180 = call i32 @pthread_mutex_unlock(ptr nonnull %20)
  br label %185
181:
  %182 = getelementptr inbounds nuw i8, ptr %0, i64 80
  %183 = load i32, ptr %182, align 8
  %184 = icmp eq i32 %14, %183
  br i1 %184, label %235, label %185
185:
  %186 = getelementptr inbounds nuw i8, ptr %0, i64 80
  store i32 %14, ptr %186, align 8
  %187 = getelementptr inbounds nuw i8, ptr %0, i64 16
  %188 = load i64, ptr %187, align 8
  %189 = icmp sgt i64 %188, 1
  br i1 %189, label %190, label %235
190:
  %191 = getelementptr inbounds nuw i8, ptr %0, i64 32
  %192 = icmp slt i32 %14, 0
  %193 = icmp samesign ult i32 %14, 1024
  %194 = zext nneg i32 %14 to i64
  %195 = and i64 %194, 63
  %196 = shl nuw i64 1, %195
  %197 = xor i64 %196, -1
  %198 = lshr i64 %194, 6
  %199 = getelementptr inbounds nuw i64, ptr %3, i64 %198
  br label %200
200:
  %201 = phi i64 [ 1, %190 ], [ %232, %231 ]
  %202 = load ptr, ptr %191, align 8
  %203 = getelementptr inbounds nuw ptr, ptr %202, i64 %201
  %204 = load ptr, ptr %203, align 8
  call void @llvm.lifetime.start.p0(ptr nonnull %3)
  %205 = getelementptr inbounds nuw i8, ptr %204, i64 260
  %206 = load i32, ptr %205, align 4
  %207 = icmp eq i32 %206, %14
  br i1 %207, label %231, label %208
208:
  %209 = getelementptr inbounds nuw i8, ptr %204, i64 5
  %210 = load atomic i8, ptr %209 seq_cst, align 1
  %211 = trunc i8 %210 to i1
  %212 = or i1 %192, %211
  br i1 %212, label %231, label %213
213:
  %214 = getelementptr inbounds nuw i8, ptr %204, i64 4
  %215 = load atomic i8, ptr %214 seq_cst, align 1
  %216 = trunc i8 %215 to i1
  br i1 %216, label %221, label %217
217:
  %218 = getelementptr inbounds nuw i8, ptr %204, i64 136
  %219 = load atomic i32, ptr %218 seq_cst, align 4
  %220 = icmp eq i32 %219, %14
  br i1 %220, label %221, label %231
221:
  store i32 %14, ptr %205, align 4
  call void @llvm.memset.p0.i64(ptr nonnull align 8 dereferenceable(128) %3, i8 0, i64 128, i1 false)
  %222 = call i32 @sched_getaffinity(i32 0, i64 128, ptr nonnull %3)
  %223 = call i32 @__sched_cpucount(i64 128, ptr nonnull %3)
  br i1 %193, label %224, label %227
224:
  %225 = load i64, ptr %199, align 8
  %226 = and i64 %225, %197
  store i64 %226, ptr %199, align 8
  br label %227
227:
  %228 = getelementptr inbounds nuw i8, ptr %204, i64 128
  %229 = load i64, ptr %228, align 128
  %230 = call i32 @pthread_setaffinity_np(i64 %229, i64 128, ptr nonnull %3)
  br label %231
231:
  call void @llvm.lifetime.end.p0(ptr nonnull %3)
  %232 = add nuw nsw i64 %201, 1
  %233 = load i64, ptr %187, align 8
  %234 = icmp slt i64 %232, %233
  br i1 %234, label %200, label %235
235:
  ret i32 0
}
declare i32 @posix_memalign(ptr, i64, i64)
declare ptr @mmap(ptr, i64, i32, i32, i32, i64)
declare i32 @madvise(ptr, i64, i32)
declare noalias ptr @fopen(ptr readonly captures(none), ptr readonly captures(none))
declare i32 @__isoc99_fscanf(ptr, ptr, ...)
declare i32 @fclose(ptr captures(none))
declare ptr @fgets(ptr writeonly, i32, ptr captures(none))
declare ptr @strsep(ptr, ptr)
declare i32 @strcmp(ptr captures(none), ptr captures(none))
declare i32 @snprintf(ptr noalias writeonly captures(none), i64, ptr readonly captures(none), ...)
declare ptr @strrchr(ptr, i32)
define internal void @reset_pool() {
  %1 = tail call i32 @pthread_mutex_init(ptr nonnull getelementptr inbounds nuw (i8, ptr @the_pool, i64 8360), ptr null)
  tail call void @llvm.memset.p0.i64(ptr nonnull align 16 dereferenceable(24) getelementptr inbounds nuw (i8, ptr @the_pool, i64 144), i8 0, i64 24, i1 false)
  ret void
}
declare i32 @__register_atfork(ptr, ptr, ptr, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @sched_getcpu()
declare noalias ptr @aligned_alloc(i64 allocalign, i64)
declare i32 @sem_init(ptr, i32, i32)
declare i32 @pthread_attr_init(ptr)
declare i32 @pthread_attr_setstacksize(ptr, i64)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
define internal noalias ptr @work(ptr %0) {
  %2 = alloca %struct.timespec, align 8
  %3 = alloca %struct.timespec, align 8
  %4 = getelementptr inbounds nuw i8, ptr %0, i64 136
  %5 = getelementptr inbounds nuw i8, ptr %3, i64 8
  %6 = getelementptr inbounds nuw i8, ptr %2, i64 8
  %7 = getelementptr inbounds nuw i8, ptr %0, i64 4
  %8 = getelementptr inbounds nuw i8, ptr %0, i64 144
  br label %9
9:
  %10 = load atomic i32, ptr %0 acquire, align 128
  switch i32 %10, label %16 [
    i32 3, label %40
    i32 1, label %11
  ]
11:
  %12 = cmpxchg ptr %0, i32 1, i32 2 seq_cst seq_cst, align 128
  %13 = extractvalue { i32, i1 } %12, 1
  br i1 %13, label %14, label %16
14:
  call fastcc void @take_turns(ptr nonnull %0)
  store atomic i32 0, ptr %0 release, align 128
  %15 = call i32 @sched_getcpu()
  store atomic i32 %15, ptr %4 monotonic, align 8
  br label %39
16:
  %17 = call fastcc i1 @spin_while(ptr nonnull %0, i32 0)
  br i1 %17, label %39, label %18
18:
  call void @llvm.lifetime.start.p0(ptr nonnull %3)
  call void @llvm.memset.p0.i64(ptr nonnull align 8 dereferenceable(16) %3, i8 0, i64 16, i1 false)
  %19 = call i32 @clock_gettime(i32 1, ptr nonnull %3)
  %20 = load i64, ptr %3, align 8
  %21 = load i64, ptr %5, align 8
  call void @llvm.lifetime.end.p0(ptr nonnull %3)
  br label %22
22:
  call void @llvm.lifetime.start.p0(ptr nonnull %2)
  call void @llvm.memset.p0.i64(ptr nonnull align 8 dereferenceable(16) %2, i8 0, i64 16, i1 false)
  %23 = call i32 @clock_gettime(i32 1, ptr nonnull %2)
  %24 = load i64, ptr %2, align 8
  %25 = load i64, ptr %6, align 8
  call void @llvm.lifetime.end.p0(ptr nonnull %2)
  %26 = sub i64 %24, %20
  %27 = mul i64 %26, 1000000000
  %28 = sub i64 %25, %21
  %29 = add i64 %28, %27
  %30 = icmp slt i64 %29, 1000000
  br i1 %30, label %31, label %33
31:
  %32 = call fastcc i1 @spin_while(ptr nonnull %0, i32 0)
  br i1 %32, label %39, label %22
33:
  store atomic i8 1, ptr %7 seq_cst, align 1
  %34 = load atomic i32, ptr %0 seq_cst, align 4
  %35 = icmp eq i32 %34, 0
  br i1 %35, label %36, label %38
36:
  %37 = call i32 @sem_wait(ptr nonnull %8)
  br label %38
38:
  store atomic i8 0, ptr %7 seq_cst, align 1
  br label %39
39:
  br label %9
40:
  ret ptr null
}
declare i32 @pthread_attr_destroy(ptr)
define internal fastcc void @take_turns(ptr captures(none) %0) unnamed_addr {
  %2 = getelementptr inbounds nuw i8, ptr %0, i64 16
  br label %3
3:
  %4 = phi i1 [ false, %1 ], [ true, %3 ]
  %5 = tail call fastcc i1 @run_some(ptr nonnull %2, ptr %0, i1 true)
  br i1 %5, label %3, label %6
6:
  %7 = getelementptr inbounds nuw i8, ptr %0, i64 60
  %8 = load i16, ptr %7, align 4
  %9 = icmp eq i16 %8, 0
  %10 = or i1 %4, %9
  br i1 %10, label %11, label %39
11:
  %12 = getelementptr inbounds nuw i8, ptr %0, i64 62
  %13 = load i16, ptr %12, align 2
  %14 = icmp ugt i16 %13, 1
  br i1 %14, label %15, label %39
15:
  %16 = getelementptr inbounds nuw i8, ptr %0, i64 40
  br label %17
17:
  %18 = phi i32 [ 1, %15 ], [ %35, %31 ]
  br label %19
19:
  %20 = load ptr, ptr %16, align 8
  %21 = load i16, ptr %7, align 4
  %22 = zext i16 %21 to i32
  %23 = add nsw i32 %18, %22
  %24 = load i16, ptr %12, align 2
  %25 = zext i16 %24 to i32
  %26 = srem i32 %23, %25
  %27 = sext i32 %26 to i64
  %28 = getelementptr inbounds ptr, ptr %20, i64 %27
  %29 = load ptr, ptr %28, align 8
  %30 = tail call fastcc i1 @run_some(ptr nonnull %2, ptr %29, i1 false)
  br i1 %30, label %19, label %31
31:
  %32 = load i16, ptr %7, align 4
  %33 = icmp eq i16 %32, 0
  %34 = select i1 %33, i32 1, i32 %18
  %35 = add nsw i32 %34, %18
  %36 = load i16, ptr %12, align 2
  %37 = zext i16 %36 to i32
  %38 = icmp slt i32 %35, %37
  br i1 %38, label %17, label %39
39:
  ret void
}
define internal fastcc i1 @run_some(ptr readonly captures(none) %0, ptr captures(none) %1, i1 %2) unnamed_addr {
  %4 = getelementptr inbounds nuw i8, ptr %1, i64 8
  %5 = load atomic i64, ptr %4 monotonic, align 8
  %6 = getelementptr inbounds nuw i8, ptr %0, i64 40
  br label %7
7:
  %8 = phi i64 [ %5, %3 ], [ %25, %13 ]
  %9 = trunc i64 %8 to i32
  %10 = lshr i64 %8, 32
  %11 = trunc nuw i64 %10 to i32
  %12 = icmp eq i32 %11, %9
  br i1 %12, label %42, label %13
13:
  %14 = sub i32 %11, %9
  %15 = lshr i32 %14, 1
  %16 = load i32, ptr %6, align 8
  %17 = icmp ult i32 %15, %16
  %18 = select i1 %17, i32 %14, i32 %15
  %19 = zext i32 %18 to i64
  %20 = mul i64 %19, -4294967296
  %21 = select i1 %2, i64 %19, i64 %20
  %22 = add i64 %21, %8
  %23 = cmpxchg weak ptr %4, i64 %8, i64 %22 monotonic monotonic, align 8
  %24 = extractvalue { i64, i1 } %23, 1
  %25 = extractvalue { i64, i1 } %23, 0
  br i1 %24, label %26, label %7
26:
  %27 = sub i32 %11, %18
  %28 = select i1 %2, i32 %9, i32 %27
  %29 = load ptr, ptr %0, align 8
  %30 = getelementptr inbounds nuw i8, ptr %0, i64 8
  %31 = load ptr, ptr %30, align 8
  %32 = getelementptr inbounds nuw i8, ptr %0, i64 32
  %33 = load i64, ptr %32, align 8
  %34 = zext i32 %28 to i64
  %35 = add nsw i64 %33, %34
  %36 = add nsw i64 %35, %19
  %37 = getelementptr inbounds nuw i8, ptr %0, i64 16
  %38 = load ptr, ptr %37, align 8
  tail call void %29(ptr %31, i64 %35, i64 %36, ptr %38)
  %39 = lshr i64 %22, 32
  %40 = and i64 %22, 4294967295
  %41 = icmp ne i64 %39, %40
  br label %42
42:
  %43 = phi i1 [ %41, %26 ], [ false, %7 ]
  ret i1 %43
}
define internal fastcc i1 @spin_while(ptr readonly captures(none) %0, i32 range(i32 0, 3) %1) unnamed_addr {
  br label %3
3:
  %4 = phi i32 [ 0, %2 ], [ %8, %7 ]
  %5 = load atomic i32, ptr %0 acquire, align 128
  %6 = icmp ne i32 %5, %1
  br i1 %6, label %20, label %7
7:
  tail call void @spin_hint()
  %8 = add nuw nsw i32 %4, 1
  %9 = icmp eq i32 %8, 48
  br i1 %9, label %10, label %3
10:
  %11 = getelementptr inbounds nuw i8, ptr %0, i64 5
  %12 = load atomic i8, ptr %11 seq_cst, align 1
  %13 = trunc i8 %12 to i1
  br i1 %13, label %18, label %14
14:
  %15 = getelementptr inbounds nuw i8, ptr %0, i64 6
  %16 = load atomic i8, ptr %15 seq_cst, align 1
  %17 = trunc i8 %16 to i1
  br i1 %17, label %18, label %20
18:
  %19 = tail call i32 @sched_yield()
  br label %20
20:
  ret i1 %6
}
declare i32 @sem_wait(ptr)
declare void @spin_hint()
declare i32 @sched_yield()
declare i32 @clock_gettime(i32, ptr)
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @__sched_cpucount(i64, ptr)
declare i32 @pthread_setaffinity_np(i64, i64, ptr)
define internal void @no_barrier(ptr readnone captures(none) %0) {
  ret void
}
define internal void @share(ptr readonly captures(none) %0, ptr %1, ptr %2, i64 %3, i64 %4) {
  %6 = alloca %struct.timespec, align 8
  %7 = alloca %struct.cpu_set_t, align 8
  %8 = alloca %struct.timespec, align 8
  %9 = alloca %struct.timespec, align 8
  %10 = alloca %struct.cpu_set_t, align 8
  %11 = alloca %struct.cpu_set_t, align 8
  %12 = alloca %struct.timespec, align 8
  %13 = alloca %struct.timespec, align 8
  %14 = alloca %struct.timespec, align 8
  %15 = alloca %struct.timespec, align 8
  %16 = alloca i32, align 4
  %17 = alloca %struct.timespec, align 8
  %18 = tail call i64 @llvm.umax.i64(i64 %4, i64 1)
  %19 = tail call i64 @llvm.umin.i64(i64 %18, i64 4294967295)
  %20 = icmp sgt i64 %3, 0
  br i1 %20, label %21, label %239
21:
  %22 = tail call i64 @llvm.umin.i64(i64 %3, i64 2147483647)
  %23 = getelementptr inbounds nuw i8, ptr %0, i64 16
  %24 = add nuw nsw i64 %19, 8191
  %25 = getelementptr inbounds nuw i8, ptr %0, i64 32
  %26 = getelementptr inbounds nuw i8, ptr %0, i64 40
  %27 = getelementptr inbounds nuw i8, ptr %0, i64 48
  %28 = getelementptr inbounds nuw i8, ptr %15, i64 8
  %29 = getelementptr inbounds nuw i8, ptr %14, i64 8
  %30 = getelementptr inbounds nuw i8, ptr %13, i64 8
  %31 = getelementptr inbounds nuw i8, ptr %12, i64 8
  %32 = getelementptr inbounds nuw i8, ptr %9, i64 8
  %33 = getelementptr inbounds nuw i8, ptr %8, i64 8
  %34 = getelementptr inbounds nuw i8, ptr %17, i64 8
  %35 = getelementptr inbounds nuw i8, ptr %6, i64 8
  br label %36
36:
  %37 = phi i64 [ %22, %21 ], [ %237, %234 ]
  %38 = phi i64 [ 0, %21 ], [ %235, %234 ]
  %39 = mul nuw nsw i64 %37, %19
  %40 = icmp samesign ult i64 %39, 4096
  br i1 %40, label %56, label %41
41:
  %42 = load i64, ptr %23, align 8
  %43 = call i64 @llvm.smin.i64(i64 %42, i64 %37)
  %44 = call i64 @llvm.umax.i64(i64 %43, i64 1)
  br label %45
45:
  %46 = phi i64 [ %49, %48 ], [ 1, %41 ]
  %47 = icmp eq i64 %46, %44
  br i1 %47, label %53, label %48
48:
  %49 = add i64 %46, 1
  %50 = shl i64 %49, 8
  %51 = mul i64 %50, %49
  %52 = icmp ugt i64 %51, %39
  br i1 %52, label %53, label %45
53:
  %54 = phi i64 [ %44, %45 ], [ %46, %48 ]
  %55 = icmp eq i64 %54, 1
  br i1 %55, label %56, label %59
56:
  %57 = add nuw nsw i64 %37, %38
  %58 = load ptr, ptr %26, align 8
  call void %1(ptr %2, i64 %38, i64 %57, ptr %58)
  br label %234
59:
  %60 = udiv i64 %24, %19
  %61 = trunc i64 %60 to i32
  %62 = icmp sgt i64 %54, 0
  br i1 %62, label %66, label %63
63:
  %64 = load ptr, ptr %25, align 8
  %65 = load ptr, ptr %64, align 8
  call fastcc void @take_turns(ptr %65)
  br label %234
66:
  %67 = trunc i64 %54 to i16
  br label %68
68:
  %69 = phi i64 [ 0, %66 ], [ %88, %68 ]
  %70 = load ptr, ptr %25, align 8
  %71 = getelementptr inbounds nuw ptr, ptr %70, i64 %69
  %72 = load ptr, ptr %71, align 8
  %73 = load ptr, ptr %26, align 8
  %74 = load i64, ptr %27, align 8
  %75 = mul nsw i64 %74, %69
  %76 = getelementptr inbounds i8, ptr %73, i64 %75
  %77 = getelementptr inbounds nuw i8, ptr %72, i64 16
  %78 = trunc i64 %69 to i16
  store ptr %1, ptr %77, align 16
  %79 = getelementptr inbounds nuw i8, ptr %72, i64 24
  store ptr %2, ptr %79, align 8
  %80 = getelementptr inbounds nuw i8, ptr %72, i64 32
  store ptr %76, ptr %80, align 16
  %81 = getelementptr inbounds nuw i8, ptr %72, i64 40
  store ptr %70, ptr %81, align 8
  %82 = getelementptr inbounds nuw i8, ptr %72, i64 48
  store i64 %38, ptr %82, align 16
  %83 = getelementptr inbounds nuw i8, ptr %72, i64 56
  store i32 %61, ptr %83, align 8
  %84 = getelementptr inbounds nuw i8, ptr %72, i64 60
  store i16 %78, ptr %84, align 4
  %85 = getelementptr inbounds nuw i8, ptr %72, i64 62
  store i16 %67, ptr %85, align 2
  %86 = mul nuw nsw i64 %69, %37
  %87 = udiv i64 %86, %54
  %88 = add nuw nsw i64 %69, 1
  %89 = mul nuw nsw i64 %88, %37
  %90 = udiv i64 %89, %54
  %91 = getelementptr inbounds nuw i8, ptr %72, i64 8
  %92 = shl i64 %90, 32
  %93 = or i64 %92, %87
  store atomic i64 %93, ptr %91 monotonic, align 8
  store atomic i32 1, ptr %72 release, align 128
  %94 = icmp eq i64 %88, %54
  br i1 %94, label %95, label %68
95:
  %96 = phi i64 [ %110, %109 ], [ 1, %68 ]
  %97 = load ptr, ptr %25, align 8
  %98 = getelementptr inbounds nuw ptr, ptr %97, i64 %96
  %99 = load ptr, ptr %98, align 8
  %100 = getelementptr inbounds nuw i8, ptr %99, i64 4
  %101 = load atomic i8, ptr %100 seq_cst, align 1
  %102 = trunc i8 %101 to i1
  br i1 %102, label %103, label %109
103:
  %104 = atomicrmw xchg ptr %100, i8 0 seq_cst, align 4
  %105 = trunc i8 %104 to i1
  br i1 %105, label %106, label %109
106:
  %107 = getelementptr inbounds nuw i8, ptr %99, i64 144
  %108 = call i32 @sem_post(ptr nonnull %107)
  br label %109
109:
  %110 = add nuw nsw i64 %96, 1
  %111 = icmp eq i64 %110, %54
  br i1 %111, label %112, label %95
112:
  %113 = load ptr, ptr %25, align 8
  %114 = load ptr, ptr %113, align 8
  call fastcc void @take_turns(ptr %114)
  br label %115
115:
  %116 = phi i64 [ %232, %231 ], [ 1, %112 ]
  %117 = load ptr, ptr %25, align 8
  %118 = getelementptr inbounds nuw ptr, ptr %117, i64 %116
  %119 = load ptr, ptr %118, align 8
  call void @llvm.lifetime.start.p0(ptr nonnull %16)
  call void @llvm.lifetime.start.p0(ptr nonnull %17)
  %120 = load atomic i32, ptr %119 acquire, align 128
  %121 = icmp eq i32 %120, 1
  br i1 %121, label %122, label %125
122:
  %123 = cmpxchg ptr %119, i32 1, i32 0 seq_cst seq_cst, align 128
  %124 = extractvalue { i32, i1 } %123, 1
  br i1 %124, label %231, label %125
125:
  %126 = call fastcc i1 @spin_while(ptr nonnull %119, i32 2)
  br i1 %126, label %231, label %127
127:
  store i32 1, ptr %16, align 4
  %128 = getelementptr inbounds nuw i8, ptr %119, i64 128
  %129 = load i64, ptr %128, align 128
  %130 = call i32 @pthread_getcpuclockid(i64 %129, ptr nonnull %16)
  call void @llvm.lifetime.start.p0(ptr nonnull %15)
  call void @llvm.memset.p0.i64(ptr nonnull align 8 dereferenceable(16) %15, i8 0, i64 16, i1 false)
  %131 = call i32 @clock_gettime(i32 1, ptr nonnull %15)
  %132 = load i64, ptr %15, align 8
  %133 = mul nsw i64 %132, 1000000000
  %134 = load i64, ptr %28, align 8
  %135 = add nsw i64 %133, %134
  call void @llvm.lifetime.end.p0(ptr nonnull %15)
  %136 = getelementptr inbounds nuw i8, ptr %119, i64 5
  %137 = getelementptr inbounds nuw i8, ptr %119, i64 6
  br label %138
138:
  %139 = phi i64 [ %157, %225 ], [ -1, %127 ]
  %140 = phi i64 [ %230, %225 ], [ %135, %127 ]
  br label %141
141:
  %142 = call fastcc i1 @spin_while(ptr nonnull %119, i32 2)
  br i1 %142, label %231, label %143
143:
  call void @llvm.lifetime.start.p0(ptr nonnull %14)
  call void @llvm.memset.p0.i64(ptr nonnull align 8 dereferenceable(16) %14, i8 0, i64 16, i1 false)
  %144 = call i32 @clock_gettime(i32 1, ptr nonnull %14)
  %145 = load i64, ptr %14, align 8
  %146 = mul nsw i64 %145, 1000000000
  %147 = load i64, ptr %29, align 8
  call void @llvm.lifetime.end.p0(ptr nonnull %14)
  %148 = sub i64 %147, %140
  %149 = add i64 %148, %146
  %150 = icmp slt i64 %149, 20000
  br i1 %150, label %141, label %151
151:
  %152 = load i32, ptr %16, align 4
  call void @llvm.lifetime.start.p0(ptr nonnull %13)
  call void @llvm.memset.p0.i64(ptr nonnull align 8 dereferenceable(16) %13, i8 0, i64 16, i1 false)
  %153 = call i32 @clock_gettime(i32 %152, ptr nonnull %13)
  %154 = load i64, ptr %13, align 8
  %155 = mul nsw i64 %154, 1000000000
  %156 = load i64, ptr %30, align 8
  %157 = add nsw i64 %155, %156
  call void @llvm.lifetime.end.p0(ptr nonnull %13)
  call void @llvm.lifetime.start.p0(ptr nonnull %12)
  call void @llvm.memset.p0.i64(ptr nonnull align 8 dereferenceable(16) %12, i8 0, i64 16, i1 false)
  %158 = call i32 @clock_gettime(i32 1, ptr nonnull %12)
  %159 = load i64, ptr %12, align 8
  %160 = mul nsw i64 %159, 1000000000
  %161 = load i64, ptr %31, align 8
  call void @llvm.lifetime.end.p0(ptr nonnull %12)
  %162 = sub i64 %161, %135
  %163 = add i64 %162, %160
  %164 = icmp sgt i64 %163, 20000000
  br i1 %164, label %165, label %167
165:
  store i64 0, ptr %17, align 8
  store i64 100000, ptr %34, align 8
  %166 = call i32 @nanosleep(ptr nonnull %17, ptr null)
  br label %225
167:
  %168 = icmp eq i64 %157, %139
  br i1 %168, label %169, label %225
169:
  %170 = load atomic i8, ptr %136 seq_cst, align 1
  %171 = trunc i8 %170 to i1
  br i1 %171, label %225, label %172
172:
  call void @llvm.lifetime.start.p0(ptr nonnull %11)
  store atomic i8 1, ptr %137 seq_cst, align 1
  %173 = load i64, ptr %128, align 128
  call void @llvm.lifetime.start.p0(ptr nonnull %10)
  %174 = call i32 @sched_getcpu()
  %175 = icmp slt i32 %174, 0
  br i1 %175, label %189, label %176
176:
  %177 = call i32 @pthread_getaffinity_np(i64 %173, i64 128, ptr nonnull %11)
  %178 = icmp eq i32 %177, 0
  br i1 %178, label %179, label %189
179:
  call void @llvm.memset.p0.i64(ptr nonnull align 8 dereferenceable(128) %10, i8 0, i64 128, i1 false)
  %180 = icmp samesign ult i32 %174, 1024
  br i1 %180, label %181, label %190
181:
  %182 = zext nneg i32 %174 to i64
  %183 = and i64 %182, 63
  %184 = shl nuw i64 1, %183
  %185 = lshr i64 %182, 6
  %186 = getelementptr inbounds nuw i64, ptr %10, i64 %185
  %187 = load i64, ptr %186, align 8
  %188 = or i64 %187, %184
  store i64 %188, ptr %186, align 8
  br label %190
189:
  call void @llvm.lifetime.end.p0(ptr nonnull %10)
  br label %224
190:
  %191 = call i32 @pthread_setaffinity_np(i64 %173, i64 128, ptr nonnull %10)
  call void @llvm.lifetime.end.p0(ptr nonnull %10)
  call void @llvm.lifetime.start.p0(ptr nonnull %9)
  call void @llvm.memset.p0.i64(ptr nonnull align 8 dereferenceable(16) %9, i8 0, i64 16, i1 false)
  %192 = call i32 @clock_gettime(i32 1, ptr nonnull %9)
  %193 = load i64, ptr %9, align 8
  %194 = load i64, ptr %32, align 8
  call void @llvm.lifetime.end.p0(ptr nonnull %9)
  %195 = load atomic i32, ptr %119 acquire, align 128
  %196 = icmp eq i32 %195, 2
  br i1 %196, label %197, label %210
197:
  call void @llvm.lifetime.start.p0(ptr nonnull %8)
  call void @llvm.memset.p0.i64(ptr nonnull align 8 dereferenceable(16) %8, i8 0, i64 16, i1 false)
  %198 = call i32 @clock_gettime(i32 1, ptr nonnull %8)
  %199 = load i64, ptr %8, align 8
  %200 = load i64, ptr %33, align 8
  call void @llvm.lifetime.end.p0(ptr nonnull %8)
  %201 = sub i64 %199, %193
  %202 = mul i64 %201, 1000000000
  %203 = sub i64 %200, %194
  %204 = add i64 %203, %202
  %205 = icmp slt i64 %204, 20000000
  br i1 %205, label %206, label %210
206:
  %207 = call i32 @sched_yield()
  %208 = load atomic i32, ptr %119 acquire, align 128
  %209 = icmp eq i32 %208, 2
  br i1 %209, label %197, label %210
210:
  %211 = load i64, ptr %128, align 128
  call void @llvm.lifetime.start.p0(ptr nonnull %7)
  call void @llvm.memcpy.p0.p0.i64(ptr nonnull align 8 dereferenceable(128) %7, ptr nonnull align 8 dereferenceable(128) %11, i64 128, i1 false)
  br i1 %180, label %212, label %221
212:
  %213 = zext nneg i32 %174 to i64
  %214 = and i64 %213, 63
  %215 = shl nuw i64 1, %214
  %216 = xor i64 %215, -1
  %217 = lshr i64 %213, 6
  %218 = getelementptr inbounds nuw i64, ptr %7, i64 %217
  %219 = load i64, ptr %218, align 8
  %220 = and i64 %219, %216
  store i64 %220, ptr %218, align 8
  br label %221
221:
  %222 = call i32 @pthread_setaffinity_np(i64 %211, i64 128, ptr nonnull %7)
  %223 = call i32 @pthread_setaffinity_np(i64 %211, i64 128, ptr nonnull %11)
  call void @llvm.lifetime.end.p0(ptr nonnull %7)
  br label %224
224:
  store atomic i8 0, ptr %137 seq_cst, align 1
  call void @llvm.lifetime.end.p0(ptr nonnull %11)
  br label %225
225:
  call void @llvm.lifetime.start.p0(ptr nonnull %6)
  call void @llvm.memset.p0.i64(ptr nonnull align 8 dereferenceable(16) %6, i8 0, i64 16, i1 false)
  %226 = call i32 @clock_gettime(i32 1, ptr nonnull %6)
  %227 = load i64, ptr %6, align 8
  %228 = mul nsw i64 %227, 1000000000
  %229 = load i64, ptr %35, align 8
  %230 = add nsw i64 %228, %229
  call void @llvm.lifetime.end.p0(ptr nonnull %6)
  br label %138
231:
  call void @llvm.lifetime.end.p0(ptr nonnull %16)
  call void @llvm.lifetime.end.p0(ptr nonnull %17)
  %232 = add nuw nsw i64 %116, 1
  %233 = icmp eq i64 %232, %54
  br i1 %233, label %234, label %115
234:
  %235 = add nuw nsw i64 %37, %38
  %236 = sub nsw i64 %3, %235
  %237 = call i64 @llvm.umin.i64(i64 %236, i64 2147483647)
  %238 = icmp sgt i64 %236, 0
  br i1 %238, label %36, label %239
239:
  ret void
}
define internal fastcc void @run_call(ptr readonly captures(none) %0, ptr readonly captures(none) %1, ptr readonly captures(none) %2, ptr nonnull %3) unnamed_addr {
  %5 = getelementptr inbounds nuw i8, ptr %1, i64 16
  %6 = load i64, ptr %5, align 8
  %7 = shl i64 %6, 3
  %8 = alloca i8, i64 %7, align 16
  %9 = icmp sgt i64 %6, 0
  br i1 %9, label %10, label %35
10:
  %11 = getelementptr inbounds nuw i8, ptr %1, i64 8
  %12 = load ptr, ptr %11, align 8
  br label %13
13:
  %14 = phi i64 [ 0, %10 ], [ %33, %29 ]
  %15 = getelementptr inbounds nuw %struct.twi_arg, ptr %12, i64 %14
  %16 = load i64, ptr %15, align 8
  %17 = getelementptr inbounds nuw i8, ptr %15, i64 8
  %18 = load i64, ptr %17, align 8
  %19 = icmp sgt i64 %16, -1
  br i1 %19, label %20, label %23
20:
  %21 = getelementptr inbounds nuw i64, ptr %2, i64 %16
  %22 = load i64, ptr %21, align 8
  br label %29
23:
  %24 = load ptr, ptr %0, align 8
  %25 = xor i64 %16, -1
  %26 = getelementptr inbounds nuw ptr, ptr %24, i64 %25
  %27 = load ptr, ptr %26, align 8
  %28 = ptrtoint ptr %27 to i64
  br label %29
29:
  %30 = phi i64 [ %22, %20 ], [ %28, %23 ]
  %31 = add i64 %30, %18
  %32 = getelementptr inbounds nuw i64, ptr %8, i64 %14
  store i64 %31, ptr %32, align 8
  %33 = add nuw nsw i64 %14, 1
  %34 = icmp eq i64 %33, %6
  br i1 %34, label %35, label %13
35:
  %36 = load ptr, ptr %1, align 8
  %37 = getelementptr inbounds nuw i8, ptr %3, i64 40
  %38 = load ptr, ptr %37, align 8
  call void %36(ptr nonnull %8, i64 0, i64 1, ptr %38, ptr nonnull %3)
  ret void
}
declare i32 @sem_post(ptr)
declare i32 @pthread_getcpuclockid(i64, ptr)
declare i32 @nanosleep(ptr, ptr)
declare i32 @pthread_getaffinity_np(i64, i64, ptr)
declare i64 @llvm.umax.i64(i64, i64)
declare i64 @llvm.umin.i64(i64, i64)
declare i64 @llvm.smin.i64(i64, i64)
declare void @llvm.lifetime.start.p0(ptr captures(none))
declare void @llvm.lifetime.end.p0(ptr captures(none))
declare i64 @llvm.smax.i64(i64, i64)
