; OpenCL as the device of an exported library. The driver's steps are calls of the functions here, which name buffers and
; images by their slots. After a failure the remaining steps do nothing.

%Slot = type { ptr, i64, ptr }  ; a cl_mem, its bytes or pixels, and for an image the buffer that it lies over
%Device = type {
  ptr, ptr, ptr, i1,  ; 0: the context, 1: the queue, 2: the program, 3: whether a call has failed
  [$slot_count x %Slot], [$kernel_count x ptr]
}
%Format = type { i32, i32 }                                              ; cl_image_format
%Picture = type { i32, i64, i64, i64, i64, i64, i64, i32, i32, ptr }     ; cl_image_desc

@kernel_names = internal constant [$kernel_count x ptr] [$kernel_names]
@setup = internal constant [$setup_words x i64] [$setup]

declare i32 @clGetPlatformIDs(i32, ptr, ptr)
declare i32 @clGetDeviceIDs(ptr, i64, i32, ptr, ptr)
declare i32 @clGetDeviceInfo(ptr, i32, i64, ptr, ptr)
declare ptr @clCreateContext(ptr, i32, ptr, ptr, ptr, ptr)
declare ptr @clCreateCommandQueue(ptr, ptr, i64, ptr)
declare ptr @clCreateProgramWithSource(ptr, i32, ptr, ptr, ptr)
declare i32 @clBuildProgram(ptr, i32, ptr, ptr, ptr, ptr)
declare i32 @clGetProgramBuildInfo(ptr, ptr, i32, i64, ptr, ptr)
declare ptr @clCreateKernel(ptr, ptr, ptr)
declare ptr @clCreateBuffer(ptr, i64, i64, ptr, ptr)
declare ptr @clCreateImage(ptr, i64, ptr, ptr, ptr, ptr)
declare i32 @clSetKernelArg(ptr, i32, i64, ptr)
declare i32 @clEnqueueWriteBuffer(ptr, ptr, i32, i64, i64, ptr, i32, ptr, ptr)
declare i32 @clEnqueueReadBuffer(ptr, ptr, i32, i64, i64, ptr, i32, ptr, ptr)
declare i32 @clEnqueueNDRangeKernel(ptr, ptr, i32, ptr, ptr, ptr, i32, ptr, ptr)
declare i32 @clFinish(ptr)
declare i32 @clReleaseMemObject(ptr)
declare i32 @clReleaseKernel(ptr)
declare i32 @clReleaseProgram(ptr)
declare i32 @clReleaseCommandQueue(ptr)
declare i32 @clReleaseContext(ptr)

; Notes the first failure, and says whether there has been none.
define internal i1 @check(ptr %device, i32 %status, ptr %action) {
entry:
  %failed.at = getelementptr %Device, ptr %device, i64 0, i32 3
  %failed = load i1, ptr %failed.at
  br i1 %failed, label %bad, label %look
look:
  %good = icmp eq i32 %status, 0
  br i1 %good, label %exit, label %note
note:
  store i1 true, ptr %failed.at
  %code = sext i32 %status to i64
  call i1 @fail(ptr @"OpenCL failed to %s, with error %ld", ptr %action, i64 %code, i64 0, i64 0)
  br label %bad
bad:
  ret i1 false
exit:
  ret i1 true
}

define internal i1 @check_at(ptr %device, ptr %status.at, ptr %action) {
  %status = load i32, ptr %status.at
  %good = call i1 @check(ptr %device, i32 %status, ptr %action)
  ret i1 %good
}

define internal void @release(ptr %home, ptr %function) {
entry:
  %object = load ptr, ptr %home
  %exists = icmp ne ptr %object, null
  br i1 %exists, label %drop, label %exit
drop:
  call i32 %function(ptr %object)
  store ptr null, ptr %home
  br label %exit
exit:
  ret void
}

; ---- Steps

%Transfer = type { ptr, i64, i64, ptr }  ; the device, a slot, bytes, and memory on the host
define internal ptr @slot_of(ptr %arguments) {
  %device = load ptr, ptr %arguments
  %number.at = getelementptr %Transfer, ptr %arguments, i64 0, i32 1
  %number = load i64, ptr %number.at
  %slot = getelementptr %Device, ptr %device, i64 0, i32 4, i64 %number
  ret ptr %slot
}

; Gives a slot a buffer of at least so many bytes. There are no empty buffers, and an image takes a pixel.
define internal void @provide(ptr %arguments, i64 %task, ptr %scratch) {
entry:
  %status = alloca i32
  %device = load ptr, ptr %arguments
  %slot = call ptr @slot_of(ptr %arguments)
  %wanted.at = getelementptr %Transfer, ptr %arguments, i64 0, i32 2
  %room.at = getelementptr %Slot, ptr %slot, i64 0, i32 1
  %wanted = load i64, ptr %wanted.at
  %room = load i64, ptr %room.at
  %bytes = call i64 @llvm.smax.i64(i64 %wanted, i64 16)
  %enough = icmp ule i64 %bytes, %room
  br i1 %enough, label %exit, label %create
create:
  call void @release(ptr %slot, ptr @clReleaseMemObject)
  %context = load ptr, ptr %device
  %buffer = call ptr @clCreateBuffer(ptr %context, i64 1, i64 %bytes, ptr null, ptr %status)  ; CL_MEM_READ_WRITE
  %created = call i1 @check_at(ptr %device, ptr %status, ptr @"allocate a buffer")
  %new.room = select i1 %created, i64 %bytes, i64 0
  store ptr %buffer, ptr %slot
  store i64 %new.room, ptr %room.at
  br label %exit
exit:
  ret void
}

define internal void @transfer(ptr %arguments, ptr %function, ptr %action) {
entry:
  %all = load %Transfer, ptr %arguments
  %device = extractvalue %Transfer %all, 0
  %bytes = extractvalue %Transfer %all, 2
  %host = extractvalue %Transfer %all, 3
  %healthy = call i1 @check(ptr %device, i32 0, ptr null)
  %some = icmp ne i64 %bytes, 0
  %due = and i1 %healthy, %some
  br i1 %due, label %move, label %exit
move:
  %queue.at = getelementptr %Device, ptr %device, i64 0, i32 1
  %slot = call ptr @slot_of(ptr %arguments)
  %queue = load ptr, ptr %queue.at
  %buffer = load ptr, ptr %slot
  %status = call i32 %function(ptr %queue, ptr %buffer, i32 1, i64 0, i64 %bytes, ptr %host, i32 0, ptr null, ptr null)
  call i1 @check(ptr %device, i32 %status, ptr %action)
  br label %exit
exit:
  ret void
}

define internal void @upload(ptr %arguments, i64 %task, ptr %scratch) {
  call void @provide(ptr %arguments, i64 0, ptr null)
  call void @transfer(ptr %arguments, ptr @clEnqueueWriteBuffer, ptr @"upload an array")
  ret void
}

define internal void @download(ptr %arguments, i64 %task, ptr %scratch) {
  call void @transfer(ptr %arguments, ptr @clEnqueueReadBuffer, ptr @"run the model")
  ret void
}

; An image of four floats to a pixel. With rows it is a copy of memory on the host. Without, it is one line over the
; buffer of another slot, and is made again only if that or its length has changed.
%Image = type { ptr, i64, i64, i64, i64, i64, ptr }  ; the device, a slot, the channel type, width, rows, the other slot, memory
define internal void @image(ptr %arguments, i64 %task, ptr %scratch) {
entry:
  %status = alloca i32
  %format = alloca %Format
  %picture = alloca %Picture
  %all = load %Image, ptr %arguments
  %device = extractvalue %Image %all, 0
  %channel = extractvalue %Image %all, 2
  %width = extractvalue %Image %all, 3
  %rows = extractvalue %Image %all, 4
  %other = extractvalue %Image %all, 5
  %host = extractvalue %Image %all, 6
  %is.line = icmp eq i64 %rows, 0
  %other.at = getelementptr %Device, ptr %device, i64 0, i32 4, i64 %other
  %other.buffer = load ptr, ptr %other.at
  %buffer = select i1 %is.line, ptr %other.buffer, ptr null
  %slot = call ptr @slot_of(ptr %arguments)
  %old = load %Slot, ptr %slot
  %old.width = extractvalue %Slot %old, 1
  %old.buffer = extractvalue %Slot %old, 2
  %same.width = icmp eq i64 %old.width, %width
  %same.buffer = icmp eq ptr %old.buffer, %buffer
  %same = and i1 %same.width, %same.buffer
  br i1 %same, label %exit, label %create
create:
  call void @release(ptr %slot, ptr @clReleaseMemObject)
  %type = trunc i64 %channel to i32
  %typed = insertvalue %Format { i32 u0x10B5, i32 0 }, i32 %type, 1  ; CL_RGBA
  store %Format %typed, ptr %format
  %kind = select i1 %is.line, i32 u0x10F6, i32 u0x10F1  ; CL_MEM_OBJECT_IMAGE1D_BUFFER or CL_MEM_OBJECT_IMAGE2D
  %flags = select i1 %is.line, i64 4, i64 36            ; CL_MEM_READ_ONLY, alone or with CL_MEM_COPY_HOST_PTR
  %p0 = insertvalue %Picture zeroinitializer, i32 %kind, 0
  %p1 = insertvalue %Picture %p0, i64 %width, 1
  %p2 = insertvalue %Picture %p1, i64 %rows, 2
  %p3 = insertvalue %Picture %p2, ptr %buffer, 9
  store %Picture %p3, ptr %picture
  %context = load ptr, ptr %device
  %image = call ptr @clCreateImage(ptr %context, i64 %flags, ptr %format, ptr %picture, ptr %host, ptr %status)
  %created = call i1 @check_at(ptr %device, ptr %status, ptr @"create an image")
  %new.width = select i1 %created, i64 %width, i64 0
  %s0 = insertvalue %Slot zeroinitializer, ptr %image, 0
  %s1 = insertvalue %Slot %s0, i64 %new.width, 1
  %s2 = insertvalue %Slot %s1, ptr %buffer, 2
  store %Slot %s2, ptr %slot
  br label %exit
exit:
  ret void
}

; The kernel's own arguments are slots, its sizes, and for one that spills, the slot for that and each workgroup's share.
%Launch = type { ptr, i64, i64, i64, i64, i64, i64, [0 x i64] }
; 0: the device, 1: the kernel, 2: threads in all, 3: in a workgroup, 4: its first slots, 5: its sizes, 6: its arguments
define internal void @launch(ptr %arguments, i64 %task, ptr %scratch) {
entry:
  %all = load %Launch, ptr %arguments
  %device = extractvalue %Launch %all, 0
  %number = extractvalue %Launch %all, 1
  %slots = extractvalue %Launch %all, 4
  %sizes = extractvalue %Launch %all, 5
  %count = extractvalue %Launch %all, 6
  %kernel.at = getelementptr %Device, ptr %device, i64 0, i32 5, i64 %number
  %kernel = load ptr, ptr %kernel.at
  br label %next
next:
  %position = phi i64 [0, %entry], [%position.next, %set]
  %status = phi i32 [0, %entry], [%status.next, %set]
  %healthy = call i1 @check(ptr %device, i32 %status, ptr @"set a kernel's argument")
  br i1 %healthy, label %look, label %exit
look:
  %more = icmp ult i64 %position, %count
  br i1 %more, label %set, label %enqueue
set:
  %word.at = getelementptr %Launch, ptr %arguments, i64 0, i32 7, i64 %position
  %word = load i64, ptr %word.at
  %slot = getelementptr %Device, ptr %device, i64 0, i32 4, i64 %word
  %past = sub i64 %position, %slots
  %is.buffer = icmp slt i64 %past, 0
  %is.spill = icmp eq i64 %past, %sizes
  %is.slot = or i1 %is.buffer, %is.spill
  %value.at = select i1 %is.slot, ptr %slot, ptr %word.at
  %index = trunc i64 %position to i32
  %status.next = call i32 @clSetKernelArg(ptr %kernel, i32 %index, i64 8, ptr %value.at)
  %position.next = add i64 %position, 1
  br label %next
enqueue:
  %queue.at = getelementptr %Device, ptr %device, i64 0, i32 1
  %global = getelementptr %Launch, ptr %arguments, i64 0, i32 2
  %local = getelementptr %Launch, ptr %arguments, i64 0, i32 3
  %queue = load ptr, ptr %queue.at
  %outcome = call i32 @clEnqueueNDRangeKernel(ptr %queue, ptr %kernel, i32 1, ptr null, ptr %global, ptr %local, i32 0, ptr null, ptr null)
  call i1 @check(ptr %device, i32 %outcome, ptr @"launch a kernel")
  br label %exit
exit:
  ret void
}

; ---- Opening and closing

; The first device of a type on any platform, or null.
define internal ptr @find_device(i64 %type) {
entry:
  %platforms = alloca [16 x ptr]
  %found.at = alloca ptr
  store [16 x ptr] zeroinitializer, ptr %platforms
  call i32 @clGetPlatformIDs(i32 15, ptr %platforms, ptr null)
  br label %next
next:
  %number = phi i64 [0, %entry], [%number.next, %ask]
  %platform.at = getelementptr ptr, ptr %platforms, i64 %number
  %platform = load ptr, ptr %platform.at
  %more = icmp ne ptr %platform, null
  br i1 %more, label %ask, label %none
ask:
  %status = call i32 @clGetDeviceIDs(ptr %platform, i64 %type, i32 1, ptr %found.at, ptr null)
  %number.next = add i64 %number, 1
  %has.one = icmp eq i32 %status, 0
  br i1 %has.one, label %exit, label %next
none:
  ret ptr null
exit:
  %found = load ptr, ptr %found.at
  ret ptr %found
}

; Two options depend on the driver: exact division, and the language that has the extensions which kernels use.
define internal i1 @build(ptr %device, ptr %id.at, ptr %source) {
entry:
  %source.at = alloca ptr
  %status = alloca i32
  %config.at = alloca i64
  %version = alloca [1024 x i8]
  %options = alloca [256 x i8]
  %log.bytes.at = alloca i64
  %id = load ptr, ptr %id.at
  store i64 0, ptr %config.at
  store i64 0, ptr %version
  call i32 @clGetDeviceInfo(ptr %id, i32 u0x101B, i64 8, ptr %config.at, ptr null)   ; CL_DEVICE_SINGLE_FP_CONFIG
  call i32 @clGetDeviceInfo(ptr %id, i32 u0x102F, i64 1024, ptr %version, ptr null)  ; CL_DEVICE_VERSION
  %config = load i64, ptr %config.at
  %bit = and i64 %config, 128  ; CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT
  %exact = icmp ne i64 %bit, 0
  %division = select i1 %exact, ptr @"-cl-fp32-correctly-rounded-divide-sqrt", ptr @""
  %major.at = getelementptr i8, ptr %version, i64 7  ; after "OpenCL "
  %major = load i8, ptr %major.at
  %is.two = icmp eq i8 %major, 50
  %is.three = icmp eq i8 %major, 51
  %early = select i1 %is.two, ptr @"-cl-std=CL2.0", ptr @""
  %newest = select i1 %is.three, ptr @"-cl-std=CL3.0", ptr %early
  %language = select i1 $needs_later_language, ptr %newest, ptr @""
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %options, i64 256, ptr @"%s %s %s", ptr $options, ptr %division, ptr %language)
  %context = load ptr, ptr %device
  store ptr %source, ptr %source.at
  %program = call ptr @clCreateProgramWithSource(ptr %context, i32 1, ptr %source.at, ptr null, ptr %status)
  %program.at = getelementptr %Device, ptr %device, i64 0, i32 2
  store ptr %program, ptr %program.at
  %created = call i1 @check_at(ptr %device, ptr %status, ptr @"create a program")
  br i1 %created, label %compile, label %exit
compile:
  %outcome = call i32 @clBuildProgram(ptr %program, i32 1, ptr %id.at, ptr %options, ptr null, ptr null)
  %built = call i1 @check(ptr %device, i32 %outcome, ptr @"build the kernels")
  br i1 %built, label %next, label %explain
explain:
  store i64 0, ptr %log.bytes.at
  call i32 @clGetProgramBuildInfo(ptr %program, ptr %id, i32 u0x1183, i64 0, ptr null, ptr %log.bytes.at)  ; the log
  %log.bytes = load i64, ptr %log.bytes.at
  %log = call ptr @calloc(i64 %log.bytes, i64 2)
  %has.log = icmp ne ptr %log, null
  %has.text = icmp ugt i64 %log.bytes, 1
  %tells = and i1 %has.log, %has.text
  br i1 %tells, label %quote, label %explained
quote:
  call i32 @clGetProgramBuildInfo(ptr %program, ptr %id, i32 u0x1183, i64 %log.bytes, ptr %log, ptr null)
  call i1 @fail(ptr @"OpenCL failed to build the kernels: %s", ptr %log, i64 0, i64 0, i64 0)
  br label %explained
explained:
  call void @free(ptr %log)
  br label %exit
next:
  %number = phi i64 [0, %compile], [%number.next, %find]
  %more = icmp ult i64 %number, $kernel_count
  br i1 %more, label %find, label %exit
find:
  %name.at = getelementptr ptr, ptr @kernel_names, i64 %number
  %kernel.at = getelementptr %Device, ptr %device, i64 0, i32 5, i64 %number
  %name = load ptr, ptr %name.at
  %kernel = call ptr @clCreateKernel(ptr %program, ptr %name, ptr %status)
  store ptr %kernel, ptr %kernel.at
  call i1 @check_at(ptr %device, ptr %status, ptr @"create a kernel")
  %number.next = add i64 %number, 1
  br label %next
exit:
  %good = call i1 @check(ptr %device, i32 0, ptr null)
  ret i1 %good
}

; It takes a device of the type that the kernels were written for, or else any. The weights then leave the host.
define internal i1 @open_device(ptr %net, i64 %threads) {
entry:
  %status = alloca i32
  %id.at = alloca ptr
  %bases = alloca [8 x ptr]
  %suited = call ptr @find_device(i64 $device_type)
  %any = call ptr @find_device(i64 u0xFFFFFFFF)
  %has.suited = icmp ne ptr %suited, null
  %id = select i1 %has.suited, ptr %suited, ptr %any
  store ptr %id, ptr %id.at
  %exists = icmp ne ptr %id, null
  br i1 %exists, label %reserve, label %absent
absent:
  call i1 @refuse(ptr @"there is no OpenCL device; install your GPU's OpenCL driver")
  br label %failed
reserve:
  %device.at = getelementptr %Net, ptr %net, i64 0, i32 10
  %granted = call i1 @allocate_zeros(ptr %device.at, i64 ptrtoint (ptr getelementptr (%Device, ptr null, i64 1) to i64))
  br i1 %granted, label %connect, label %failed
connect:
  %device = load ptr, ptr %device.at
  %context = call ptr @clCreateContext(ptr null, i32 1, ptr %id.at, ptr null, ptr null, ptr %status)
  store ptr %context, ptr %device
  %has.context = call i1 @check_at(ptr %device, ptr %status, ptr @"create a context")
  br i1 %has.context, label %line.up, label %failed
line.up:
  %queue = call ptr @clCreateCommandQueue(ptr %context, ptr %id, i64 0, ptr %status)
  %queue.at = getelementptr %Device, ptr %device, i64 0, i32 1
  store ptr %queue, ptr %queue.at
  %has.queue = call i1 @check_at(ptr %device, ptr %status, ptr @"create a queue")
  br i1 %has.queue, label %compile, label %failed
compile:
  %weights = load ptr, ptr %net
  %source = getelementptr i8, ptr %weights, i64 $source_offset
  %built = call i1 @build(ptr %device, ptr %id.at, ptr %source)
  br i1 %built, label %send, label %failed
send:
  %sent = call i1 @take_steps(ptr %net, ptr @setup, i64 0, i64 0, ptr %bases)
  call void @free(ptr %weights)
  store ptr null, ptr %net
  ret i1 %sent
failed:
  ret i1 false
}

; Ends a run, and leaves the device ready for the next.
define internal i1 @device_failed(ptr %device) {
  %queue.at = getelementptr %Device, ptr %device, i64 0, i32 1
  %failed.at = getelementptr %Device, ptr %device, i64 0, i32 3
  %queue = load ptr, ptr %queue.at
  %status = call i32 @clFinish(ptr %queue)
  call i1 @check(ptr %device, i32 %status, ptr @"finish a run")
  %failed = load i1, ptr %failed.at
  store i1 false, ptr %failed.at
  ret i1 %failed
}

define internal void @release_all(ptr %first, i64 %count, i64 %pitch, ptr %function) {
entry:
  br label %next
next:
  %number = phi i64 [0, %entry], [%number.next, %drop]
  %more = icmp ult i64 %number, %count
  br i1 %more, label %drop, label %exit
drop:
  %position = mul i64 %number, %pitch
  %home = getelementptr ptr, ptr %first, i64 %position
  call void @release(ptr %home, ptr %function)
  %number.next = add i64 %number, 1
  br label %next
exit:
  ret void
}

define internal void @close_device(ptr %device) {
entry:
  %opened = icmp ne ptr %device, null
  br i1 %opened, label %close, label %exit
close:
  %queue.at = getelementptr %Device, ptr %device, i64 0, i32 1
  %program.at = getelementptr %Device, ptr %device, i64 0, i32 2
  %slots = getelementptr %Device, ptr %device, i64 0, i32 4
  %kernels = getelementptr %Device, ptr %device, i64 0, i32 5
  call void @release_all(ptr %kernels, i64 $kernel_count, i64 1, ptr @clReleaseKernel)
  call void @release_all(ptr %slots, i64 $slot_count, i64 3, ptr @clReleaseMemObject)
  call void @release(ptr %program.at, ptr @clReleaseProgram)
  call void @release(ptr %queue.at, ptr @clReleaseCommandQueue)
  call void @release(ptr %device, ptr @clReleaseContext)
  call void @free(ptr %device)
  br label %exit
exit:
  ret void
}
