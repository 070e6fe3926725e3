; The C interface of a CPU bundle. It checks the CPU and the arguments, then calls the program.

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

define i64 @${name}_scratch_size(i32 %threads) {
  %positive = call i32 @llvm.smax.i32(i32 %threads, i32 1)
  %count = zext i32 %positive to i64
  %workspaces = mul i64 %count, $thread_workspace
  %shared = add i64 %workspaces, $arena
  %alone = call i64 @serial_scratch()
  %size = call i64 @llvm.umax.i64(i64 %shared, i64 %alone)
  ret i64 %size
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

define private i32 @run(ptr %weights, ptr %inputs, ptr %outputs, ptr %scratch, ptr %pool, ptr %key) {
  %list = alloca %inputs
  %status = call i32 @${name}_check_cpu()
  %suits = icmp eq i32 %status, $OK
  br i1 %suits, label %check, label %refuse
check:
  %valid = call i1 @arguments_suit(ptr %weights, ptr %inputs, ptr %outputs, ptr %scratch)
  br i1 %valid, label %run, label %bad_argument
run:
  call void @list_inputs(ptr %list, ptr %inputs, ptr %key)
  %fault = call i32 @$main(ptr %weights, ptr %list, ptr %outputs, ptr %scratch, ptr %pool)
  ret i32 %fault
refuse: ret i32 %status
bad_argument: ret i32 $ERROR_ARGUMENT
}

define i32 @${name}_run(ptr %weights, ptr %inputs, ptr %outputs, ptr %scratch, ptr %pool) {
  %key = alloca [2 x i64]
  %has_key = call i1 @take_key(ptr %key)
  br i1 %has_key, label %run, label %no_key
run:
  %status = call i32 @run(ptr %weights, ptr %inputs, ptr %outputs, ptr %scratch, ptr %pool, ptr %key)
  ret i32 %status
no_key: ret i32 $ERROR_RESOURCES
}

define i32 @${name}_run_seeded(ptr %weights, ptr %inputs, ptr %outputs, ptr %scratch, ptr %pool,
                               i64 %seed, i64 %call) {
  %key = alloca [2 x i64]
  call void @make_key(ptr %key, i64 %seed, i64 %call)
  %status = call i32 @run(ptr %weights, ptr %inputs, ptr %outputs, ptr %scratch, ptr %pool, ptr %key)
  ret i32 %status
}
