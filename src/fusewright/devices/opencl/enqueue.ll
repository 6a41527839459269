; Enqueues a model's kernels from one call. Returns the first error, or 0.

%Launch = type { ptr, i64, i64 }  ; kernel, global size, local size; a null kernel ends the list

define i32 @enqueue_all(ptr %enqueue, ptr %first, ptr %queue) {
entry:
  br label %next
next:
  %launch = phi ptr [%first, %entry], [%following, %call]
  %kernel = load ptr, ptr %launch
  %last = icmp eq ptr %kernel, null
  br i1 %last, label %exit, label %call
call:
  %global = getelementptr %Launch, ptr %launch, i64 0, i32 1
  %local = getelementptr %Launch, ptr %launch, i64 0, i32 2
  %following = getelementptr %Launch, ptr %launch, i64 1
  %status = call i32 %enqueue(ptr %queue, ptr %kernel, i32 1, ptr null, ptr %global, ptr %local, i32 0, ptr null, ptr null)
  %good = icmp eq i32 %status, 0
  br i1 %good, label %next, label %exit
exit:
  %result = phi i32 [0, %next], [%status, %call]
  ret i32 %result
}
