; Python as the host of driver.ll.
;
; A leader gives up the GIL, and takes it back once a second to let Python handle signals. If a handler raises, as that
; of Ctrl-C does, the remaining tasks are skipped and the call returns with the exception set.

%Call = type { ptr, ptr, ptr, [0 x ptr] }  ; objects: the ints of the pool, the steps and the scratch bytes, and each array
%Watch = type { ptr, i64, i1 }             ; Python's thread state, the second of the last look, cancelled

declare ptr @PyLong_AsVoidPtr(ptr)
declare ptr @PyLong_FromLongLong(i64)
declare ptr @PyThread_allocate_lock()
declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare i32 @PyErr_CheckSignals()
declare i64 @time(ptr)

define internal void @sleep_on(ptr %bell) {
  call i32 @PyThread_acquire_lock(ptr %bell, i32 1)
  ret void
}

define internal void @ring(ptr %bell) {
  call void @PyThread_release_lock(ptr %bell)
  ret void
}

define internal i1 @cancelled(ptr %watch) {
entry:
  %second.at = getelementptr %Watch, ptr %watch, i64 0, i32 1
  %flag.at = getelementptr %Watch, ptr %watch, i64 0, i32 2
  %second = load i64, ptr %second.at
  %flag = load i1, ptr %flag.at
  %now = call i64 @time(ptr null)
  %recent = icmp eq i64 %now, %second
  %settled = or i1 %flag, %recent
  br i1 %settled, label %known, label %look
known:
  ret i1 %flag
look:
  %state = load ptr, ptr %watch
  call void @PyEval_RestoreThread(ptr %state)
  %status = call i32 @PyErr_CheckSignals()
  call ptr @PyEval_SaveThread()
  %raised = icmp ne i32 %status, 0
  store i64 %now, ptr %second.at
  store i1 %raised, ptr %flag.at
  ret i1 %raised
}

; A helper's bell is a lock that it holds.
define void @help(ptr %pool, i64 %self) {
  %bell = call ptr @PyThread_allocate_lock()
  call void @sleep_on(ptr %bell)
  call void @serve(ptr %pool, i64 %self, ptr %bell)
  ret void
}

; A built-in function of Python's, which gives the fault. Base 0 is null, and base n the data of array n.
define ptr @run(ptr %module, ptr %call, i64 %count) {
entry:
  %watch = alloca %Watch
  %numbers = load [3 x ptr], ptr %call
  %pool.int = extractvalue [3 x ptr] %numbers, 0
  %steps.int = extractvalue [3 x ptr] %numbers, 1
  %stride.int = extractvalue [3 x ptr] %numbers, 2
  %pool = call ptr @PyLong_AsVoidPtr(ptr %pool.int)
  %steps = call ptr @PyLong_AsVoidPtr(ptr %steps.int)
  %stride.word = call ptr @PyLong_AsVoidPtr(ptr %stride.int)
  %stride = ptrtoint ptr %stride.word to i64
  %arrays = sub i64 %count, 3
  %slots = add i64 %arrays, $beyond_arrays
  %bases = alloca ptr, i64 %slots
  store ptr null, ptr %bases
  br label %open
open:
  %array = phi i64 [0, %entry], [%array.next, %open]
  %array.next = add i64 %array, 1
  %object.at = getelementptr %Call, ptr %call, i64 0, i32 3, i64 %array
  %object = load ptr, ptr %object.at
  %data.at = getelementptr i8, ptr %object, i64 $data_field
  %data = load ptr, ptr %data.at
  %slot = getelementptr ptr, ptr %bases, i64 %array.next
  store ptr %data, ptr %slot
  %unopened = icmp ult i64 %array.next, %arrays
  br i1 %unopened, label %open, label %begin
begin:
  %now = call i64 @time(ptr null)
  %state = call ptr @PyEval_SaveThread()
  %blank = insertvalue %Watch zeroinitializer, ptr %state, 0
  %started = insertvalue %Watch %blank, i64 %now, 1
  store %Watch %started, ptr %watch
  %fault = call i32 @run_steps(ptr %pool, ptr %steps, ptr %bases, i64 %stride, ptr %watch)
  call void @PyEval_RestoreThread(ptr %state)
  %flag.at = getelementptr %Watch, ptr %watch, i64 0, i32 2
  %raised = load i1, ptr %flag.at
  br i1 %raised, label %raise, label %answer
raise:
  ret ptr null
answer:
  %wide = sext i32 %fault to i64
  %result = call ptr @PyLong_FromLongLong(i64 %wide)
  ret ptr %result
}
