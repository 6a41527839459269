; Runs a whole model from one call, on a pool of threads.
;
; The calling thread leads: it publishes one kernel at a time, as a range of tasks for each thread. A thread works
; through its own range, which keeps it on the rows it wrote last, and then through the others'. So nobody ever waits
; for a thread that is asleep or has lost its core, only for tasks that are under way.
;
; The leader gives up the GIL, and takes it back once a second to let Python handle signals. If a handler raises, as that
; of Ctrl-C does, the remaining tasks are skipped and the call returns with the exception set.

%Seat = type { i64, i64, i64, ptr, [12 x i64] }  ; tasks left, end of the range, asleep, the lock it sleeps on
%Pool = type {
  i64, [15 x i64],                      ; 0: counts published kernels
  i64, [15 x i64],                      ; 2: tasks done
  i64, ptr, ptr, ptr, i64, [11 x i64],  ; 4: threads, 5: kernel, 6: its arguments, 7: fast memory, 8: bytes of it each
  [0 x %Seat]                           ; 10
}
%Step = type { ptr, i64, i64, [0 x { i64, i64 }] }  ; kernel, tasks, arguments, and each as a base and an offset
%Call = type { ptr, ptr, i64, i64, [0 x ptr] }      ; pool, steps, fast bytes, arrays, and each array object
%Watch = type { ptr, i64, i1 }                      ; Python's thread state, the second of the last look, cancelled

declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare i32 @PyErr_CheckSignals()
declare i32 @sched_yield()
declare i64 @time(ptr)

define internal void @skip(ptr %arguments, i64 %task, ptr %fast) {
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

; One turn of waiting. Every `period` turns, a power of two, it offers the core to any thread that has none.
define internal i64 @relax(i64 %spins, i64 %period) {
entry:
  $pause
  %spins.next = add i64 %spins, 1
  %mask = sub i64 %period, 1
  %phase = and i64 %spins.next, %mask
  %due = icmp eq i64 %phase, 0
  br i1 %due, label %yield, label %exit
yield:
  call i32 @sched_yield()
  br label %exit
exit:
  ret i64 %spins.next
}

; Only the leader has a watch.
define internal void @work(ptr %pool, i64 %self, ptr %watch) {
entry:
  %leads = icmp ne ptr %watch, null
  %threads.at = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %threads = load i64, ptr %threads.at
  br label %visit
visit:
  %turn = phi i64 [0, %entry], [%turn.next, %leave]
  %shifted = add i64 %self, %turn
  %owner = urem i64 %shifted, %threads
  %seat = getelementptr %Pool, ptr %pool, i64 0, i32 10, i64 %owner
  br label %look
look:
  %count = phi i64 [0, %visit], [%count.next, %run], [%count.next, %check], [%count.next, %cancel]
  %left = load atomic i64, ptr %seat monotonic, align 8
  %some = icmp sgt i64 %left, 0
  br i1 %some, label %claim, label %report
claim:
  %ticket = atomicrmw sub ptr %seat, i64 1 acquire
  %won = icmp sgt i64 %ticket, 0
  br i1 %won, label %run, label %report
run:  ; the leader cannot move on before this task is reported, so what it published is the task's own
  %end.at = getelementptr %Seat, ptr %seat, i64 0, i32 1
  %kernel.at = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %arguments.at = getelementptr %Pool, ptr %pool, i64 0, i32 6
  %fast.at = getelementptr %Pool, ptr %pool, i64 0, i32 7
  %stride.at = getelementptr %Pool, ptr %pool, i64 0, i32 8
  %end = load i64, ptr %end.at
  %kernel = load atomic ptr, ptr %kernel.at monotonic, align 8
  %arguments = load ptr, ptr %arguments.at
  %fast = load ptr, ptr %fast.at
  %stride = load i64, ptr %stride.at
  %task = sub i64 %end, %ticket
  %offset = mul i64 %self, %stride
  %own = getelementptr i8, ptr %fast, i64 %offset
  call void %kernel(ptr %arguments, i64 %task, ptr %own)
  %count.next = add i64 %count, 1
  br i1 %leads, label %check, label %look
check:
  %stop = call i1 @cancelled(ptr %watch)
  br i1 %stop, label %cancel, label %look
cancel:
  store atomic ptr @skip, ptr %kernel.at monotonic, align 8
  br label %look
report:
  %idle = icmp eq i64 %count, 0
  br i1 %idle, label %leave, label %tell
tell:
  %done.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  atomicrmw add ptr %done.at, i64 %count release
  br label %leave
leave:
  %turn.next = add i64 %turn, 1
  %more = icmp ult i64 %turn.next, %threads
  br i1 %more, label %visit, label %exit
exit:
  ret void
}

define void @serve(ptr %pool, i64 %self) {
entry:
  %asleep.at = getelementptr %Pool, ptr %pool, i64 0, i32 10, i64 %self, i32 2
  %lock.at = getelementptr %Pool, ptr %pool, i64 0, i32 10, i64 %self, i32 3
  %lock = load ptr, ptr %lock.at
  br label %watch
watch:
  %seen = phi i64 [0, %entry], [%now, %help], [%seen, %spin], [%seen, %sleep], [%seen, %withdraw]
  %spins = phi i64 [0, %entry], [0, %help], [%spins.next, %spin], [0, %sleep], [0, %withdraw]
  %now = load atomic i64, ptr %pool acquire, align 8
  %news = icmp ne i64 %now, %seen
  br i1 %news, label %help, label %spin
help:
  call void @work(ptr %pool, i64 %self, ptr null)
  br label %watch
spin:
  %spins.next = call i64 @relax(i64 %spins, i64 256)
  %patient = icmp ult i64 %spins, $spins
  br i1 %patient, label %watch, label %doze
doze:
  store atomic i64 1, ptr %asleep.at seq_cst, align 8
  %latest = load atomic i64, ptr %pool seq_cst, align 8
  %missed = icmp ne i64 %latest, %seen
  br i1 %missed, label %withdraw, label %sleep
withdraw:  ; if the leader saw the flag first, it has released the lock, which must then be taken
  %flag = atomicrmw xchg ptr %asleep.at, i64 0 seq_cst
  %unseen = trunc i64 %flag to i1
  br i1 %unseen, label %watch, label %sleep
sleep:
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %watch
}

define internal void @lead(ptr %pool, ptr %kernel, i64 %tasks, ptr %watch) {
entry:
  %done.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %threads.at = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %kernel.at = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %threads = load i64, ptr %threads.at
  store ptr %kernel, ptr %kernel.at
  store atomic i64 0, ptr %done.at monotonic, align 8
  br label %deal
deal:
  %owner = phi i64 [0, %entry], [%owner.next, %deal]
  %first = phi i64 [0, %entry], [%end, %deal]
  %owner.next = add i64 %owner, 1
  %scaled = mul i64 %tasks, %owner.next
  %rounded = add i64 %scaled, %threads
  %rounded.up = sub i64 %rounded, 1
  %end = udiv i64 %rounded.up, %threads
  %share = sub i64 %end, %first
  %seat = getelementptr %Pool, ptr %pool, i64 0, i32 10, i64 %owner
  %end.at = getelementptr %Seat, ptr %seat, i64 0, i32 1
  store i64 %end, ptr %end.at
  store atomic i64 %share, ptr %seat release, align 8
  %undealt = icmp ult i64 %owner.next, %threads
  br i1 %undealt, label %deal, label %publish
publish:
  atomicrmw add ptr %pool, i64 1 seq_cst
  br label %rouse
rouse:
  %helper = phi i64 [1, %publish], [%helper.next, %roused]
  %asleep.at = getelementptr %Pool, ptr %pool, i64 0, i32 10, i64 %helper, i32 2
  %asleep = load atomic i64, ptr %asleep.at seq_cst, align 8
  %maybe = trunc i64 %asleep to i1
  br i1 %maybe, label %confirm, label %roused
confirm:
  %flag = atomicrmw xchg ptr %asleep.at, i64 0 seq_cst
  %surely = trunc i64 %flag to i1
  br i1 %surely, label %wake, label %roused
wake:
  %lock.at = getelementptr %Pool, ptr %pool, i64 0, i32 10, i64 %helper, i32 3
  %lock = load ptr, ptr %lock.at
  call void @PyThread_release_lock(ptr %lock)
  br label %roused
roused:
  %helper.next = add i64 %helper, 1
  %others = icmp ult i64 %helper.next, %threads
  br i1 %others, label %rouse, label %join
join:
  call void @work(ptr %pool, i64 0, ptr %watch)
  br label %await
await:
  %spins = phi i64 [0, %join], [%spins.next, %spin]
  %done = load atomic i64, ptr %done.at acquire, align 8
  %finished = icmp eq i64 %done, %tasks
  br i1 %finished, label %exit, label %spin
spin:  ; slower to yield than a helper: the run stands still for as long as another process then keeps the core
  %spins.next = call i64 @relax(i64 %spins, i64 4096)
  br label %await
exit:
  ret void
}

; Base 0 is null, and base n the data of array n. The first array starts with the word for faults, which is returned,
; and goes on with each thread's fast memory. Without a pool the caller does all the work, and so it does if a signal
; handler has called from within the run that holds the pool.
define i32 @run(ptr %call) {
entry:
  %arguments = alloca [$arguments x ptr]
  %watch = alloca %Watch
  %steps.at = getelementptr %Call, ptr %call, i64 0, i32 1
  %stride.at = getelementptr %Call, ptr %call, i64 0, i32 2
  %arrays.at = getelementptr %Call, ptr %call, i64 0, i32 3
  %pool = load ptr, ptr %call
  %steps = load ptr, ptr %steps.at
  %stride = load i64, ptr %stride.at
  %arrays = load i64, ptr %arrays.at
  %slots = add i64 %arrays, $beyond_arrays
  %bases = alloca ptr, i64 %slots
  store ptr null, ptr %bases
  br label %open
open:
  %array = phi i64 [0, %entry], [%array.next, %open]
  %array.next = add i64 %array, 1
  %object.at = getelementptr %Call, ptr %call, i64 0, i32 4, i64 %array
  %object = load ptr, ptr %object.at
  %data.at = getelementptr i8, ptr %object, i64 $data_field
  %data = load ptr, ptr %data.at
  %slot = getelementptr ptr, ptr %bases, i64 %array.next
  store ptr %data, ptr %slot
  %unopened = icmp ult i64 %array.next, %arrays
  br i1 %unopened, label %open, label %begin
begin:
  %faults.at = getelementptr ptr, ptr %bases, i64 1
  %faults = load ptr, ptr %faults.at
  %fast = getelementptr i8, ptr %faults, i64 64
  store i32 0, ptr %faults
  %now = call i64 @time(ptr null)
  %state = call ptr @PyEval_SaveThread()
  %blank = insertvalue %Watch zeroinitializer, ptr %state, 0
  %started = insertvalue %Watch %blank, i64 %now, 1
  store %Watch %started, ptr %watch
  %pool.arguments = getelementptr %Pool, ptr %pool, i64 0, i32 6
  %offered = icmp ne ptr %pool, null
  br i1 %offered, label %ask, label %ready
ask:
  %holder = load ptr, ptr %pool.arguments
  %free = icmp eq ptr %holder, null
  br i1 %free, label %share, label %ready
share:
  %pool.fast = getelementptr %Pool, ptr %pool, i64 0, i32 7
  %pool.stride = getelementptr %Pool, ptr %pool, i64 0, i32 8
  store ptr %arguments, ptr %pool.arguments
  store ptr %fast, ptr %pool.fast
  store i64 %stride, ptr %pool.stride
  br label %ready
ready:
  %pooled = phi i1 [false, %begin], [false, %ask], [true, %share]
  br label %next
next:
  %step = phi ptr [%steps, %ready], [%following, %together], [%following, %alone], [%onward, %count.turn]
  %stopped = phi i1 [false, %ready], [%stop.together, %together], [%stop.alone, %alone], [false, %count.turn]
  %kernel = load ptr, ptr %step
  %last = icmp eq ptr %kernel, null
  %over = or i1 %last, %stopped
  br i1 %over, label %finish, label %read
read:
  %tasks.at = getelementptr %Step, ptr %step, i64 0, i32 1
  %count.at = getelementptr %Step, ptr %step, i64 0, i32 2
  %tasks = load i64, ptr %tasks.at
  %count = load i64, ptr %count.at
  %following = getelementptr %Step, ptr %step, i64 0, i32 3, i64 %count
  br label %bind
bind:
  %argument = phi i64 [0, %read], [%argument.next, %bind]
  %number.at = getelementptr %Step, ptr %step, i64 0, i32 3, i64 %argument, i32 0
  %offset.at = getelementptr %Step, ptr %step, i64 0, i32 3, i64 %argument, i32 1
  %number = load i64, ptr %number.at
  %offset = load i64, ptr %offset.at
  %base.at = getelementptr ptr, ptr %bases, i64 %number
  %base = load ptr, ptr %base.at
  %address = getelementptr i8, ptr %base, i64 %offset
  %argument.at = getelementptr ptr, ptr %arguments, i64 %argument
  store ptr %address, ptr %argument.at
  %argument.next = add i64 %argument, 1
  %unbound = icmp ult i64 %argument.next, %count
  br i1 %unbound, label %bind, label %decide
decide:
  %ends = icmp eq ptr %kernel, inttoptr (i64 1 to ptr)
  br i1 %ends, label %repeat, label %launch
repeat:  ; the end of a loop of %tasks turns: any flags that can stop it, then the base that counts, and the way back
  %turn = ptrtoint ptr %base to i64
  %flags = load ptr, ptr %arguments
  %may.stop = icmp ne ptr %flags, null
  br i1 %may.stop, label %consult, label %count.turn
consult:
  %flag.at = getelementptr i8, ptr %flags, i64 %turn
  %flag = load i8, ptr %flag.at
  %raised = icmp ne i8 %flag, 0
  br label %count.turn
count.turn:
  %willing = phi i1 [true, %repeat], [%raised, %consult]
  %turn.next = add i64 %turn, 1
  %within = icmp ult i64 %turn.next, %tasks
  %again = and i1 %within, %willing
  %turn.kept = select i1 %again, i64 %turn.next, i64 0
  store i64 %turn.kept, ptr %base.at
  %top = getelementptr i8, ptr %step, i64 %offset
  %onward = select i1 %again, ptr %top, ptr %following
  br label %next
launch:
  %several = icmp ugt i64 %tasks, 1
  %parallel = and i1 %pooled, %several
  br i1 %parallel, label %together, label %alone
together:
  call void @lead(ptr %pool, ptr %kernel, i64 %tasks, ptr %watch)
  %stop.together = call i1 @cancelled(ptr %watch)
  br label %next
alone:
  %task = phi i64 [0, %launch], [%task.next, %alone]
  call void %kernel(ptr %arguments, i64 %task, ptr %fast)
  %task.next = add i64 %task, 1
  %stop.alone = call i1 @cancelled(ptr %watch)
  %done = icmp eq i64 %task.next, %tasks
  %leave = or i1 %done, %stop.alone
  br i1 %leave, label %next, label %alone
finish:
  br i1 %pooled, label %vacate, label %exit
vacate:
  store ptr null, ptr %pool.arguments
  br label %exit
exit:
  call void @PyEval_RestoreThread(ptr %state)
  %fault = load i32, ptr %faults
  ret i32 %fault
}
