; Runs a whole model from one call, on a pool of threads.
;
; The calling thread leads its run. It takes one of the pool's boards, and publishes one kernel at a time there, as a
; range of tasks for each thread. A thread works through its own range, which keeps it on the rows it wrote last, and
; then through the others'. So nobody ever waits for a thread that is asleep or has lost its core, only for tasks that
; are under way.
;
; Runs do not wait for one another. The helpers are shared out evenly among them, anew between any two tasks, and for
; each further leader one helper sleeps, so that there are no more threads at work than the pool is meant to have.
;
; This file is joined to one for its host, Python or an exported library, which defines these:
;   void @sleep_on(ptr bell)     returns once the bell has been rung, before or after the call
;   void @ring(ptr bell)
;   i1 @cancelled(ptr watch)     says whether the remaining tasks are to be skipped

; Each record takes lines of 128 bytes to itself. After the pool's header lie a bed for each thread, and 64 boards.
%Line = type [16 x i64]
%Pool = type {
  i64, [15 x i64],            ; 0: counts the news, which are kernels and changes of the next field
  i64, i64, i64, [13 x i64],  ; 2: a bit for each board that is taken, 3: threads, 4: whether the helpers are to leave
  [0 x %Bed]                  ; 6
}
%Bed = type { i64, ptr, [14 x i64] }  ; asleep, and the bell that wakes it
%Board = type {
  i64, [15 x i64],                 ; 0: tasks done
  ptr, ptr, ptr, i64, [12 x i64],  ; 2: kernel, 3: its arguments, 4: the threads' scratch memory, 5: bytes of it each
  [0 x %Seat]                      ; 7
}
%Seat = type { i64, i64, [14 x i64] }             ; tasks left, and the end of the range
%Step = type { ptr, i64, i64, [0 x { i64, i64 }] }  ; kernel, tasks, arguments, and each as a base and an offset

declare i32 @sched_yield()
declare i64 @llvm.ctpop.i64(i64)
declare i64 @llvm.cttz.i64(i64, i1)
declare i64 @llvm.umax.i64(i64, i64)

; A pool starts as this many zero bytes, on a line of their own, which are then given to @open_pool.
define i64 @pool_bytes(i64 %threads) {
  %lines.each = add i64 %threads, 2
  %bytes = mul i64 %lines.each, 8320  ; 65 times a line: the header with the beds is as long as a board
  ret i64 %bytes
}

define void @open_pool(ptr %pool, i64 %threads) {
  %threads.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  store i64 %threads, ptr %threads.at
  ret void
}

; Makes every call of @serve return. No run may be under way.
define void @close_pool(ptr %pool) {
  %closing.at = getelementptr %Pool, ptr %pool, i64 0, i32 4
  store atomic i64 1, ptr %closing.at seq_cst, align 8
  call void @announce(ptr %pool)
  ret void
}

define internal ptr @board(ptr %pool, i64 %boards) {  ; the first of a set of them
  %number = call i64 @llvm.cttz.i64(i64 %boards, i1 true)
  %threads.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %threads = load i64, ptr %threads.at
  %lines.each = add i64 %threads, 2
  %position = add i64 %number, 1
  %line = mul i64 %position, %lines.each
  %board = getelementptr %Line, ptr %pool, i64 %line
  ret ptr %board
}

; The helpers from 1 to this one may work beside the leaders of these boards.
define internal i64 @last_helper(ptr %pool, i64 %taken) {
  %threads.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %threads = load i64, ptr %threads.at
  %runs = call i64 @llvm.ctpop.i64(i64 %taken)
  %leaders = call i64 @llvm.umax.i64(i64 %runs, i64 1)
  %last = sub i64 %threads, %leaders
  ret i64 %last
}

define internal void @skip(ptr %arguments, i64 %task, ptr %scratch) {
  ret void
}

; One round of waiting. Every `period` rounds, a power of two, it offers the core to any thread that has none.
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

; The leader is thread 0. A helper leaves as soon as the boards that are taken are no longer those it was assigned by.
define internal void @work(ptr %pool, ptr %board, i64 %self, i64 %taken, ptr %watch) {
entry:
  %leads = icmp eq i64 %self, 0
  %taken.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %threads.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %threads = load i64, ptr %threads.at
  br label %visit
visit:
  %iteration = phi i64 [0, %entry], [%iteration.next, %leave]
  %shifted = add i64 %self, %iteration
  %owner = urem i64 %shifted, %threads
  %seat = getelementptr %Board, ptr %board, i64 0, i32 7, i64 %owner
  br label %look
look:
  %count = phi i64 [0, %visit], [%count.next, %reconsider], [%count.next, %check], [%count.next, %cancel]
  %left = load atomic i64, ptr %seat monotonic, align 8
  %some = icmp sgt i64 %left, 0
  br i1 %some, label %claim, label %report
claim:
  %ticket = atomicrmw sub ptr %seat, i64 1 acquire
  %won = icmp sgt i64 %ticket, 0
  br i1 %won, label %run, label %report
run:  ; the leader cannot move on before this task is reported, so what it published is the task's own
  %end.at = getelementptr %Seat, ptr %seat, i64 0, i32 1
  %kernel.at = getelementptr %Board, ptr %board, i64 0, i32 2
  %arguments.at = getelementptr %Board, ptr %board, i64 0, i32 3
  %scratch.at = getelementptr %Board, ptr %board, i64 0, i32 4
  %stride.at = getelementptr %Board, ptr %board, i64 0, i32 5
  %end = load i64, ptr %end.at
  %kernel = load atomic ptr, ptr %kernel.at monotonic, align 8
  %arguments = load ptr, ptr %arguments.at
  %scratch = load ptr, ptr %scratch.at
  %stride = load i64, ptr %stride.at
  %task = sub i64 %end, %ticket
  %offset = mul i64 %self, %stride
  %own = getelementptr i8, ptr %scratch, i64 %offset
  call void %kernel(ptr %arguments, i64 %task, ptr %own)
  %count.next = add i64 %count, 1
  br i1 %leads, label %check, label %reconsider
reconsider:
  %taken.now = load atomic i64, ptr %taken.at monotonic, align 8
  %same = icmp eq i64 %taken.now, %taken
  br i1 %same, label %look, label %report
check:
  %stop = call i1 @cancelled(ptr %watch)
  br i1 %stop, label %cancel, label %look
cancel:
  store atomic ptr @skip, ptr %kernel.at monotonic, align 8
  br label %look
report:
  %done = phi i64 [%count, %look], [%count, %claim], [%count.next, %reconsider]
  %stays = phi i1 [true, %look], [true, %claim], [false, %reconsider]
  %idle = icmp eq i64 %done, 0
  br i1 %idle, label %leave, label %tell
tell:
  atomicrmw add ptr %board, i64 %done release
  br label %leave
leave:
  %iteration.next = add i64 %iteration, 1
  %unvisited = icmp ult i64 %iteration.next, %threads
  %more = and i1 %unvisited, %stays
  br i1 %more, label %visit, label %exit
exit:
  ret void
}

; The life of helper number %self.
define void @serve(ptr %pool, i64 %self, ptr %bell) {
entry:
  %taken.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %closing.at = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %asleep.at = getelementptr %Pool, ptr %pool, i64 0, i32 6, i64 %self, i32 0
  %bell.at = getelementptr %Pool, ptr %pool, i64 0, i32 6, i64 %self, i32 1
  store ptr %bell, ptr %bell.at
  br label %watch
watch:
  %seen = phi i64 [0, %entry], [%now, %assign], [%now, %help], [%seen, %spin], [%now, %sleep], [%now, %withdraw]
  %spins = phi i64 [0, %entry], [0, %assign], [0, %help], [%spins.next, %spin], [0, %sleep], [0, %withdraw]
  %now = load atomic i64, ptr %pool acquire, align 8
  %news = icmp ne i64 %now, %seen
  br i1 %news, label %read, label %spin
read:
  %closing = load atomic i64, ptr %closing.at monotonic, align 8
  %over = trunc i64 %closing to i1
  br i1 %over, label %exit, label %count
count:
  %taken = load atomic i64, ptr %taken.at monotonic, align 8
  %last = call i64 @last_helper(ptr %pool, i64 %taken)
  %needed = icmp sle i64 %self, %last
  br i1 %needed, label %assign, label %doze
assign:
  %runs = call i64 @llvm.ctpop.i64(i64 %taken)
  %any = icmp ne i64 %runs, 0
  br i1 %any, label %choose, label %watch
choose:
  %choice = urem i64 %self, %runs
  br label %pass
pass:  ; over the first %choice boards that are taken
  %passed = phi i64 [0, %choose], [%passed.next, %pass]
  %boards = phi i64 [%taken, %choose], [%boards.next, %pass]
  %below = sub i64 %boards, 1
  %boards.next = and i64 %boards, %below
  %passed.next = add i64 %passed, 1
  %there = icmp eq i64 %passed, %choice
  br i1 %there, label %help, label %pass
help:
  %board = call ptr @board(ptr %pool, i64 %boards)
  call void @work(ptr %pool, ptr %board, i64 %self, i64 %taken, ptr null)
  br label %watch
spin:
  %spins.next = call i64 @relax(i64 %spins, i64 256)
  %patient = icmp ult i64 %spins, $spins
  br i1 %patient, label %watch, label %doze
doze:
  store atomic i64 1, ptr %asleep.at seq_cst, align 8
  %latest = load atomic i64, ptr %pool seq_cst, align 8
  %missed = icmp ne i64 %latest, %now
  br i1 %missed, label %withdraw, label %sleep
withdraw:  ; if a leader saw the flag first, it has rung the bell, which must then be heard
  %flag = atomicrmw xchg ptr %asleep.at, i64 0 seq_cst
  %unseen = trunc i64 %flag to i1
  br i1 %unseen, label %watch, label %sleep
sleep:
  call void @sleep_on(ptr %bell)
  br label %watch
exit:
  ret void
}

; Counts a piece of news, and wakes the helpers that may work.
define internal void @announce(ptr %pool) {
entry:
  atomicrmw add ptr %pool, i64 1 seq_cst
  %taken.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %taken = load atomic i64, ptr %taken.at monotonic, align 8
  %last = call i64 @last_helper(ptr %pool, i64 %taken)
  br label %next
next:
  %before = phi i64 [0, %entry], [%helper, %rouse], [%helper, %confirm], [%helper, %wake]
  %helper = add i64 %before, 1
  %needed = icmp sle i64 %helper, %last
  br i1 %needed, label %rouse, label %exit
rouse:
  %asleep.at = getelementptr %Pool, ptr %pool, i64 0, i32 6, i64 %helper, i32 0
  %asleep = load atomic i64, ptr %asleep.at seq_cst, align 8
  %maybe = trunc i64 %asleep to i1
  br i1 %maybe, label %confirm, label %next
confirm:
  %flag = atomicrmw xchg ptr %asleep.at, i64 0 seq_cst
  %surely = trunc i64 %flag to i1
  br i1 %surely, label %wake, label %next
wake:
  %bell.at = getelementptr %Pool, ptr %pool, i64 0, i32 6, i64 %helper, i32 1
  %bell = load ptr, ptr %bell.at
  call void @ring(ptr %bell)
  br label %next
exit:
  ret void
}

; The bit of a board that is now the caller's, or 0 if there is no pool or all its boards are taken.
define internal i64 @take_board(ptr %pool, ptr %arguments, ptr %scratch, i64 %stride) {
entry:
  %offered = icmp ne ptr %pool, null
  %taken.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  br i1 %offered, label %look, label %none
look:
  %taken = load atomic i64, ptr %taken.at monotonic, align 8
  %free = xor i64 %taken, -1
  %carried = add i64 %taken, 1
  %bit = and i64 %free, %carried
  %full = icmp eq i64 %bit, 0
  br i1 %full, label %none, label %claim
claim:
  %wanted = or i64 %taken, %bit
  %outcome = cmpxchg ptr %taken.at, i64 %taken, i64 %wanted acquire monotonic
  %won = extractvalue { i64, i1 } %outcome, 1
  br i1 %won, label %furnish, label %look
furnish:
  %board = call ptr @board(ptr %pool, i64 %bit)
  %arguments.at = getelementptr %Board, ptr %board, i64 0, i32 3
  %scratch.at = getelementptr %Board, ptr %board, i64 0, i32 4
  %stride.at = getelementptr %Board, ptr %board, i64 0, i32 5
  store ptr %arguments, ptr %arguments.at
  store ptr %scratch, ptr %scratch.at
  store i64 %stride, ptr %stride.at
  call void @announce(ptr %pool)
  ret i64 %bit
none:
  ret i64 0
}

define internal void @vacate_board(ptr %pool, i64 %bit) {
entry:
  %taken.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %taken = atomicrmw xor ptr %taken.at, i64 %bit release
  %others = icmp ne i64 %taken, %bit
  br i1 %others, label %tell, label %exit
tell:
  call void @announce(ptr %pool)
  br label %exit
exit:
  ret void
}

define internal void @lead(ptr %pool, i64 %bit, ptr %kernel, i64 %tasks, ptr %watch) {
entry:
  %board = call ptr @board(ptr %pool, i64 %bit)
  %threads.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %kernel.at = getelementptr %Board, ptr %board, i64 0, i32 2
  %threads = load i64, ptr %threads.at
  store ptr %kernel, ptr %kernel.at
  store atomic i64 0, ptr %board monotonic, align 8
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
  %seat = getelementptr %Board, ptr %board, i64 0, i32 7, i64 %owner
  %end.at = getelementptr %Seat, ptr %seat, i64 0, i32 1
  store i64 %end, ptr %end.at
  store atomic i64 %share, ptr %seat release, align 8
  %undealt = icmp ult i64 %owner.next, %threads
  br i1 %undealt, label %deal, label %publish
publish:
  call void @announce(ptr %pool)
  call void @work(ptr %pool, ptr %board, i64 0, i64 0, ptr %watch)
  br label %await
await:
  %spins = phi i64 [0, %publish], [%spins.next, %spin]
  %done = load atomic i64, ptr %board acquire, align 8
  %finished = icmp eq i64 %done, %tasks
  br i1 %finished, label %exit, label %spin
spin:  ; slower to yield than a helper: the run stands still for as long as another process then keeps the core
  %spins.next = call i64 @relax(i64 %spins, i64 4096)
  br label %await
exit:
  ret void
}

; Each argument of a step is an offset from one of the bases. Base 1 starts with the word for faults, which is returned,
; and goes on with %stride bytes of scratch memory for each thread. Without a pool the caller does all the work.
define i32 @run_steps(ptr %pool, ptr %steps, ptr %bases, i64 %stride, ptr %watch) {
entry:
  %arguments = alloca [$arguments x ptr]
  %faults.at = getelementptr ptr, ptr %bases, i64 1
  %faults = load ptr, ptr %faults.at
  %scratch = getelementptr i8, ptr %faults, i64 64
  store i32 0, ptr %faults
  %bit = call i64 @take_board(ptr %pool, ptr %arguments, ptr %scratch, i64 %stride)
  %pooled = icmp ne i64 %bit, 0
  br label %next
next:
  %step = phi ptr [%steps, %entry], [%following, %together], [%following, %alone], [%following, %launch], [%onward, %count.iteration]
  %stopped = phi i1 [false, %entry], [%stop.together, %together], [%stop.alone, %alone], [false, %launch], [false, %count.iteration]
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
repeat:  ; the end of a loop of %tasks iterations: any flags that can stop it, then the base that counts, and the way back
  %iteration = ptrtoint ptr %base to i64
  %flags = load ptr, ptr %arguments
  %may.stop = icmp ne ptr %flags, null
  br i1 %may.stop, label %consult, label %count.iteration
consult:
  %flag.at = getelementptr i8, ptr %flags, i64 %iteration
  %flag = load i8, ptr %flag.at
  %raised = icmp ne i8 %flag, 0
  br label %count.iteration
count.iteration:
  %willing = phi i1 [true, %repeat], [%raised, %consult]
  %iteration.next = add i64 %iteration, 1
  %within = icmp ult i64 %iteration.next, %tasks
  %again = and i1 %within, %willing
  %iteration.kept = select i1 %again, i64 %iteration.next, i64 0
  store i64 %iteration.kept, ptr %base.at
  %top = getelementptr i8, ptr %step, i64 %offset
  %onward = select i1 %again, ptr %top, ptr %following
  br label %next
launch:
  %some = icmp sgt i64 %tasks, 0
  br i1 %some, label %share, label %next
share:
  %several = icmp ugt i64 %tasks, 1
  %parallel = and i1 %pooled, %several
  br i1 %parallel, label %together, label %alone
together:
  call void @lead(ptr %pool, i64 %bit, ptr %kernel, i64 %tasks, ptr %watch)
  %stop.together = call i1 @cancelled(ptr %watch)
  br label %next
alone:
  %task = phi i64 [0, %share], [%task.next, %alone]
  call void %kernel(ptr %arguments, i64 %task, ptr %scratch)
  %task.next = add i64 %task, 1
  %stop.alone = call i1 @cancelled(ptr %watch)
  %done = icmp eq i64 %task.next, %tasks
  %leave = or i1 %done, %stop.alone
  br i1 %leave, label %next, label %alone
finish:
  br i1 %pooled, label %vacate, label %exit
vacate:
  call void @vacate_board(ptr %pool, i64 %bit)
  br label %exit
exit:
  %fault = load i32, ptr %faults
  ret i32 %fault
}
