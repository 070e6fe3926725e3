; A run of a CPU bundle with fixed shapes. It checks the CPU and the arguments, then calls the program.

define i64 @${name}_scratch_size(i32 %threads) {
  %positive = call i32 @llvm.smax.i32(i32 %threads, i32 1)
  %count = zext i32 %positive to i64
  %workspaces = mul i64 %count, $thread_workspace
  %shared = add i64 %workspaces, $arena
  %alone = call i64 @serial_scratch()
  %size = call i64 @llvm.umax.i64(i64 %shared, i64 %alone)
  ret i64 %size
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
