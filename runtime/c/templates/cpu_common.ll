; The part of the C interface that every CPU bundle has: the check of the CPU, and the pool.

declare hidden i32 @$main(ptr, ptr, ptr, ptr, ptr)
declare hidden ptr @$pool_start(i64)
declare hidden void @$pool_stop(ptr)

$readers
define private i1 @probe_cpu() {
  $probes
}

; Under a hypervisor, asking takes longer than a small model's run. Every writer stores the same.
@cpu_suits = private global i8 0

define i32 @${name}_check_cpu() {
  %noted = load atomic i8, ptr @cpu_suits monotonic, align 1
  %known = icmp ne i8 %noted, 0
  br i1 %known, label %ok, label %ask
ask:
  %suits = call i1 @probe_cpu()
  br i1 %suits, label %note, label %refuse
note:
  store atomic i8 1, ptr @cpu_suits monotonic, align 1
  br label %ok
ok: ret i32 $OK
refuse: ret i32 $ERROR_PROCESSOR
}

define i32 @${name}_pool_create(i32 %threads, ptr %result) {
  %absent = icmp eq ptr %result, null
  br i1 %absent, label %bad_argument, label %count
count:
  store ptr null, ptr %result
  %workers = sub i32 %threads, 1
  %in_range = icmp ult i32 %workers, $most_threads
  br i1 %in_range, label %check, label %bad_argument
check:
  %status = call i32 @${name}_check_cpu()
  %suits = icmp eq i32 %status, $OK
  br i1 %suits, label %start, label %refuse
start:
  %wide = zext i32 %threads to i64
  %pool = call ptr @$pool_start(i64 %wide)
  store ptr %pool, ptr %result
  %failed = icmp eq ptr %pool, null
  %outcome = select i1 %failed, i32 $ERROR_RESOURCES, i32 $OK
  ret i32 %outcome
refuse: ret i32 %status
bad_argument: ret i32 $ERROR_ARGUMENT
}

define void @${name}_pool_destroy(ptr %pool) {
  %absent = icmp eq ptr %pool, null
  br i1 %absent, label %done, label %stop
stop:
  call void @$pool_stop(ptr %pool)
  br label %done
done: ret void
}

