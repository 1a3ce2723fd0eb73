; Generated from tilewright/runtime/native/gpu by make support-ir.
%struct.twi_gpu_program = type { ptr, i64, i64 }
%struct.twi_arg = type { i64, i64 }
%struct.twi_gpu_kernel = type { ptr, ptr, i64, i64 }
%struct.recording = type { i64, i64, ptr, i64, ptr }
%struct.twi_storage = type { ptr, i64 }
%struct.twi_kernel_node = type { ptr, [3 x i32], [3 x i32], i32, ptr, ptr, ptr, ptr }
@.str = private unnamed_addr constant [84 x i8] c"kernel '%.300s' needs a grid of %ld blocks, but a GPU allows %d; use smaller inputs\00", align 1
@tw_gpu_program = external constant %struct.twi_gpu_program, align 8
@.str.1 = private unnamed_addr constant [48 x i8] c"the host has no memory for a context; free some\00", align 1
@.str.2 = private unnamed_addr constant [23 x i8] c"TILEWRIGHT_CUDA_GRAPHS\00", align 1
@.str.3 = private unnamed_addr constant [54 x i8] c"%s was not found; install NVIDIA's driver for CUDA 13\00", align 1
@.str.4 = private unnamed_addr constant [4 x i8] c"off\00", align 1
@.str.5 = private unnamed_addr constant [20 x i8] c"cuModuleGetFunction\00", align 1
@.str.6 = private unnamed_addr constant [110 x i8] c"kernel '%.300s' needs %ld bytes of shared memory, which is more than this GPU has; compile with its own -arch\00", align 1
@.str.7 = private unnamed_addr constant [15 x i8] c"cuMemHostAlloc\00", align 1
@.str.8 = private unnamed_addr constant [20 x i8] c"cuStreamIsCapturing\00", align 1
@.str.9 = private unnamed_addr constant [20 x i8] c"cuStreamSynchronize\00", align 1
@.str.10 = private unnamed_addr constant [18 x i8] c"cuMemcpyDtoDAsync\00", align 1
@.str.11 = private unnamed_addr constant [45 x i8] c"a size or a branch in it depends on the data\00", align 1
@.str.12 = private unnamed_addr constant [18 x i8] c"cuMemcpyDtoHAsync\00", align 1
@.str.13 = private unnamed_addr constant [48 x i8] c"every replay would draw the same random numbers\00", align 1
@.str.14 = private unnamed_addr constant [17 x i8] c"cuMemsetD32Async\00", align 1
@.str.15 = private unnamed_addr constant [57 x i8] c"the host has no memory for a list of launches; free some\00", align 1
@twi_find_driver.symbols = internal unnamed_addr constant [32 x ptr] [ptr @.str.16, ptr @.str.17, ptr @.str.18, ptr @.str.19, ptr @.str.20, ptr @.str.21, ptr @.str.22, ptr @.str.23, ptr @.str.24, ptr @.str.25, ptr @.str.5, ptr @.str.26, ptr @.str.27, ptr @.str.28, ptr @.str.7, ptr @.str.29, ptr @.str.30, ptr @.str.31, ptr @.str.32, ptr @.str.14, ptr @.str.33, ptr @.str.34, ptr @.str.9, ptr @.str.8, ptr @.str.35, ptr @.str.36, ptr @.str.37, ptr @.str.38, ptr @.str.39, ptr @.str.40, ptr @.str.41, ptr @.str.42], align 16
@.str.16 = private unnamed_addr constant [7 x i8] c"cuInit\00", align 1
@.str.17 = private unnamed_addr constant [15 x i8] c"cuGetErrorName\00", align 1
@.str.18 = private unnamed_addr constant [12 x i8] c"cuDeviceGet\00", align 1
@.str.19 = private unnamed_addr constant [21 x i8] c"cuDeviceGetAttribute\00", align 1
@.str.20 = private unnamed_addr constant [25 x i8] c"cuDevicePrimaryCtxRetain\00", align 1
@.str.21 = private unnamed_addr constant [29 x i8] c"cuDevicePrimaryCtxRelease_v2\00", align 1
@.str.22 = private unnamed_addr constant [20 x i8] c"cuCtxPushCurrent_v2\00", align 1
@.str.23 = private unnamed_addr constant [19 x i8] c"cuCtxPopCurrent_v2\00", align 1
@.str.24 = private unnamed_addr constant [17 x i8] c"cuModuleLoadData\00", align 1
@.str.25 = private unnamed_addr constant [15 x i8] c"cuModuleUnload\00", align 1
@.str.26 = private unnamed_addr constant [19 x i8] c"cuFuncSetAttribute\00", align 1
@.str.27 = private unnamed_addr constant [14 x i8] c"cuMemAlloc_v2\00", align 1
@.str.28 = private unnamed_addr constant [13 x i8] c"cuMemFree_v2\00", align 1
@.str.29 = private unnamed_addr constant [14 x i8] c"cuMemFreeHost\00", align 1
@.str.30 = private unnamed_addr constant [21 x i8] c"cuMemcpyHtoDAsync_v2\00", align 1
@.str.31 = private unnamed_addr constant [21 x i8] c"cuMemcpyDtoHAsync_v2\00", align 1
@.str.32 = private unnamed_addr constant [21 x i8] c"cuMemcpyDtoDAsync_v2\00", align 1
@.str.33 = private unnamed_addr constant [15 x i8] c"cuStreamCreate\00", align 1
@.str.34 = private unnamed_addr constant [19 x i8] c"cuStreamDestroy_v2\00", align 1
@.str.35 = private unnamed_addr constant [34 x i8] c"cuThreadExchangeStreamCaptureMode\00", align 1
@.str.36 = private unnamed_addr constant [15 x i8] c"cuLaunchKernel\00", align 1
@.str.37 = private unnamed_addr constant [14 x i8] c"cuGraphCreate\00", align 1
@.str.38 = private unnamed_addr constant [24 x i8] c"cuGraphAddKernelNode_v2\00", align 1
@.str.39 = private unnamed_addr constant [28 x i8] c"cuGraphInstantiateWithFlags\00", align 1
@.str.40 = private unnamed_addr constant [14 x i8] c"cuGraphLaunch\00", align 1
@.str.41 = private unnamed_addr constant [15 x i8] c"cuGraphDestroy\00", align 1
@.str.42 = private unnamed_addr constant [19 x i8] c"cuGraphExecDestroy\00", align 1
@.str.43 = private unnamed_addr constant [13 x i8] c"libcuda.so.1\00", align 1
@.str.44 = private unnamed_addr constant [100 x i8] c"%s returned %s; after a fault in a kernel, or in a forked child, only a new process can use the GPU\00", align 1
@.str.45 = private unnamed_addr constant [17 x i8] c"an unknown error\00", align 1
@.str.46 = private unnamed_addr constant [84 x i8] c"this model cannot be captured in a CUDA graph, since %s; run it outside the capture\00", align 1
define range(i32 0, 2) i32 @tw_gpu_launch(ptr captures(none) %0, ptr readonly captures(address) %1, i64 %2, ptr readonly captures(none) %3) {
  %5 = shl nsw i64 %2, 5
  %6 = getelementptr inbounds i8, ptr %1, i64 %5
  %7 = icmp sgt i64 %2, 0
  br i1 %7, label %8, label %156
8:
  %9 = getelementptr inbounds nuw i8, ptr %0, i64 208
  %10 = getelementptr inbounds nuw i8, ptr %0, i64 72
  %11 = getelementptr inbounds nuw i8, ptr %0, i64 168
  %12 = getelementptr inbounds nuw i8, ptr %0, i64 160
  br label %13
13:
  %14 = phi ptr [ %1, %8 ], [ %154, %153 ]
  %15 = getelementptr inbounds nuw i8, ptr %14, i64 24
  %16 = load i64, ptr %15, align 8
  %17 = icmp sgt i64 %16, 0
  br i1 %17, label %18, label %153
18:
  %19 = getelementptr inbounds nuw i8, ptr %14, i64 8
  %20 = getelementptr inbounds nuw i8, ptr %14, i64 16
  %21 = load i64, ptr %19, align 8
  br label %22
22:
  %23 = phi i64 [ %21, %18 ], [ %149, %148 ]
  %24 = phi i64 [ 0, %18 ], [ %150, %148 ]
  %25 = load ptr, ptr %14, align 8
  %26 = getelementptr %struct.twi_arg, ptr %25, i64 %23
  %27 = getelementptr %struct.twi_arg, ptr %26, i64 %24
  %28 = load i64, ptr %27, align 8
  %29 = getelementptr inbounds nuw i8, ptr %27, i64 8
  %30 = load i64, ptr %29, align 8
  %31 = icmp sgt i64 %28, -1
  br i1 %31, label %32, label %35
32:
  %33 = getelementptr inbounds nuw i64, ptr %3, i64 %28
  %34 = load i64, ptr %33, align 8
  br label %41
35:
  %36 = load ptr, ptr %0, align 8
  %37 = xor i64 %28, -1
  %38 = getelementptr inbounds nuw ptr, ptr %36, i64 %37
  %39 = load ptr, ptr %38, align 8
  %40 = ptrtoint ptr %39 to i64
  br label %41
41:
  %42 = phi i64 [ %34, %32 ], [ %40, %35 ]
  %43 = add nsw i64 %42, %30
  %44 = icmp slt i64 %43, 1
  br i1 %44, label %148, label %45
45:
  %46 = icmp samesign ugt i64 %43, 2147483647
  %47 = load ptr, ptr %9, align 8
  br i1 %46, label %48, label %63
48:
  %49 = getelementptr inbounds nuw i8, ptr %47, i64 5456
  %50 = load i64, ptr %49, align 8
  %51 = add nsw i64 %50, 1
  store i64 %51, ptr %49, align 8
  %52 = icmp eq i64 %50, 0
  br i1 %52, label %53, label %156
53:
  %54 = load ptr, ptr %9, align 8
  %55 = getelementptr inbounds nuw i8, ptr %54, i64 5464
  %56 = load ptr, ptr @tw_gpu_program, align 8
  %57 = load i64, ptr %20, align 8
  %58 = getelementptr %struct.twi_gpu_kernel, ptr %56, i64 %57
  %59 = getelementptr %struct.twi_gpu_kernel, ptr %58, i64 %24
  %60 = getelementptr inbounds nuw i8, ptr %59, i64 8
  %61 = load ptr, ptr %60, align 8
  %62 = tail call i32 (ptr, i64, ptr, ...) @snprintf(ptr nonnull dereferenceable(1) %55, i64 512, ptr nonnull @.str, ptr %61, i64 %43, i32 2147483647)
  br label %156
63:
  %64 = getelementptr inbounds nuw i8, ptr %47, i64 280
  %65 = load i64, ptr %64, align 8
  %66 = icmp eq i64 %65, 4096
  br i1 %66, label %67, label %83
67:
  %68 = load i64, ptr %10, align 8
  %69 = icmp eq i64 %68, -1
  br i1 %69, label %70, label %80
70:
  %71 = load i64, ptr %11, align 8
  %72 = icmp eq i64 %71, 0
  br i1 %72, label %80, label %73
73:
  %74 = getelementptr inbounds nuw i8, ptr %47, i64 176
  %75 = load ptr, ptr %74, align 8
  %76 = load ptr, ptr %12, align 8
  %77 = tail call i32 %75(ptr %76)
  %78 = tail call fastcc i32 @checked(ptr nonnull %47, ptr nonnull @.str.9, i32 %77)
  %79 = icmp eq i32 %78, 0
  br i1 %79, label %80, label %156
80:
  %81 = tail call fastcc i32 @submit(ptr nonnull %0)
  %82 = icmp eq i32 %81, 0
  br i1 %82, label %83, label %156
83:
  %84 = getelementptr inbounds nuw i8, ptr %47, i64 264
  %85 = load i64, ptr %84, align 8
  %86 = add i64 %23, 3
  %87 = add i64 %86, %85
  %88 = getelementptr inbounds nuw i8, ptr %47, i64 272
  %89 = load i64, ptr %88, align 8
  %90 = icmp sgt i64 %87, %89
  %91 = getelementptr inbounds nuw i8, ptr %47, i64 256
  %92 = load ptr, ptr %91, align 8
  br i1 %90, label %93, label %108
93:
  %94 = shl nsw i64 %87, 4
  %95 = tail call ptr @realloc(ptr %92, i64 %94)
  %96 = icmp eq ptr %95, null
  br i1 %96, label %97, label %104
97:
  %98 = getelementptr inbounds nuw i8, ptr %47, i64 5456
  %99 = load i64, ptr %98, align 8
  %100 = add nsw i64 %99, 1
  store i64 %100, ptr %98, align 8
  %101 = icmp eq i64 %99, 0
  br i1 %101, label %102, label %156
102:
  %103 = getelementptr inbounds nuw i8, ptr %47, i64 5464
  tail call void @llvm.memcpy.p0.p0.i64(ptr nonnull align 1 dereferenceable(57) %103, ptr nonnull align 1 dereferenceable(57) @.str.15, i64 57, i1 false)
  br label %156
104:
  store ptr %95, ptr %91, align 8
  %105 = shl nsw i64 %87, 1
  store i64 %105, ptr %88, align 8
  store i64 %87, ptr %84, align 8
  %106 = load i64, ptr %64, align 8
  %107 = add nsw i64 %106, 1
  store i64 %107, ptr %64, align 8
  br label %112
108:
  store i64 %87, ptr %84, align 8
  %109 = load i64, ptr %64, align 8
  %110 = add nsw i64 %109, 1
  store i64 %110, ptr %64, align 8
  %111 = icmp eq ptr %92, null
  br i1 %111, label %156, label %112
112:
  %113 = phi ptr [ %95, %104 ], [ %92, %108 ]
  %114 = getelementptr inbounds i64, ptr %113, i64 %85
  %115 = load i64, ptr %20, align 8
  %116 = add nsw i64 %115, %24
  %117 = load i64, ptr %19, align 8
  store i64 %116, ptr %114, align 8
  %118 = getelementptr inbounds nuw i8, ptr %114, i64 8
  store i64 %43, ptr %118, align 8
  %119 = getelementptr inbounds nuw i8, ptr %114, i64 16
  store i64 %117, ptr %119, align 8
  %120 = load i64, ptr %19, align 8
  %121 = icmp sgt i64 %120, 0
  br i1 %121, label %122, label %148
122:
  %123 = getelementptr inbounds nuw i8, ptr %114, i64 24
  br label %124
124:
  %125 = phi i64 [ 0, %122 ], [ %145, %141 ]
  %126 = load ptr, ptr %14, align 8
  %127 = getelementptr inbounds nuw %struct.twi_arg, ptr %126, i64 %125
  %128 = load i64, ptr %127, align 8
  %129 = getelementptr inbounds nuw i8, ptr %127, i64 8
  %130 = load i64, ptr %129, align 8
  %131 = icmp sgt i64 %128, -1
  br i1 %131, label %132, label %135
132:
  %133 = getelementptr inbounds nuw i64, ptr %3, i64 %128
  %134 = load i64, ptr %133, align 8
  br label %141
135:
  %136 = load ptr, ptr %0, align 8
  %137 = xor i64 %128, -1
  %138 = getelementptr inbounds nuw ptr, ptr %136, i64 %137
  %139 = load ptr, ptr %138, align 8
  %140 = ptrtoint ptr %139 to i64
  br label %141
141:
  %142 = phi i64 [ %134, %132 ], [ %140, %135 ]
  %143 = add nsw i64 %142, %130
  %144 = getelementptr inbounds nuw i64, ptr %123, i64 %125
  store i64 %143, ptr %144, align 8
  %145 = add nuw nsw i64 %125, 1
  %146 = load i64, ptr %19, align 8
  %147 = icmp slt i64 %145, %146
  br i1 %147, label %124, label %148
148:
  %149 = phi i64 [ %23, %41 ], [ %120, %112 ], [ %146, %141 ]
  %150 = add nuw nsw i64 %24, 1
  %151 = load i64, ptr %15, align 8
  %152 = icmp slt i64 %150, %151
  br i1 %152, label %22, label %153
153:
  %154 = getelementptr inbounds nuw i8, ptr %14, i64 32
  %155 = icmp ult ptr %154, %6
  br i1 %155, label %13, label %156
156:
  %157 = phi i32 [ 1, %102 ], [ 1, %53 ], [ 1, %48 ], [ 0, %4 ], [ 1, %97 ], [ 1, %73 ], [ 1, %108 ], [ 1, %80 ], [ 0, %153 ]
  ret i32 %157
}
declare i32 @snprintf(ptr noalias writeonly captures(none), i64, ptr readonly captures(none), ...)
declare void @llvm.memcpy.p0.p0.i64(ptr noalias writeonly captures(none), ptr noalias readonly captures(none), i64, i1 immarg)
define range(i32 0, 5) i32 @tw_gpu_open(ptr writeonly captures(none) initializes((192, 200), (208, 216)) %0, ptr %1) {
  %3 = alloca ptr, align 8
  %4 = load i64, ptr getelementptr inbounds nuw (i8, ptr @tw_gpu_program, i64 8), align 8
  %5 = shl i64 %4, 3
  %6 = add i64 %5, 5976
  %7 = tail call noalias ptr @calloc(i64 1, i64 %6)
  %8 = getelementptr inbounds nuw i8, ptr %0, i64 208
  store ptr %7, ptr %8, align 8
  %9 = icmp eq ptr %7, null
  %10 = getelementptr inbounds nuw i8, ptr %7, i64 5464
  %11 = select i1 %9, ptr @.str.1, ptr %10
  %12 = getelementptr inbounds nuw i8, ptr %0, i64 192
  store ptr %11, ptr %12, align 8
  br i1 %9, label %108, label %13
13:
  %14 = tail call ptr @dlopen(ptr nonnull @.str.43, i32 2)
  %15 = icmp eq ptr %14, null
  br i1 %15, label %29, label %16
16:
  %17 = phi i64 [ %25, %22 ], [ 0, %13 ]
  %18 = getelementptr inbounds nuw ptr, ptr @twi_find_driver.symbols, i64 %17
  %19 = load ptr, ptr %18, align 8
  %20 = tail call ptr @dlsym(ptr nonnull %14, ptr %19)
  %21 = icmp eq ptr %20, null
  br i1 %21, label %29, label %22
22:
  %23 = shl nuw nsw i64 %17, 3
  %24 = getelementptr inbounds nuw i8, ptr %7, i64 %23
  store ptr %20, ptr %24, align 1
  %25 = add nuw nsw i64 %17, 1
  %26 = icmp eq i64 %25, 32
  br i1 %26, label %27, label %16
27:
  %28 = tail call ptr @getenv(ptr nonnull @.str.2)
  br label %38
29:
  %30 = phi ptr [ @.str.43, %13 ], [ %19, %16 ]
  %31 = tail call ptr @getenv(ptr nonnull @.str.2)
  %32 = getelementptr inbounds nuw i8, ptr %7, i64 5456
  %33 = load i64, ptr %32, align 8
  %34 = add nsw i64 %33, 1
  store i64 %34, ptr %32, align 8
  %35 = icmp eq i64 %33, 0
  br i1 %35, label %36, label %38
36:
  %37 = tail call i32 (ptr, i64, ptr, ...) @snprintf(ptr nonnull dereferenceable(1) %10, i64 512, ptr nonnull @.str.3, ptr nonnull %30)
  br label %38
38:
  %39 = phi ptr [ %28, %27 ], [ %31, %36 ], [ %31, %29 ]
  %40 = icmp eq ptr %39, null
  br i1 %40, label %45, label %41
41:
  %42 = tail call i32 @strcmp(ptr nonnull dereferenceable(1) %39, ptr nonnull dereferenceable(4) @.str.4)
  %43 = icmp ne i32 %42, 0
  %44 = zext i1 %43 to i64
  br label %45
45:
  %46 = phi i64 [ 1, %38 ], [ %44, %41 ]
  %47 = getelementptr inbounds nuw i8, ptr %7, i64 5408
  store i64 %46, ptr %47, align 8
  %48 = getelementptr inbounds nuw i8, ptr %7, i64 5456
  %49 = icmp sgt i64 %4, 0
  br i1 %49, label %50, label %89
50:
  %51 = load ptr, ptr @tw_gpu_program, align 8
  %52 = getelementptr inbounds nuw i8, ptr %7, i64 80
  %53 = getelementptr inbounds nuw i8, ptr %7, i64 5976
  %54 = getelementptr inbounds nuw i8, ptr %7, i64 88
  br label %55
55:
  %56 = phi i64 [ 0, %50 ], [ %87, %86 ]
  %57 = load i64, ptr %48, align 8
  %58 = icmp eq i64 %57, 0
  br i1 %58, label %59, label %89
59:
  %60 = getelementptr inbounds nuw %struct.twi_gpu_kernel, ptr %51, i64 %56
  %61 = load ptr, ptr %52, align 8
  %62 = getelementptr inbounds nuw ptr, ptr %53, i64 %56
  %63 = load ptr, ptr %60, align 8
  %64 = tail call i32 %61(ptr nonnull %62, ptr %1, ptr %63)
  %65 = tail call fastcc i32 @checked(ptr nonnull %7, ptr nonnull @.str.5, i32 %64)
  %66 = icmp eq i32 %65, 0
  br i1 %66, label %67, label %86
67:
  %68 = getelementptr inbounds nuw i8, ptr %60, i64 24
  %69 = load i64, ptr %68, align 8
  %70 = icmp eq i64 %69, 0
  br i1 %70, label %86, label %71
71:
  %72 = load ptr, ptr %54, align 8
  %73 = load ptr, ptr %62, align 8
  %74 = trunc i64 %69 to i32
  %75 = tail call i32 %72(ptr %73, i32 8, i32 %74)
  %76 = icmp eq i32 %75, 0
  br i1 %76, label %86, label %77
77:
  %78 = load i64, ptr %48, align 8
  %79 = add nsw i64 %78, 1
  store i64 %79, ptr %48, align 8
  %80 = icmp eq i64 %78, 0
  br i1 %80, label %81, label %86
81:
  %82 = getelementptr inbounds nuw i8, ptr %60, i64 8
  %83 = load ptr, ptr %82, align 8
  %84 = load i64, ptr %68, align 8
  %85 = tail call i32 (ptr, i64, ptr, ...) @snprintf(ptr nonnull dereferenceable(1) %10, i64 512, ptr nonnull @.str.6, ptr %83, i64 %84)
  br label %86
86:
  %87 = add nuw nsw i64 %56, 1
  %88 = icmp eq i64 %87, %4
  br i1 %88, label %89, label %55
89:
  %90 = load i64, ptr getelementptr inbounds nuw (i8, ptr @tw_gpu_program, i64 16), align 8
  %91 = icmp eq i64 %90, 0
  br i1 %91, label %104, label %92
92:
  %93 = load i64, ptr %48, align 8
  %94 = icmp eq i64 %93, 0
  br i1 %94, label %95, label %104
95:
  %96 = getelementptr inbounds nuw i8, ptr %7, i64 112
  %97 = load ptr, ptr %96, align 8
  %98 = call i32 %97(ptr nonnull %3, i64 72, i32 2)
  %99 = call fastcc i32 @checked(ptr nonnull %7, ptr nonnull @.str.7, i32 %98)
  %100 = icmp eq i32 %99, 0
  br i1 %100, label %101, label %104
101:
  %102 = load ptr, ptr %3, align 8
  call void @llvm.memset.p0.i64(ptr nonnull align 1 dereferenceable(72) %102, i8 0, i64 72, i1 false)
  %103 = getelementptr inbounds nuw i8, ptr %0, i64 200
  store ptr %102, ptr %103, align 8
  br label %104
104:
  %105 = load i64, ptr %48, align 8
  %106 = icmp eq i64 %105, 0
  %107 = select i1 %106, i32 0, i32 4
  br label %108
108:
  %109 = phi i32 [ %107, %104 ], [ 4, %2 ]
  ret i32 %109
}
declare noalias ptr @calloc(i64, i64)
declare ptr @getenv(ptr captures(none))
declare i32 @strcmp(ptr captures(none), ptr captures(none))
define internal fastcc range(i32 0, 2) i32 @checked(ptr captures(none) %0, ptr %1, i32 %2) unnamed_addr {
  %4 = alloca ptr, align 8
  %5 = icmp eq i32 %2, 0
  br i1 %5, label %20, label %6
6:
  %7 = getelementptr inbounds nuw i8, ptr %0, i64 5456
  %8 = load i64, ptr %7, align 8
  %9 = add nsw i64 %8, 1
  store i64 %9, ptr %7, align 8
  %10 = icmp eq i64 %8, 0
  br i1 %10, label %11, label %20
11:
  %12 = getelementptr inbounds nuw i8, ptr %0, i64 5464
  call void @llvm.lifetime.start.p0(ptr nonnull %4)
  store ptr null, ptr %4, align 8
  %13 = getelementptr inbounds nuw i8, ptr %0, i64 8
  %14 = load ptr, ptr %13, align 8
  %15 = call i32 %14(i32 range(i32 1, 0) %2, ptr nonnull %4)
  %16 = icmp eq i32 %15, 0
  %17 = load ptr, ptr %4, align 8
  %18 = select i1 %16, ptr %17, ptr @.str.45
  call void @llvm.lifetime.end.p0(ptr nonnull %4)
  %19 = call i32 (ptr, i64, ptr, ...) @snprintf(ptr nonnull dereferenceable(1) %12, i64 512, ptr nonnull @.str.44, ptr %1, ptr %18)
  br label %20
20:
  %21 = phi i32 [ 0, %3 ], [ 1, %6 ], [ 1, %11 ]
  ret i32 %21
}
declare void @llvm.memset.p0.i64(ptr writeonly captures(none), i8, i64, i1 immarg)
define void @tw_gpu_close(ptr captures(none) %0) {
  %2 = getelementptr inbounds nuw i8, ptr %0, i64 208
  %3 = load ptr, ptr %2, align 8
  %4 = icmp eq ptr %3, null
  br i1 %4, label %49, label %5
5:
  %6 = getelementptr inbounds nuw i8, ptr %3, i64 288
  %7 = getelementptr inbounds nuw i8, ptr %3, i64 248
  br label %14
8:
  %9 = getelementptr inbounds nuw i8, ptr %3, i64 5448
  %10 = load ptr, ptr %9, align 8
  %11 = icmp eq ptr %10, null
  br i1 %11, label %38, label %12
12:
  %13 = getelementptr inbounds nuw i8, ptr %0, i64 152
  br label %28
14:
  %15 = phi i64 [ 0, %5 ], [ %26, %23 ]
  %16 = getelementptr inbounds nuw %struct.recording, ptr %6, i64 %15
  %17 = getelementptr inbounds nuw i8, ptr %16, i64 32
  %18 = load ptr, ptr %17, align 8
  %19 = icmp eq ptr %18, null
  br i1 %19, label %23, label %20
20:
  %21 = load ptr, ptr %7, align 8
  %22 = tail call i32 %21(ptr nonnull %18)
  br label %23
23:
  %24 = getelementptr inbounds nuw i8, ptr %16, i64 16
  %25 = load ptr, ptr %24, align 8
  tail call void @free(ptr %25)
  tail call void @llvm.memset.p0.i64(ptr nonnull align 8 dereferenceable(40) %16, i8 0, i64 40, i1 false)
  %26 = add nuw nsw i64 %15, 1
  %27 = icmp eq i64 %26, 128
  br i1 %27, label %8, label %14
28:
  %29 = phi ptr [ %10, %12 ], [ %36, %35 ]
  %30 = getelementptr inbounds nuw i8, ptr %29, i64 16
  %31 = load ptr, ptr %30, align 8
  store ptr %31, ptr %9, align 8
  %32 = load ptr, ptr %13, align 8
  %33 = icmp eq ptr %32, null
  br i1 %33, label %35, label %34
34:
  tail call void %32(ptr nonnull %29)
  br label %35
35:
  tail call void @free(ptr nonnull %29)
  %36 = load ptr, ptr %9, align 8
  %37 = icmp eq ptr %36, null
  br i1 %37, label %38, label %28
38:
  %39 = getelementptr inbounds nuw i8, ptr %0, i64 200
  %40 = load ptr, ptr %39, align 8
  %41 = icmp eq ptr %40, null
  br i1 %41, label %46, label %42
42:
  %43 = getelementptr inbounds nuw i8, ptr %3, i64 120
  %44 = load ptr, ptr %43, align 8
  %45 = tail call i32 %44(ptr nonnull %40)
  br label %46
46:
  %47 = getelementptr inbounds nuw i8, ptr %3, i64 256
  %48 = load ptr, ptr %47, align 8
  tail call void @free(ptr %48)
  tail call void @free(ptr nonnull %3)
  tail call void @llvm.memset.p0.i64(ptr nonnull align 8 dereferenceable(16) %39, i8 0, i64 16, i1 false)
  br label %49
49:
  ret void
}
declare void @free(ptr allocptr captures(none))
define range(i32 0, 2) i32 @tw_gpu_poll(ptr captures(none) %0) {
  %2 = getelementptr inbounds nuw i8, ptr %0, i64 200
  %3 = load ptr, ptr %2, align 8
  %4 = icmp eq ptr %3, null
  br i1 %4, label %14, label %5
5:
  %6 = load atomic i64, ptr %3 acquire, align 8
  %7 = icmp eq i64 %6, 0
  br i1 %7, label %14, label %8
8:
  %9 = add nsw i64 %6, -1
  %10 = getelementptr inbounds nuw i8, ptr %0, i64 72
  store i64 %9, ptr %10, align 8
  %11 = getelementptr inbounds nuw i8, ptr %0, i64 80
  %12 = load ptr, ptr %2, align 8
  %13 = getelementptr inbounds nuw i8, ptr %12, i64 8
  tail call void @llvm.memcpy.p0.p0.i64(ptr nonnull align 8 dereferenceable(64) %11, ptr nonnull align 8 dereferenceable(64) %13, i64 64, i1 false)
  store atomic i64 0, ptr %12 release, align 8
  br label %14
14:
  %15 = phi i32 [ 1, %8 ], [ 0, %5 ], [ 0, %1 ]
  ret i32 %15
}
define i32 @tw_gpu_run(ptr %0, ptr %1, ptr %2, ptr readonly captures(none) %3) {
  %5 = alloca i32, align 4
  %6 = alloca i32, align 4
  %7 = getelementptr inbounds nuw i8, ptr %0, i64 208
  %8 = load ptr, ptr %7, align 8
  store i32 0, ptr %5, align 4
  store i32 2, ptr %6, align 4
  %9 = getelementptr inbounds nuw i8, ptr %8, i64 5456
  store i64 0, ptr %9, align 8
  %10 = getelementptr inbounds nuw i8, ptr %8, i64 5416
  %11 = load i64, ptr %10, align 8
  %12 = add nsw i64 %11, 1
  store i64 %12, ptr %10, align 8
  %13 = getelementptr inbounds nuw i8, ptr %0, i64 168
  %14 = load i64, ptr %13, align 8
  %15 = icmp eq i64 %14, 0
  br i1 %15, label %16, label %26
16:
  %17 = getelementptr inbounds nuw i8, ptr %8, i64 184
  %18 = load ptr, ptr %17, align 8
  %19 = getelementptr inbounds nuw i8, ptr %0, i64 160
  %20 = load ptr, ptr %19, align 8
  %21 = call i32 %18(ptr %20, ptr nonnull %5)
  %22 = call fastcc i32 @checked(ptr nonnull %8, ptr nonnull @.str.8, i32 %21)
  %23 = icmp eq i32 %22, 0
  br i1 %23, label %24, label %76
24:
  %25 = load i32, ptr %5, align 4
  br label %26
26:
  %27 = phi i32 [ %25, %24 ], [ 0, %4 ]
  %28 = icmp ne i32 %27, 0
  %29 = zext i1 %28 to i64
  %30 = getelementptr inbounds nuw i8, ptr %8, i64 5432
  store i64 %29, ptr %30, align 8
  %31 = getelementptr inbounds nuw i8, ptr %8, i64 5440
  %32 = load i64, ptr %31, align 8
  %33 = or i64 %32, %29
  store i64 %33, ptr %31, align 8
  %34 = icmp eq i32 %27, 0
  br i1 %34, label %39, label %35
35:
  %36 = getelementptr inbounds nuw i8, ptr %8, i64 192
  %37 = load ptr, ptr %36, align 8
  %38 = call i32 %37(ptr nonnull %6)
  br label %39
39:
  %40 = call i32 %3(ptr nonnull %0, ptr %1, ptr %2)
  %41 = call fastcc i32 @submit(ptr nonnull %0)
  %42 = load i32, ptr %5, align 4
  %43 = icmp eq i32 %42, 0
  br i1 %43, label %48, label %44
44:
  %45 = getelementptr inbounds nuw i8, ptr %8, i64 192
  %46 = load ptr, ptr %45, align 8
  %47 = call i32 %46(ptr nonnull %6)
  br label %48
48:
  %49 = load i64, ptr %13, align 8
  %50 = icmp eq i64 %49, 0
  br i1 %50, label %72, label %51
51:
  %52 = getelementptr inbounds nuw i8, ptr %8, i64 176
  %53 = load ptr, ptr %52, align 8
  %54 = getelementptr inbounds nuw i8, ptr %0, i64 160
  %55 = load ptr, ptr %54, align 8
  %56 = call i32 %53(ptr %55)
  %57 = call fastcc i32 @checked(ptr nonnull %8, ptr nonnull @.str.9, i32 %56)
  %58 = icmp eq i32 %57, 0
  br i1 %58, label %59, label %72
59:
  %60 = getelementptr inbounds nuw i8, ptr %0, i64 200
  %61 = load ptr, ptr %60, align 8
  %62 = icmp eq ptr %61, null
  br i1 %62, label %72, label %63
63:
  %64 = load atomic i64, ptr %61 acquire, align 8
  %65 = icmp eq i64 %64, 0
  br i1 %65, label %72, label %66
66:
  %67 = add nsw i64 %64, -1
  %68 = getelementptr inbounds nuw i8, ptr %0, i64 72
  store i64 %67, ptr %68, align 8
  %69 = getelementptr inbounds nuw i8, ptr %0, i64 80
  %70 = load ptr, ptr %60, align 8
  %71 = getelementptr inbounds nuw i8, ptr %70, i64 8
  call void @llvm.memcpy.p0.p0.i64(ptr nonnull align 8 dereferenceable(64) %69, ptr nonnull align 8 dereferenceable(64) %71, i64 64, i1 false)
  store atomic i64 0, ptr %70 release, align 8
  br label %76
72:
  %73 = load i64, ptr %9, align 8
  %74 = icmp eq i64 %73, 0
  %75 = select i1 %74, i32 %40, i32 4
  br label %76
76:
  %77 = phi i32 [ %75, %72 ], [ 4, %16 ], [ 1, %66 ]
  ret i32 %77
}
define internal fastcc range(i32 0, 2) i32 @submit(ptr captures(none) %0) unnamed_addr {
  %2 = alloca ptr, align 8
  %3 = alloca ptr, align 8
  %4 = getelementptr inbounds nuw i8, ptr %0, i64 208
  %5 = load ptr, ptr %4, align 8
  %6 = getelementptr inbounds nuw i8, ptr %5, i64 280
  %7 = load i64, ptr %6, align 8
  %8 = getelementptr inbounds nuw i8, ptr %0, i64 176
  %9 = load i64, ptr %8, align 8
  %10 = icmp eq i64 %9, 0
  %11 = zext i1 %10 to i64
  %12 = icmp sgt i64 %7, %11
  br i1 %12, label %13, label %157
13:
  %14 = getelementptr inbounds nuw i8, ptr %5, i64 5432
  %15 = load i64, ptr %14, align 8
  %16 = icmp eq i64 %15, 0
  br i1 %16, label %17, label %157
17:
  %18 = getelementptr inbounds nuw i8, ptr %5, i64 5408
  %19 = load i64, ptr %18, align 8
  %20 = or i64 %19, %9
  %21 = icmp eq i64 %20, 0
  br i1 %21, label %157, label %22
22:
  %23 = getelementptr inbounds nuw i8, ptr %5, i64 256
  %24 = load ptr, ptr %23, align 8
  %25 = getelementptr inbounds nuw i8, ptr %5, i64 264
  %26 = load i64, ptr %25, align 8
  %27 = icmp sgt i64 %26, 0
  br i1 %27, label %28, label %39
28:
  %29 = phi i64 [ %37, %28 ], [ 0, %22 ]
  %30 = phi i64 [ %36, %28 ], [ 0, %22 ]
  %31 = lshr i64 %30, 32
  %32 = xor i64 %31, %30
  %33 = getelementptr inbounds nuw i64, ptr %24, i64 %29
  %34 = load i64, ptr %33, align 8
  %35 = add i64 %32, %34
  %36 = mul i64 %35, -7046029254386353131
  %37 = add nuw nsw i64 %29, 1
  %38 = icmp eq i64 %37, %26
  br i1 %38, label %39, label %28
39:
  %40 = phi i64 [ 0, %22 ], [ %36, %28 ]
  %41 = getelementptr inbounds nuw i8, ptr %5, i64 288
  br label %42
42:
  %43 = phi ptr [ %41, %39 ], [ %61, %54 ]
  %44 = phi ptr [ null, %39 ], [ %55, %54 ]
  %45 = phi i64 [ 288, %39 ], [ %60, %54 ]
  %46 = phi ptr [ %41, %39 ], [ %59, %54 ]
  %47 = getelementptr inbounds nuw i8, ptr %43, i64 8
  %48 = load i64, ptr %47, align 8
  %49 = icmp eq i64 %48, 0
  br i1 %49, label %54, label %50
50:
  %51 = load i64, ptr %43, align 8
  %52 = icmp eq i64 %51, %40
  %53 = select i1 %52, ptr %43, ptr %44
  br label %54
54:
  %55 = phi ptr [ %44, %42 ], [ %53, %50 ]
  %56 = getelementptr inbounds nuw i8, ptr %46, i64 8
  %57 = load i64, ptr %56, align 8
  %58 = icmp slt i64 %48, %57
  %59 = select i1 %58, ptr %43, ptr %46
  %60 = add nuw nsw i64 %45, 40
  %61 = getelementptr inbounds nuw i8, ptr %5, i64 %60
  %62 = icmp samesign ult i64 %45, 5368
  br i1 %62, label %42, label %63
63:
  %64 = icmp eq ptr %55, null
  br i1 %64, label %65, label %79
65:
  %66 = getelementptr inbounds nuw i8, ptr %59, i64 8
  %67 = load i64, ptr %66, align 8
  %68 = getelementptr inbounds nuw i8, ptr %5, i64 5416
  %69 = load i64, ptr %68, align 8
  %70 = icmp eq i64 %67, %69
  br i1 %70, label %157, label %71
71:
  %72 = getelementptr inbounds nuw i8, ptr %59, i64 32
  %73 = load ptr, ptr %72, align 8
  %74 = icmp eq ptr %73, null
  br i1 %74, label %86, label %75
75:
  %76 = getelementptr inbounds nuw i8, ptr %5, i64 248
  %77 = load ptr, ptr %76, align 8
  %78 = tail call i32 %77(ptr nonnull %73)
  br label %86
79:
  %80 = getelementptr inbounds nuw i8, ptr %5, i64 5416
  %81 = load i64, ptr %80, align 8
  %82 = getelementptr inbounds nuw i8, ptr %55, i64 8
  store i64 %81, ptr %82, align 8
  %83 = getelementptr inbounds nuw i8, ptr %55, i64 16
  %84 = load ptr, ptr %83, align 8
  %85 = icmp eq ptr %84, null
  br i1 %85, label %92, label %133
86:
  %87 = getelementptr inbounds nuw i8, ptr %59, i64 16
  %88 = load ptr, ptr %87, align 8
  tail call void @free(ptr %88)
  tail call void @llvm.memset.p0.i64(ptr nonnull align 8 dereferenceable(32) %66, i8 0, i64 32, i1 false)
  store i64 %40, ptr %59, align 8
  %89 = load i64, ptr %68, align 8
  store i64 %89, ptr %66, align 8
  %90 = load i64, ptr %8, align 8
  %91 = icmp eq i64 %90, 0
  br i1 %91, label %133, label %92
92:
  %93 = phi ptr [ %55, %79 ], [ %59, %86 ]
  %94 = phi ptr [ %83, %79 ], [ %87, %86 ]
  call void @llvm.lifetime.start.p0(ptr nonnull %2)
  call void @llvm.lifetime.start.p0(ptr nonnull %3)
  %95 = load ptr, ptr %4, align 8
  %96 = getelementptr inbounds nuw i8, ptr %95, i64 264
  %97 = load i64, ptr %96, align 8
  %98 = shl nsw i64 %97, 3
  %99 = tail call noalias ptr @malloc(i64 %98)
  store ptr %99, ptr %94, align 8
  %100 = icmp eq ptr %99, null
  br i1 %100, label %132, label %101
101:
  %102 = getelementptr inbounds nuw i8, ptr %95, i64 256
  %103 = load ptr, ptr %102, align 8
  %104 = load i64, ptr %96, align 8
  %105 = shl nsw i64 %104, 3
  tail call void @llvm.memcpy.p0.p0.i64(ptr nonnull align 8 %99, ptr align 8 %103, i64 %105, i1 false)
  %106 = getelementptr inbounds nuw i8, ptr %93, i64 24
  store i64 %104, ptr %106, align 8
  %107 = getelementptr inbounds nuw i8, ptr %95, i64 208
  %108 = load ptr, ptr %107, align 8
  %109 = call i32 %108(ptr nonnull %2, i32 0)
  %110 = icmp eq i32 %109, 0
  br i1 %110, label %111, label %132
111:
  %112 = load ptr, ptr %2, align 8
  %113 = call fastcc i32 @issue(ptr nonnull %0, ptr %112)
  %114 = icmp eq i32 %113, 0
  br i1 %114, label %115, label %127
115:
  %116 = getelementptr inbounds nuw i8, ptr %95, i64 224
  %117 = load ptr, ptr %116, align 8
  %118 = load ptr, ptr %2, align 8
  %119 = call i32 %117(ptr nonnull %3, ptr %118, i64 0)
  %120 = icmp eq i32 %119, 0
  br i1 %120, label %121, label %127
121:
  %122 = load ptr, ptr %3, align 8
  %123 = getelementptr inbounds nuw i8, ptr %93, i64 32
  store ptr %122, ptr %123, align 8
  %124 = getelementptr inbounds nuw i8, ptr %0, i64 184
  %125 = load i64, ptr %124, align 8
  %126 = add nsw i64 %125, 1
  store i64 %126, ptr %124, align 8
  br label %127
127:
  %128 = getelementptr inbounds nuw i8, ptr %95, i64 240
  %129 = load ptr, ptr %128, align 8
  %130 = load ptr, ptr %2, align 8
  %131 = call i32 %129(ptr %130)
  br label %132
132:
  call void @llvm.lifetime.end.p0(ptr nonnull %2)
  call void @llvm.lifetime.end.p0(ptr nonnull %3)
  br label %133
133:
  %134 = phi ptr [ %83, %79 ], [ %94, %132 ], [ %87, %86 ]
  %135 = phi ptr [ %55, %79 ], [ %93, %132 ], [ %59, %86 ]
  %136 = getelementptr inbounds nuw i8, ptr %135, i64 24
  %137 = load i64, ptr %136, align 8
  %138 = load i64, ptr %25, align 8
  %139 = icmp eq i64 %137, %138
  br i1 %139, label %140, label %157
140:
  %141 = load ptr, ptr %134, align 8
  %142 = load ptr, ptr %23, align 8
  %143 = shl nsw i64 %137, 3
  %144 = call i32 @bcmp(ptr %141, ptr %142, i64 %143)
  %145 = icmp eq i32 %144, 0
  br i1 %145, label %146, label %157
146:
  %147 = getelementptr inbounds nuw i8, ptr %135, i64 32
  %148 = load ptr, ptr %147, align 8
  %149 = icmp eq ptr %148, null
  br i1 %149, label %157, label %150
150:
  %151 = getelementptr inbounds nuw i8, ptr %5, i64 232
  %152 = load ptr, ptr %151, align 8
  %153 = getelementptr inbounds nuw i8, ptr %0, i64 160
  %154 = load ptr, ptr %153, align 8
  %155 = call i32 %152(ptr nonnull %148, ptr %154)
  %156 = call fastcc i32 @checked(ptr nonnull %5, ptr nonnull @.str.40, i32 %155)
  br label %160
157:
  %158 = call fastcc i32 @issue(ptr %0, ptr null)
  %159 = call fastcc i32 @checked(ptr nonnull %5, ptr nonnull @.str.36, i32 %158)
  br label %160
160:
  %161 = phi i32 [ %156, %150 ], [ %159, %157 ]
  store i64 0, ptr %6, align 8
  %162 = getelementptr inbounds nuw i8, ptr %5, i64 264
  store i64 0, ptr %162, align 8
  ret i32 %161
}
define range(i32 0, 2) i32 @tw_gpu_copy(ptr captures(none) %0, ptr %1, ptr %2, i64 %3) {
  %5 = icmp slt i64 %3, 1
  %6 = icmp eq ptr %1, %2
  %7 = or i1 %6, %5
  br i1 %7, label %20, label %8
8:
  %9 = tail call fastcc i32 @submit(ptr %0)
  %10 = icmp eq i32 %9, 0
  br i1 %10, label %11, label %20
11:
  %12 = getelementptr inbounds nuw i8, ptr %0, i64 208
  %13 = load ptr, ptr %12, align 8
  %14 = getelementptr inbounds nuw i8, ptr %13, i64 144
  %15 = load ptr, ptr %14, align 8
  %16 = getelementptr inbounds nuw i8, ptr %0, i64 160
  %17 = load ptr, ptr %16, align 8
  %18 = tail call i32 %15(ptr %1, ptr %2, i64 %3, ptr %17)
  %19 = tail call fastcc i32 @checked(ptr %13, ptr nonnull @.str.10, i32 %18)
  br label %20
20:
  %21 = phi i32 [ 0, %4 ], [ 1, %8 ], [ %19, %11 ]
  ret i32 %21
}
define range(i32 0, 2) i32 @tw_gpu_read(ptr captures(none) %0, ptr %1, ptr %2, i64 %3) {
  %5 = getelementptr inbounds nuw i8, ptr %0, i64 208
  %6 = load ptr, ptr %5, align 8
  %7 = tail call fastcc i32 @refuse_capture(ptr %6, ptr nonnull @.str.11)
  %8 = icmp eq i32 %7, 0
  br i1 %8, label %9, label %41
9:
  %10 = tail call fastcc i32 @submit(ptr nonnull %0)
  %11 = icmp eq i32 %10, 0
  br i1 %11, label %12, label %41
12:
  %13 = getelementptr inbounds nuw i8, ptr %6, i64 136
  %14 = load ptr, ptr %13, align 8
  %15 = shl nsw i64 %3, 3
  %16 = getelementptr inbounds nuw i8, ptr %0, i64 160
  %17 = load ptr, ptr %16, align 8
  %18 = tail call i32 %14(ptr %1, ptr %2, i64 %15, ptr %17)
  %19 = tail call fastcc i32 @checked(ptr %6, ptr nonnull @.str.12, i32 %18)
  %20 = icmp eq i32 %19, 0
  br i1 %20, label %21, label %41
21:
  %22 = getelementptr inbounds nuw i8, ptr %6, i64 176
  %23 = load ptr, ptr %22, align 8
  %24 = load ptr, ptr %16, align 8
  %25 = tail call i32 %23(ptr %24)
  %26 = tail call fastcc i32 @checked(ptr nonnull %6, ptr nonnull @.str.9, i32 %25)
  %27 = icmp eq i32 %26, 0
  br i1 %27, label %28, label %41
28:
  %29 = getelementptr inbounds nuw i8, ptr %0, i64 200
  %30 = load ptr, ptr %29, align 8
  %31 = icmp eq ptr %30, null
  br i1 %31, label %41, label %32
32:
  %33 = load atomic i64, ptr %30 acquire, align 8
  %34 = icmp eq i64 %33, 0
  br i1 %34, label %41, label %35
35:
  %36 = add nsw i64 %33, -1
  %37 = getelementptr inbounds nuw i8, ptr %0, i64 72
  store i64 %36, ptr %37, align 8
  %38 = getelementptr inbounds nuw i8, ptr %0, i64 80
  %39 = load ptr, ptr %29, align 8
  %40 = getelementptr inbounds nuw i8, ptr %39, i64 8
  tail call void @llvm.memcpy.p0.p0.i64(ptr nonnull align 8 dereferenceable(64) %38, ptr nonnull align 8 dereferenceable(64) %40, i64 64, i1 false)
  store atomic i64 0, ptr %39 release, align 8
  br label %41
41:
  %42 = phi i32 [ 1, %21 ], [ 1, %12 ], [ 1, %9 ], [ 1, %4 ], [ 1, %35 ], [ 0, %32 ], [ 0, %28 ]
  ret i32 %42
}
define internal fastcc range(i32 0, 2) i32 @refuse_capture(ptr captures(none) %0, ptr %1) unnamed_addr {
  %3 = getelementptr inbounds nuw i8, ptr %0, i64 5432
  %4 = load i64, ptr %3, align 8
  %5 = icmp eq i64 %4, 0
  br i1 %5, label %14, label %6
6:
  %7 = getelementptr inbounds nuw i8, ptr %0, i64 5456
  %8 = load i64, ptr %7, align 8
  %9 = add nsw i64 %8, 1
  store i64 %9, ptr %7, align 8
  %10 = icmp eq i64 %8, 0
  br i1 %10, label %11, label %14
11:
  %12 = getelementptr inbounds nuw i8, ptr %0, i64 5464
  %13 = tail call i32 (ptr, i64, ptr, ...) @snprintf(ptr nonnull dereferenceable(1) %12, i64 512, ptr nonnull @.str.46, ptr %1)
  br label %14
14:
  %15 = phi i32 [ 0, %2 ], [ 1, %6 ], [ 1, %11 ]
  ret i32 %15
}
define range(i32 0, 2) i32 @tw_gpu_wait(ptr captures(none) %0) {
  %2 = tail call fastcc i32 @submit(ptr %0)
  %3 = icmp eq i32 %2, 0
  br i1 %3, label %4, label %27
4:
  %5 = getelementptr inbounds nuw i8, ptr %0, i64 208
  %6 = load ptr, ptr %5, align 8
  %7 = getelementptr inbounds nuw i8, ptr %6, i64 176
  %8 = load ptr, ptr %7, align 8
  %9 = getelementptr inbounds nuw i8, ptr %0, i64 160
  %10 = load ptr, ptr %9, align 8
  %11 = tail call i32 %8(ptr %10)
  %12 = tail call fastcc i32 @checked(ptr %6, ptr nonnull @.str.9, i32 %11)
  %13 = icmp eq i32 %12, 0
  br i1 %13, label %14, label %27
14:
  %15 = getelementptr inbounds nuw i8, ptr %0, i64 200
  %16 = load ptr, ptr %15, align 8
  %17 = icmp eq ptr %16, null
  br i1 %17, label %27, label %18
18:
  %19 = load atomic i64, ptr %16 acquire, align 8
  %20 = icmp eq i64 %19, 0
  br i1 %20, label %27, label %21
21:
  %22 = add nsw i64 %19, -1
  %23 = getelementptr inbounds nuw i8, ptr %0, i64 72
  store i64 %22, ptr %23, align 8
  %24 = getelementptr inbounds nuw i8, ptr %0, i64 80
  %25 = load ptr, ptr %15, align 8
  %26 = getelementptr inbounds nuw i8, ptr %25, i64 8
  tail call void @llvm.memcpy.p0.p0.i64(ptr nonnull align 8 dereferenceable(64) %24, ptr nonnull align 8 dereferenceable(64) %26, i64 64, i1 false)
  store atomic i64 0, ptr %25 release, align 8
  br label %27
27:
  %28 = phi i32 [ 1, %4 ], [ 1, %1 ], [ 1, %21 ], [ 0, %18 ], [ 0, %14 ]
  ret i32 %28
}
define range(i32 0, 2) i32 @tw_gpu_draw(ptr captures(none) %0, ptr %1) {
  %3 = alloca [2 x i64], align 16
  %4 = getelementptr inbounds nuw i8, ptr %0, i64 208
  %5 = load ptr, ptr %4, align 8
  %6 = tail call fastcc i32 @refuse_capture(ptr %5, ptr nonnull @.str.13)
  %7 = icmp eq i32 %6, 0
  br i1 %7, label %8, label %39
8:
  %9 = tail call fastcc i32 @submit(ptr nonnull %0)
  %10 = icmp eq i32 %9, 0
  br i1 %10, label %11, label %39
11:
  %12 = getelementptr inbounds nuw i8, ptr %5, i64 5424
  %13 = load i64, ptr %12, align 8
  %14 = add nsw i64 %13, 1
  store i64 %14, ptr %12, align 8
  store i64 %13, ptr %3, align 16
  %15 = getelementptr inbounds nuw i8, ptr %3, i64 8
  %16 = ptrtoint ptr %5 to i64
  store i64 %16, ptr %15, align 8
  %17 = call i32 @getentropy(ptr nonnull %15, i64 8)
  %18 = getelementptr inbounds nuw i8, ptr %5, i64 152
  %19 = getelementptr inbounds nuw i8, ptr %0, i64 160
  br label %23
20:
  %21 = add nuw nsw i64 %24, 1
  %22 = icmp eq i64 %21, 4
  br i1 %22, label %39, label %23
23:
  %24 = phi i64 [ 0, %11 ], [ %21, %20 ]
  %25 = lshr i64 %24, 1
  %26 = and i64 %25, 2147483647
  %27 = getelementptr inbounds nuw i64, ptr %3, i64 %26
  %28 = load i64, ptr %27, align 8
  %29 = shl i64 %24, 5
  %30 = and i64 %29, 32
  %31 = lshr i64 %28, %30
  %32 = trunc i64 %31 to i32
  %33 = load ptr, ptr %18, align 8
  %34 = getelementptr inbounds nuw i32, ptr %1, i64 %24
  %35 = load ptr, ptr %19, align 8
  %36 = call i32 %33(ptr %34, i32 %32, i64 1, ptr %35)
  %37 = call fastcc i32 @checked(ptr nonnull %5, ptr nonnull @.str.14, i32 %36)
  %38 = icmp eq i32 %37, 0
  br i1 %38, label %20, label %39
39:
  %40 = phi i32 [ 1, %8 ], [ 1, %2 ], [ 0, %20 ], [ 1, %23 ]
  ret i32 %40
}
declare i32 @getentropy(ptr, i64)
define ptr @tw_gpu_reserve(ptr captures(none) %0, ptr %1, i64 %2, i64 %3, i64 %4) {
  %6 = alloca ptr, align 8
  %7 = alloca %struct.twi_storage, align 8
  %8 = icmp ugt i64 %2, 4611686018427387903
  br i1 %8, label %98, label %9
9:
  %10 = load ptr, ptr %1, align 8
  %11 = icmp eq ptr %10, null
  br i1 %11, label %16, label %12
12:
  %13 = getelementptr inbounds nuw i8, ptr %1, i64 8
  %14 = load i64, ptr %13, align 8
  %15 = icmp sgt i64 %2, %14
  br i1 %15, label %16, label %98
16:
  %17 = lshr i64 %2, 2
  %18 = select i1 %11, i64 0, i64 %17
  %19 = icmp eq i64 %3, 0
  br i1 %19, label %20, label %23
20:
  %21 = tail call fastcc i32 @give_up(ptr %0, ptr nonnull %1)
  %22 = icmp eq i32 %21, 0
  br i1 %22, label %23, label %98
23:
  %24 = add nuw nsw i64 %18, %2
  %25 = icmp eq i64 %24, 0
  %26 = add nuw nsw i64 %24, 255
  %27 = and i64 %26, 9223372036854775552
  %28 = select i1 %25, i64 256, i64 %27
  store ptr null, ptr %7, align 8
  %29 = getelementptr inbounds nuw i8, ptr %7, i64 8
  store i64 %28, ptr %29, align 8
  %30 = getelementptr inbounds nuw i8, ptr %0, i64 152
  %31 = load ptr, ptr %30, align 8
  call void %31(ptr nonnull %7)
  %32 = load ptr, ptr %7, align 8
  %33 = icmp eq ptr %32, null
  %34 = icmp ne i64 %18, 0
  %35 = and i1 %34, %33
  br i1 %35, label %36, label %43
36:
  %37 = icmp eq i64 %2, 0
  %38 = add nuw nsw i64 %2, 255
  %39 = and i64 %38, 9223372036854775552
  %40 = select i1 %37, i64 256, i64 %39
  store ptr null, ptr %7, align 8
  store i64 %40, ptr %29, align 8
  %41 = load ptr, ptr %30, align 8
  call void %41(ptr nonnull %7)
  %42 = load ptr, ptr %7, align 8
  br label %43
43:
  %44 = phi ptr [ %42, %36 ], [ %32, %23 ]
  %45 = icmp eq ptr %44, null
  br i1 %45, label %98, label %46
46:
  %47 = icmp eq i64 %4, 0
  br i1 %47, label %79, label %48
48:
  %49 = getelementptr inbounds nuw i8, ptr %0, i64 208
  %50 = load ptr, ptr %49, align 8
  call void @llvm.lifetime.start.p0(ptr nonnull %6)
  %51 = getelementptr inbounds nuw i8, ptr %50, i64 160
  %52 = load ptr, ptr %51, align 8
  %53 = call i32 %52(ptr nonnull %6, i32 1)
  %54 = call fastcc i32 @checked(ptr %50, ptr nonnull @.str.33, i32 %53)
  %55 = icmp eq i32 %54, 0
  br i1 %55, label %56, label %93
56:
  %57 = getelementptr inbounds nuw i8, ptr %50, i64 152
  %58 = load ptr, ptr %57, align 8
  %59 = load ptr, ptr %7, align 8
  %60 = load i64, ptr %29, align 8
  %61 = sdiv i64 %60, 4
  %62 = load ptr, ptr %6, align 8
  %63 = call i32 %58(ptr %59, i32 0, i64 %61, ptr %62)
  %64 = call fastcc i32 @checked(ptr nonnull %50, ptr nonnull @.str.14, i32 %63)
  %65 = icmp eq i32 %64, 0
  %66 = load ptr, ptr %6, align 8
  br i1 %65, label %67, label %89
67:
  %68 = getelementptr inbounds nuw i8, ptr %50, i64 176
  %69 = load ptr, ptr %68, align 8
  %70 = call i32 %69(ptr %66)
  %71 = call fastcc i32 @checked(ptr nonnull %50, ptr nonnull @.str.9, i32 %70)
  %72 = icmp eq i32 %71, 0
  %73 = getelementptr inbounds nuw i8, ptr %50, i64 168
  %74 = load ptr, ptr %73, align 8
  %75 = load ptr, ptr %6, align 8
  %76 = call i32 %74(ptr %75)
  call void @llvm.lifetime.end.p0(ptr nonnull %6)
  br i1 %72, label %77, label %94
77:
  %78 = load ptr, ptr %7, align 8
  br label %79
79:
  %80 = phi ptr [ %78, %77 ], [ %44, %46 ]
  %81 = load ptr, ptr %1, align 8
  %82 = getelementptr inbounds nuw i8, ptr %1, i64 8
  %83 = load i64, ptr %82, align 8
  %84 = call i32 @tw_gpu_copy(ptr nonnull %0, ptr %80, ptr %81, i64 %83)
  %85 = icmp eq i32 %84, 0
  br i1 %85, label %86, label %94
86:
  %87 = call fastcc i32 @give_up(ptr nonnull %0, ptr nonnull %1)
  %88 = icmp eq i32 %87, 0
  br i1 %88, label %96, label %94
89:
  %90 = getelementptr inbounds nuw i8, ptr %50, i64 168
  %91 = load ptr, ptr %90, align 8
  %92 = call i32 %91(ptr %66)
  br label %93
93:
  call void @llvm.lifetime.end.p0(ptr nonnull %6)
  br label %94
94:
  %95 = load ptr, ptr %30, align 8
  call void %95(ptr nonnull %7)
  br label %98
96:
  call void @llvm.memcpy.p0.p0.i64(ptr nonnull align 8 dereferenceable(16) %1, ptr nonnull align 8 dereferenceable(16) %7, i64 16, i1 false)
  %97 = load ptr, ptr %7, align 8
  br label %98
98:
  %99 = phi ptr [ %10, %12 ], [ null, %5 ], [ null, %94 ], [ %97, %96 ], [ null, %20 ], [ null, %43 ]
  ret ptr %99
}
define internal fastcc range(i32 0, 2) i32 @give_up(ptr captures(none) %0, ptr %1) unnamed_addr {
  %3 = getelementptr inbounds nuw i8, ptr %0, i64 208
  %4 = load ptr, ptr %3, align 8
  %5 = load ptr, ptr %1, align 8
  %6 = icmp eq ptr %5, null
  br i1 %6, label %33, label %7
7:
  %8 = getelementptr inbounds nuw i8, ptr %4, i64 5440
  %9 = load i64, ptr %8, align 8
  %10 = icmp eq i64 %9, 0
  br i1 %10, label %18, label %11
11:
  %12 = tail call noalias dereferenceable_or_null(24) ptr @malloc(i64 24)
  %13 = icmp eq ptr %12, null
  br i1 %13, label %33, label %14
14:
  tail call void @llvm.memcpy.p0.p0.i64(ptr nonnull align 8 dereferenceable(16) %12, ptr nonnull align 8 dereferenceable(16) %1, i64 16, i1 false)
  %15 = getelementptr inbounds nuw i8, ptr %4, i64 5448
  %16 = load ptr, ptr %15, align 8
  %17 = getelementptr inbounds nuw i8, ptr %12, i64 16
  store ptr %16, ptr %17, align 8
  store ptr %12, ptr %15, align 8
  br label %32
18:
  %19 = tail call fastcc i32 @submit(ptr nonnull %0)
  %20 = icmp eq i32 %19, 0
  br i1 %20, label %21, label %33
21:
  %22 = getelementptr inbounds nuw i8, ptr %4, i64 176
  %23 = load ptr, ptr %22, align 8
  %24 = getelementptr inbounds nuw i8, ptr %0, i64 160
  %25 = load ptr, ptr %24, align 8
  %26 = tail call i32 %23(ptr %25)
  %27 = tail call fastcc i32 @checked(ptr nonnull %4, ptr nonnull @.str.9, i32 %26)
  %28 = icmp eq i32 %27, 0
  br i1 %28, label %29, label %33
29:
  %30 = getelementptr inbounds nuw i8, ptr %0, i64 152
  %31 = load ptr, ptr %30, align 8
  tail call void %31(ptr nonnull %1)
  br label %32
32:
  tail call void @llvm.memset.p0.i64(ptr nonnull align 8 dereferenceable(16) %1, i8 0, i64 16, i1 false)
  br label %33
33:
  %34 = phi i32 [ 0, %32 ], [ 0, %2 ], [ 1, %11 ], [ 1, %21 ], [ 1, %18 ]
  ret i32 %34
}
declare noalias ptr @realloc(ptr allocptr captures(none), i64)
declare ptr @dlopen(ptr, i32)
declare ptr @dlsym(ptr, ptr)
define internal fastcc i32 @issue(ptr readonly captures(none) %0, ptr %1) unnamed_addr {
  %3 = alloca [4096 x ptr], align 16
  %4 = alloca ptr, align 8
  %5 = alloca ptr, align 8
  %6 = alloca %struct.twi_kernel_node, align 8
  %7 = getelementptr inbounds nuw i8, ptr %0, i64 208
  %8 = load ptr, ptr %7, align 8
  %9 = getelementptr inbounds nuw i8, ptr %8, i64 256
  %10 = load ptr, ptr %9, align 8
  store ptr null, ptr %4, align 8
  %11 = getelementptr inbounds nuw i8, ptr %8, i64 280
  %12 = load i64, ptr %11, align 8
  %13 = icmp sgt i64 %12, 0
  br i1 %13, label %14, label %81
14:
  %15 = load ptr, ptr @tw_gpu_program, align 8
  %16 = getelementptr inbounds nuw i8, ptr %8, i64 5976
  %17 = icmp eq ptr %1, null
  %18 = getelementptr inbounds nuw i8, ptr %6, i64 8
  %19 = getelementptr inbounds nuw i8, ptr %6, i64 12
  %20 = getelementptr inbounds nuw i8, ptr %6, i64 16
  %21 = getelementptr inbounds nuw i8, ptr %6, i64 20
  %22 = getelementptr inbounds nuw i8, ptr %6, i64 24
  %23 = getelementptr inbounds nuw i8, ptr %6, i64 28
  %24 = getelementptr inbounds nuw i8, ptr %6, i64 32
  %25 = getelementptr inbounds nuw i8, ptr %6, i64 36
  %26 = getelementptr inbounds nuw i8, ptr %6, i64 40
  %27 = getelementptr inbounds nuw i8, ptr %6, i64 48
  %28 = getelementptr inbounds nuw i8, ptr %8, i64 216
  %29 = getelementptr inbounds nuw i8, ptr %8, i64 200
  %30 = getelementptr inbounds nuw i8, ptr %0, i64 160
  br label %31
31:
  %32 = phi ptr [ %10, %14 ], [ %76, %71 ]
  %33 = phi i64 [ 0, %14 ], [ %73, %71 ]
  %34 = load i64, ptr %32, align 8
  %35 = getelementptr inbounds %struct.twi_gpu_kernel, ptr %15, i64 %34
  %36 = getelementptr inbounds ptr, ptr %16, i64 %34
  %37 = load ptr, ptr %36, align 8
  %38 = load ptr, ptr %4, align 8
  store ptr %38, ptr %5, align 8
  %39 = getelementptr inbounds nuw i8, ptr %32, i64 8
  %40 = load i64, ptr %39, align 8
  %41 = trunc i64 %40 to i32
  %42 = getelementptr inbounds nuw i8, ptr %35, i64 16
  %43 = load i64, ptr %42, align 8
  %44 = trunc i64 %43 to i32
  %45 = getelementptr inbounds nuw i8, ptr %35, i64 24
  %46 = load i64, ptr %45, align 8
  %47 = trunc i64 %46 to i32
  %48 = getelementptr inbounds nuw i8, ptr %32, i64 16
  %49 = load i64, ptr %48, align 8
  %50 = icmp sgt i64 %49, 0
  br i1 %50, label %51, label %59
51:
  %52 = getelementptr inbounds nuw i8, ptr %32, i64 24
  br label %53
53:
  %54 = phi i64 [ 0, %51 ], [ %57, %53 ]
  %55 = getelementptr inbounds nuw i64, ptr %52, i64 %54
  %56 = getelementptr inbounds nuw ptr, ptr %3, i64 %54
  store ptr %55, ptr %56, align 8
  %57 = add nuw nsw i64 %54, 1
  %58 = icmp slt i64 %57, %49
  br i1 %58, label %53, label %59
59:
  br i1 %17, label %67, label %60
60:
  store ptr %37, ptr %6, align 8
  store i32 %41, ptr %18, align 8
  store i32 1, ptr %19, align 4
  store i32 1, ptr %20, align 8
  store i32 %44, ptr %21, align 4
  store i32 1, ptr %22, align 8
  store i32 1, ptr %23, align 4
  store i32 %47, ptr %24, align 8
  store i32 0, ptr %25, align 4
  store ptr %3, ptr %26, align 8
  call void @llvm.memset.p0.i64(ptr nonnull align 8 dereferenceable(24) %27, i8 0, i64 24, i1 false)
  %61 = load ptr, ptr %28, align 8
  %62 = icmp eq i64 %33, 0
  %63 = select i1 %62, ptr null, ptr %5
  %64 = icmp ne i64 %33, 0
  %65 = zext i1 %64 to i64
  %66 = call i32 %61(ptr nonnull %4, ptr nonnull %1, ptr %63, i64 %65, ptr nonnull %6)
  br label %71
67:
  %68 = load ptr, ptr %29, align 8
  %69 = load ptr, ptr %30, align 8
  %70 = call i32 %68(ptr %37, i32 %41, i32 1, i32 1, i32 %44, i32 1, i32 1, i32 %47, ptr %69, ptr nonnull %3, ptr null)
  br label %71
71:
  %72 = phi i32 [ %66, %60 ], [ %70, %67 ]
  %73 = add nuw nsw i64 %33, 1
  %74 = getelementptr inbounds nuw i8, ptr %32, i64 24
  %75 = load i64, ptr %48, align 8
  %76 = getelementptr inbounds i64, ptr %74, i64 %75
  %77 = load i64, ptr %11, align 8
  %78 = icmp slt i64 %73, %77
  %79 = icmp eq i32 %72, 0
  %80 = select i1 %78, i1 %79, i1 false
  br i1 %80, label %31, label %81
81:
  %82 = phi i32 [ 0, %2 ], [ %72, %71 ]
  ret i32 %82
}
declare noalias ptr @malloc(i64)
declare i32 @bcmp(ptr captures(none), ptr captures(none), i64)
declare void @llvm.lifetime.start.p0(ptr captures(none))
declare void @llvm.lifetime.end.p0(ptr captures(none))
