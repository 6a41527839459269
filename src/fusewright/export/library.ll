; An exported library: the functions of its header, and the host of driver.ll.
;
; All that a run does is a list of the driver's steps. @bind, which is written for each model, puts that list into a
; table for the run's sizes, after a few facts. The file for the device, cpu.ll or opencl.ll, defines @open_device,
; @device_failed and @close_device. A function that fails leaves its reason in @reason.

%Net = type {
  ptr, ptr,       ; 0: the weights, 1: the table
  ptr, i64,       ; 2: memory for the threads' scratch and the workspace, 3: its bytes
  ptr, ptr, ptr,  ; 4: the state, 5: the next one, 6: the first one
  ptr, i64, ptr,  ; 7: the pool, 8: its threads that have started, with the caller, 9: a %Helper for each
  ptr, [8 x i64]  ; 10: the device, 11: the pthread_mutex_t that a run holds
}
%Helper = type { [8 x i64], ptr, i64, i64 }       ; its bell, which is a sem_t, the pool, its number, its pthread_t
%Tensor = type { i64, i64, [$most_axes x i64] }   ; bytes, rank and extents
%Table = type { i64, i64, [$tensors x %Tensor] }  ; scratch bytes for each thread, workspace bytes; the steps follow
%Size = type { ptr, i64, i64 }                    ; the name and the range of an open size

@reason = internal thread_local global [2048 x i8] zeroinitializer
@sizes = internal constant [$size_count x %Size] [$sizes]

declare ptr @calloc(i64, i64)
declare i32 @posix_memalign(ptr, i64, i64)
declare i32 @madvise(ptr, i64, i32)
declare void @free(ptr)
declare ptr @memcpy(ptr, ptr, i64)
declare ptr @memset(ptr, i32, i64)
declare i32 @snprintf(ptr, i64, ptr, ...)
declare ptr @strerror(i32)
declare ptr @__errno_location()
declare ptr @fopen(ptr, ptr)
declare i64 @fread(ptr, i64, i64, ptr)
declare i32 @fgetc(ptr)
declare i32 @fclose(ptr)
declare i32 @sem_init(ptr, i32, i32)
declare i32 @sem_wait(ptr)
declare i32 @sem_post(ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(i64, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i64 @llvm.smin.i64(i64, i64)
declare i64 @llvm.smax.i64(i64, i64)

; ---- Errors and memory

; The format takes the text first, and then the numbers. It gives false, for the caller to return.
define internal i1 @fail(ptr %format, ptr %text, i64 %a, i64 %b, i64 %c) {
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr @reason, i64 2048, ptr %format, ptr %text, i64 %a, i64 %b, i64 %c)
  ret i1 false
}

define internal i1 @refuse(ptr %text) {
  %no = call i1 @fail(ptr @"%s", ptr %text, i64 0, i64 0, i64 0)
  ret i1 %no
}

define ptr @error() {
  ret ptr @reason
}

; Replaces the memory at %home. As in a run from Python, it starts on a line, and on a huge page if it fills one.
define internal i1 @allocate(ptr %home, i64 %bytes) {
entry:
  %old = load ptr, ptr %home
  call void @free(ptr %old)
  store ptr null, ptr %home
  %large = icmp uge i64 %bytes, 2097152
  %alignment = select i1 %large, i64 2097152, i64 128
  %status = call i32 @posix_memalign(ptr %home, i64 %alignment, i64 %bytes)
  %granted = icmp eq i32 %status, 0
  br i1 %granted, label %consider, label %full
consider:
  br i1 %large, label %advise, label %exit
advise:
  %memory = load ptr, ptr %home
  call i32 @madvise(ptr %memory, i64 %bytes, i32 14)  ; MADV_HUGEPAGE
  br label %exit
exit:
  ret i1 true
full:
  %no = call i1 @fail(ptr @"%sthere is no room for %lu bytes", ptr @"", i64 %bytes, i64 0, i64 0)
  ret i1 %no
}

define internal i1 @allocate_zeros(ptr %home, i64 %bytes) {
entry:
  %granted = call i1 @allocate(ptr %home, i64 %bytes)
  br i1 %granted, label %clear, label %exit
clear:
  %memory = load ptr, ptr %home
  call ptr @memset(ptr %memory, i32 0, i64 %bytes)
  br label %exit
exit:
  ret i1 %granted
}

; ---- Threads

define internal void @sleep_on(ptr %bell) {
entry:
  br label %wait
wait:
  %status = call i32 @sem_wait(ptr %bell)
  %interrupted = icmp ne i32 %status, 0
  br i1 %interrupted, label %wait, label %exit
exit:
  ret void
}

define internal void @ring(ptr %bell) {
  call i32 @sem_post(ptr %bell)
  ret void
}

define internal i1 @cancelled(ptr %watch) {
  ret i1 false
}

define internal ptr @help(ptr %helper) {
  %fields = load %Helper, ptr %helper
  %pool = extractvalue %Helper %fields, 1
  %self = extractvalue %Helper %fields, 2
  call void @serve(ptr %pool, i64 %self, ptr %helper)
  ret ptr null
}

; Where the system grants fewer threads, those there are take all the tasks.
define internal i1 @start_pool(ptr %net, i64 %threads) {
entry:
  %pool.at = getelementptr %Net, ptr %net, i64 0, i32 7
  %started.at = getelementptr %Net, ptr %net, i64 0, i32 8
  %helpers.at = getelementptr %Net, ptr %net, i64 0, i32 9
  %pool.bytes = call i64 @pool_bytes(i64 %threads)
  %helpers.bytes = mul i64 %threads, ptrtoint (ptr getelementptr (%Helper, ptr null, i64 1) to i64)
  %has.pool = call i1 @allocate_zeros(ptr %pool.at, i64 %pool.bytes)
  %has.helpers = call i1 @allocate(ptr %helpers.at, i64 %helpers.bytes)
  %granted = and i1 %has.pool, %has.helpers
  br i1 %granted, label %open, label %exit
open:
  %pool = load ptr, ptr %pool.at
  %helpers = load ptr, ptr %helpers.at
  call void @open_pool(ptr %pool, i64 %threads)
  br label %next
next:
  %self = phi i64 [1, %open], [%self.next, %start]
  store i64 %self, ptr %started.at
  %more = icmp ult i64 %self, %threads
  br i1 %more, label %start, label %exit
start:
  %helper = getelementptr %Helper, ptr %helpers, i64 %self
  %own.pool = getelementptr %Helper, ptr %helper, i64 0, i32 1
  %own.number = getelementptr %Helper, ptr %helper, i64 0, i32 2
  %thread.at = getelementptr %Helper, ptr %helper, i64 0, i32 3
  store ptr %pool, ptr %own.pool
  store i64 %self, ptr %own.number
  call i32 @sem_init(ptr %helper, i32 0, i32 0)
  %status = call i32 @pthread_create(ptr %thread.at, ptr null, ptr @help, ptr %helper)
  %self.next = add i64 %self, 1
  %running = icmp eq i32 %status, 0
  br i1 %running, label %next, label %exit
exit:
  ret i1 %granted
}

; ---- The weights

; The file is copied, not mapped, so nothing that happens to it later matters.
define internal i1 @read_weights(ptr %net, ptr %path) {
entry:
  %named = icmp ne ptr %path, null
  br i1 %named, label %open, label %unnamed
unnamed:
  call i1 @refuse(ptr @"the path of the weights is NULL")
  ret i1 false
open:
  %file = call ptr @fopen(ptr %path, ptr @"rb")
  %opened = icmp ne ptr %file, null
  br i1 %opened, label %reserve, label %missing
missing:
  %errno.at = call ptr @__errno_location()
  %errno = load i32, ptr %errno.at
  %cause = call ptr @strerror(i32 %errno)
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr @reason, i64 2048, ptr @"cannot read %s: %s", ptr %path, ptr %cause)
  ret i1 false
reserve:
  %granted = call i1 @allocate(ptr %net, i64 $weight_bytes)
  %weights = load ptr, ptr %net
  br i1 %granted, label %read, label %close
read:
  %count = call i64 @fread(ptr %weights, i64 1, i64 $weight_bytes, ptr %file)
  %beyond = call i32 @fgetc(ptr %file)
  %filled = icmp eq i64 %count, $weight_bytes
  %ended = icmp slt i32 %beyond, 0
  %fits = and i1 %filled, %ended
  br i1 %fits, label %sum, label %misfit
misfit:
  call i1 @fail(ptr @"%s is cut short or is from another export: it should have %ld bytes", ptr %path, i64 $weight_bytes, i64 0, i64 0)
  br label %close
sum:  ; Fletcher's checksum, of words of 64 bits
  %position = phi i64 [0, %read], [%position.next, %sum]
  %plain = phi i64 [0, %read], [%plain.next, %sum]
  %weighted = phi i64 [0, %read], [%weighted.next, %sum]
  %word.at = getelementptr i8, ptr %weights, i64 %position
  %word = load i64, ptr %word.at
  %plain.next = add i64 %plain, %word
  %weighted.next = add i64 %weighted, %plain.next
  %position.next = add i64 %position, 8
  %more = icmp ult i64 %position.next, $weight_bytes
  br i1 %more, label %sum, label %compare
compare:
  %same.plain = icmp eq i64 %plain.next, $plain_sum
  %same.weighted = icmp eq i64 %weighted.next, $weighted_sum
  %same = and i1 %same.plain, %same.weighted
  br i1 %same, label %close, label %mismatch
mismatch:
  call i1 @fail(ptr @"%s is damaged or is from another export: its checksum differs", ptr %path, i64 0, i64 0, i64 0)
  br label %close
close:
  %good = phi i1 [false, %reserve], [false, %misfit], [true, %compare], [false, %mismatch]
  call i32 @fclose(ptr %file)
  ret i1 %good
}

; ---- Sizes

; The arithmetic of @bind. A result that does not fit sets the flag.
define internal i64 @plus(i64 %a, i64 %b, ptr %flag) {
  %outcome = call { i64, i1 } @llvm.sadd.with.overflow.i64(i64 %a, i64 %b)
  %result = call i64 @noted({ i64, i1 } %outcome, ptr %flag)
  ret i64 %result
}

define internal i64 @times(i64 %a, i64 %b, ptr %flag) {
  %outcome = call { i64, i1 } @llvm.smul.with.overflow.i64(i64 %a, i64 %b)
  %result = call i64 @noted({ i64, i1 } %outcome, ptr %flag)
  ret i64 %result
}

define internal i64 @noted({ i64, i1 } %outcome, ptr %flag) {
  %result = extractvalue { i64, i1 } %outcome, 0
  %overflows = extractvalue { i64, i1 } %outcome, 1
  %before = load i1, ptr %flag
  %after = or i1 %before, %overflows
  store i1 %after, ptr %flag
  ret i64 %result
}

; It rounds down. As in kernels, a divisor of 0 counts as 1; only an empty tensor's extent makes one.
define internal i64 @quotient(i64 %a, i64 %b, ptr %flag) {
  %divisor = call i64 @llvm.smax.i64(i64 %b, i64 1)
  %truncated = sdiv i64 %a, %divisor
  %rest = srem i64 %a, %divisor
  %borrow = ashr i64 %rest, 63
  %result = add i64 %truncated, %borrow
  ret i64 %result
}

define internal i64 @least(i64 %a, i64 %b, ptr %flag) {
  %result = call i64 @llvm.smin.i64(i64 %a, i64 %b)
  ret i64 %result
}

define internal i64 @greatest(i64 %a, i64 %b, ptr %flag) {
  %result = call i64 @llvm.smax.i64(i64 %a, i64 %b)
  ret i64 %result
}

define internal i1 @fill_table(ptr %sizes, ptr %table) {
entry:
  %needed = icmp ne i64 $size_count, 0
  %absent = icmp eq ptr %sizes, null
  %lacking = and i1 %needed, %absent
  br i1 %lacking, label %unsized, label %next
unsized:
  call i1 @refuse(ptr @"sizes is NULL, but the model has open sizes")
  ret i1 false
next:
  %number = phi i64 [0, %entry], [%number.next, %check]
  %more = icmp ult i64 %number, $size_count
  br i1 %more, label %check, label %bind
check:
  %size.at = getelementptr i64, ptr %sizes, i64 %number
  %range.at = getelementptr %Size, ptr @sizes, i64 %number
  %size = load i64, ptr %size.at
  %range = load %Size, ptr %range.at
  %least = extractvalue %Size %range, 1
  %greatest = extractvalue %Size %range, 2
  %below = icmp slt i64 %size, %least
  %above = icmp sgt i64 %size, %greatest
  %outside = or i1 %below, %above
  %number.next = add i64 %number, 1
  br i1 %outside, label %refused, label %next
refused:
  %name = extractvalue %Size %range, 0
  call i1 @fail(ptr @"size '%s' is %ld, but its range is %ld to %ld", ptr %name, i64 %size, i64 %least, i64 %greatest)
  ret i1 false
bind:
  %bound = call i1 @bind(ptr %sizes, ptr %table)
  br i1 %bound, label %exit, label %unserved
unserved:
  call i1 @refuse(ptr @"the model does not work out for these sizes, or they are too large")
  br label %exit
exit:
  ret i1 %bound
}

; The bytes of tensor %first + %index, which is one of %count, or -1. Its extents go to %shape, unless that is null.
define internal i64 @describe(ptr %table, i64 %first, i32 %count, i32 %index, ptr %shape) {
entry:
  %number = sext i32 %index to i64
  %exists = icmp ult i32 %index, %count
  br i1 %exists, label %find, label %refused
refused:
  call i1 @fail(ptr @"%sthere is no tensor number %ld", ptr @"", i64 %number, i64 0, i64 0)
  ret i64 -1
find:
  %position = add i64 %first, %number
  %tensor = getelementptr %Table, ptr %table, i64 0, i32 2, i64 %position
  %wanted = icmp ne ptr %shape, null
  br i1 %wanted, label %copy, label %exit
copy:
  %rank.at = getelementptr %Tensor, ptr %tensor, i64 0, i32 1
  %extents = getelementptr %Tensor, ptr %tensor, i64 0, i32 2
  %rank = load i64, ptr %rank.at
  %length = mul i64 %rank, 8
  call ptr @memcpy(ptr %shape, ptr %extents, i64 %length)
  br label %exit
exit:
  %bytes = load i64, ptr %tensor
  ret i64 %bytes
}

define internal i64 @describe_at(ptr %sizes, i64 %first, i32 %count, i32 %index, ptr %shape) {
entry:
  %table.at = alloca ptr
  store ptr null, ptr %table.at
  %granted = call i1 @allocate(ptr %table.at, i64 $table_bytes)
  %table = load ptr, ptr %table.at
  br i1 %granted, label %fill, label %exit
fill:
  %filled = call i1 @fill_table(ptr %sizes, ptr %table)
  br i1 %filled, label %look, label %exit
look:
  %bytes = call i64 @describe(ptr %table, i64 %first, i32 %count, i32 %index, ptr %shape)
  br label %exit
exit:
  %result = phi i64 [-1, %entry], [-1, %fill], [%bytes, %look]
  call void @free(ptr %table)
  ret i64 %result
}

define i64 @input_shape(ptr %sizes, i32 %index, ptr %shape) {
  %bytes = call i64 @describe_at(ptr %sizes, i64 0, i32 $inputs, i32 %index, ptr %shape)
  ret i64 %bytes
}

define i64 @output_shape(ptr %sizes, i32 %index, ptr %shape) {
  %bytes = call i64 @describe_at(ptr %sizes, i64 $inputs, i32 $outputs, i32 %index, ptr %shape)
  ret i64 %bytes
}

define i64 @result_shape(ptr %net, i32 %index, ptr %shape) {
  %table.at = getelementptr %Net, ptr %net, i64 0, i32 1
  %table = load ptr, ptr %table.at
  %bytes = call i64 @describe(ptr %table, i64 $inputs, i32 $outputs, i32 %index, ptr %shape)
  ret i64 %bytes
}

; ---- Steps that deliver outputs. Like kernels, they are given their arguments in memory.

define internal void @copy(ptr %arguments, i64 %task, ptr %scratch) {
  %all = load { ptr, ptr, i64 }, ptr %arguments
  %target = extractvalue { ptr, ptr, i64 } %all, 0
  %source = extractvalue { ptr, ptr, i64 } %all, 1
  %bytes = extractvalue { ptr, ptr, i64 } %all, 2
  call ptr @memcpy(ptr %target, ptr %source, i64 %bytes)
  ret void
}

; Copies the first few items of each row, and corrects the output's %Tensor.
%Trim = type { ptr, ptr, ptr, ptr, i64, i64, i64 }  ; target, source, count, its %Tensor, the axis, rows, bytes of an item
define internal void @trim(ptr %arguments, i64 %task, ptr %scratch) {
entry:
  %all = load %Trim, ptr %arguments
  %target = extractvalue %Trim %all, 0
  %source = extractvalue %Trim %all, 1
  %count.at = extractvalue %Trim %all, 2
  %tensor = extractvalue %Trim %all, 3
  %axis = extractvalue %Trim %all, 4
  %rows = extractvalue %Trim %all, 5
  %item = extractvalue %Trim %all, 6
  %extent.at = getelementptr %Tensor, ptr %tensor, i64 0, i32 2, i64 %axis
  %room = load i64, ptr %extent.at
  %low.half = load i32, ptr %count.at
  %found = zext i32 %low.half to i64
  %count = call i64 @llvm.smin.i64(i64 %found, i64 %room)
  %kept = mul i64 %count, %item
  %pitch = mul i64 %room, %item
  %bytes = mul i64 %rows, %kept
  store i64 %count, ptr %extent.at
  store i64 %bytes, ptr %tensor
  br label %next
next:
  %written = phi i64 [0, %entry], [%written.next, %row]
  %read = phi i64 [0, %entry], [%read.next, %row]
  %more = icmp ult i64 %written, %bytes
  br i1 %more, label %row, label %exit
row:
  %to = getelementptr i8, ptr %target, i64 %written
  %from = getelementptr i8, ptr %source, i64 %read
  call ptr @memcpy(ptr %to, ptr %from, i64 %kept)
  %written.next = add i64 %written, %kept
  %read.next = add i64 %read, %pitch
  br label %next
exit:
  ret void
}

; ---- Running

; The first bases are those of `Base` in tables.py. The caller's inputs and outputs follow, and then the loops' iterations.
define internal i1 @take_steps(ptr %net, ptr %steps, i64 %stride, i64 %workspace.bytes, ptr %bases) {
entry:
  %fields = load %Net, ptr %net
  %threads = extractvalue %Net %fields, 8
  %scratch.bytes = mul i64 %threads, %stride
  %private.bytes = add i64 %scratch.bytes, 64
  %bytes = add i64 %private.bytes, %workspace.bytes
  %block.at = getelementptr %Net, ptr %net, i64 0, i32 2
  %room.at = getelementptr %Net, ptr %net, i64 0, i32 3
  %room = load i64, ptr %room.at
  %enough = icmp ule i64 %bytes, %room
  br i1 %enough, label %start, label %grow
grow:
  %granted = call i1 @allocate(ptr %block.at, i64 %bytes)
  %new.room = select i1 %granted, i64 %bytes, i64 0
  store i64 %new.room, ptr %room.at
  br i1 %granted, label %start, label %failed
start:
  %block = load ptr, ptr %block.at
  %workspace = getelementptr i8, ptr %block, i64 %private.bytes
  %weights = extractvalue %Net %fields, 0
  %table = extractvalue %Net %fields, 1
  %state = extractvalue %Net %fields, 4
  %next.state = extractvalue %Net %fields, 5
  %device = extractvalue %Net %fields, 10
  %b1 = insertvalue [8 x ptr] zeroinitializer, ptr %block, 1
  %b2 = insertvalue [8 x ptr] %b1, ptr %workspace, 2
  %b3 = insertvalue [8 x ptr] %b2, ptr %weights, 3
  %b4 = insertvalue [8 x ptr] %b3, ptr %state, 4
  %b5 = insertvalue [8 x ptr] %b4, ptr %next.state, 5
  %b6 = insertvalue [8 x ptr] %b5, ptr %table, 6
  %b7 = insertvalue [8 x ptr] %b6, ptr %device, 7
  store [8 x ptr] %b7, ptr %bases
  %own.pool = extractvalue %Net %fields, 7
  %several = icmp ugt i64 %threads, 1
  %pool = select i1 %several, ptr %own.pool, ptr null
  %fault = call i32 @run_steps(ptr %pool, ptr %steps, ptr %bases, i64 %stride, ptr null)
  %broken = call i1 @device_failed(ptr %device)
  br i1 %broken, label %failed, label %judge
judge:
  %clean = icmp eq i32 %fault, 0
  br i1 %clean, label %exit, label %faulted
faulted:
  %message = call ptr @fault_message(i32 %fault)
  call i1 @refuse(ptr %message)
  br label %failed
failed:
  ret i1 false
exit:
  ret i1 true
}

; Puts the addresses of some of the caller's arrays among the bases. Only an empty one may be null.
define internal i1 @take_arrays(ptr %table, ptr %bases, i64 %first, i64 %count, ptr %arrays, ptr %kind) {
entry:
  %listed = icmp ne ptr %arrays, null
  br label %next
next:
  %number = phi i64 [0, %entry], [%number.next, %check]
  %more = icmp ult i64 %number, %count
  br i1 %more, label %look, label %exit
look:
  br i1 %listed, label %check, label %refused
check:
  %position = add i64 %first, %number
  %array.at = getelementptr ptr, ptr %arrays, i64 %number
  %base.at = getelementptr [8 x ptr], ptr %bases, i64 1, i64 %position
  %bytes.at = getelementptr %Table, ptr %table, i64 0, i32 2, i64 %position
  %array = load ptr, ptr %array.at
  %bytes = load i64, ptr %bytes.at
  store ptr %array, ptr %base.at
  %given = icmp ne ptr %array, null
  %empty = icmp eq i64 %bytes, 0
  %good = or i1 %given, %empty
  %number.next = add i64 %number, 1
  br i1 %good, label %next, label %refused
refused:
  call i1 @fail(ptr @"%s %ld is NULL", ptr %kind, i64 %number, i64 0, i64 0)
  ret i1 false
exit:
  ret i1 true
}

define i32 @run(ptr %net, ptr %sizes, ptr %inputs, ptr %outputs) {
entry:
  %bases = alloca [$bases x ptr]
  %opened = icmp ne ptr %net, null
  br i1 %opened, label %fill, label %unopened
unopened:
  call i1 @refuse(ptr @"the model is NULL")
  ret i32 1
fill:
  %lock = getelementptr %Net, ptr %net, i64 0, i32 11
  call i32 @pthread_mutex_lock(ptr %lock)
  %table.at = getelementptr %Net, ptr %net, i64 0, i32 1
  %table = load ptr, ptr %table.at
  %filled = call i1 @fill_table(ptr %sizes, ptr %table)
  br i1 %filled, label %take.inputs, label %exit
take.inputs:
  %has.inputs = call i1 @take_arrays(ptr %table, ptr %bases, i64 0, i64 $inputs, ptr %inputs, ptr @"input")
  br i1 %has.inputs, label %take.outputs, label %exit
take.outputs:
  %has.outputs = call i1 @take_arrays(ptr %table, ptr %bases, i64 $inputs, i64 $outputs, ptr %outputs, ptr @"output")
  br i1 %has.outputs, label %work, label %exit
work:
  %workspace.at = getelementptr %Table, ptr %table, i64 0, i32 1
  %steps = getelementptr %Table, ptr %table, i64 1
  %stride = load i64, ptr %table
  %workspace.bytes = load i64, ptr %workspace.at
  %done = call i1 @take_steps(ptr %net, ptr %steps, i64 %stride, i64 %workspace.bytes, ptr %bases)
  br i1 %done, label %advance, label %exit
advance:  ; only now, so that a run that fails leaves the state as it was
  %state.at = getelementptr %Net, ptr %net, i64 0, i32 4
  %next.at = getelementptr %Net, ptr %net, i64 0, i32 5
  %state = load ptr, ptr %state.at
  %next = load ptr, ptr %next.at
  store ptr %next, ptr %state.at
  store ptr %state, ptr %next.at
  br label %exit
exit:
  %status = phi i32 [1, %fill], [1, %take.inputs], [1, %take.outputs], [1, %work], [0, %advance]
  call i32 @pthread_mutex_unlock(ptr %lock)
  ret i32 %status
}

define void @reset(ptr %net) {
  %lock = getelementptr %Net, ptr %net, i64 0, i32 11
  call i32 @pthread_mutex_lock(ptr %lock)
  %fields = load %Net, ptr %net
  %state = extractvalue %Net %fields, 4
  %first = extractvalue %Net %fields, 6
  call ptr @memcpy(ptr %state, ptr %first, i64 $state_bytes)
  call i32 @pthread_mutex_unlock(ptr %lock)
  ret void
}

; The first state lies in the weights, after the line that they open with.
define internal i1 @furnish(ptr %net) {
entry:
  %table.at = getelementptr %Net, ptr %net, i64 0, i32 1
  %state.at = getelementptr %Net, ptr %net, i64 0, i32 4
  %next.at = getelementptr %Net, ptr %net, i64 0, i32 5
  %first.at = getelementptr %Net, ptr %net, i64 0, i32 6
  %has.table = call i1 @allocate_zeros(ptr %table.at, i64 $table_bytes)
  %has.state = call i1 @allocate(ptr %state.at, i64 $state_bytes)
  %has.next = call i1 @allocate(ptr %next.at, i64 $state_bytes)
  %has.first = call i1 @allocate(ptr %first.at, i64 $state_bytes)
  %has.two = and i1 %has.table, %has.state
  %has.three = and i1 %has.two, %has.next
  %granted = and i1 %has.three, %has.first
  br i1 %granted, label %copy, label %exit
copy:
  %weights = load ptr, ptr %net
  %stored = getelementptr i8, ptr %weights, i64 64
  %first = load ptr, ptr %first.at
  call ptr @memcpy(ptr %first, ptr %stored, i64 $state_bytes)
  call void @reset(ptr %net)
  br label %exit
exit:
  ret i1 %granted
}

define ptr @open(ptr %path, i32 %threads) {
entry:
  %count = sext i32 %threads to i64
  %sensible = icmp ule i64 %count, 1024
  br i1 %sensible, label %create, label %senseless
senseless:
  call i1 @fail(ptr @"%sthreads is %ld; it must be from 0 to 1024", ptr @"", i64 %count, i64 0, i64 0)
  ret ptr null
create:
  %net.at = alloca ptr
  store ptr null, ptr %net.at
  %created = call i1 @allocate_zeros(ptr %net.at, i64 ptrtoint (ptr getelementptr (%Net, ptr null, i64 1) to i64))
  %net = load ptr, ptr %net.at
  br i1 %created, label %read, label %failed
read:
  %lock = getelementptr %Net, ptr %net, i64 0, i32 11
  call i32 @pthread_mutex_init(ptr %lock, ptr null)
  %has.weights = call i1 @read_weights(ptr %net, ptr %path)
  br i1 %has.weights, label %furnish, label %failed
furnish:
  %furnished = call i1 @furnish(ptr %net)
  br i1 %furnished, label %start, label %failed
start:
  %started = call i1 @open_device(ptr %net, i64 %count)
  br i1 %started, label %exit, label %failed
failed:
  call void @close(ptr %net)
  ret ptr null
exit:
  ret ptr %net
}

define void @close(ptr %net) {
entry:
  %opened = icmp ne ptr %net, null
  br i1 %opened, label %look, label %exit
look:
  %fields = load %Net, ptr %net
  %pool = extractvalue %Net %fields, 7
  %started = extractvalue %Net %fields, 8
  %helpers = extractvalue %Net %fields, 9
  %helped = icmp ugt i64 %started, 1
  br i1 %helped, label %dismiss, label %release
dismiss:
  call void @close_pool(ptr %pool)
  br label %join
join:
  %helper = phi i64 [1, %dismiss], [%helper.next, %join]
  %thread.at = getelementptr %Helper, ptr %helpers, i64 %helper, i32 3
  %thread = load i64, ptr %thread.at
  call i32 @pthread_join(i64 %thread, ptr null)
  %helper.next = add i64 %helper, 1
  %more = icmp ult i64 %helper.next, %started
  br i1 %more, label %join, label %release
release:
  %weights = extractvalue %Net %fields, 0
  %table = extractvalue %Net %fields, 1
  %block = extractvalue %Net %fields, 2
  %state = extractvalue %Net %fields, 4
  %next = extractvalue %Net %fields, 5
  %first = extractvalue %Net %fields, 6
  %device = extractvalue %Net %fields, 10
  call void @close_device(ptr %device)
  call void @free(ptr %weights)
  call void @free(ptr %table)
  call void @free(ptr %block)
  call void @free(ptr %state)
  call void @free(ptr %next)
  call void @free(ptr %first)
  call void @free(ptr %pool)
  call void @free(ptr %helpers)
  call void @free(ptr %net)
  br label %exit
exit:
  ret void
}
