; The part of a bundle's C interface that every target has. common.h declares the same types.

%tensor = type { ptr, ptr, ptr, i64, i64, i64, i64 }
%model = type { ptr, ptr, ptr, ptr, i64, i64, i64, i64, i64, i64, i64, i64 }

$constants

@${name}_info = constant %model {
  ptr @name, ptr @target, ptr @inputs, ptr @outputs, i64 $input_count, i64 $output_count,
  i64 $weights_size, i64 $scratch_size, i64 $alignment, i64 $threads,
  i64 $prepared_size, i64 $prepare_scratch_size
}

define ptr @${name}_status_text(i32 %status) {
  switch i32 %status, label %other [
    i32 $OK, label %ok
    i32 $ERROR_ARGUMENT, label %argument
    i32 $ERROR_PROCESSOR, label %processor
    i32 $ERROR_WEIGHTS, label %weights
    i32 $ERROR_RESOURCES, label %resources
    i32 $NEEDS_SCRATCH, label %scratch
  ]
ok: ret ptr @text.OK
argument: ret ptr @text.ERROR_ARGUMENT
processor: ret ptr @text.ERROR_PROCESSOR
weights: ret ptr @text.ERROR_WEIGHTS
resources: ret ptr @text.ERROR_RESOURCES
scratch: ret ptr @text.NEEDS_SCRATCH
other:
  %number = sub i32 %status, 1
  %is_fault = icmp ult i32 %number, $fault_count
  br i1 %is_fault, label %fault, label %no_fault
fault:
  %slot = getelementptr ptr, ptr @faults, i32 %number
  %text = load ptr, ptr %slot
  ret ptr %text
no_fault:
  %is_driver = icmp slt i32 %status, $ERROR_DRIVER
  %last = select i1 %is_driver, ptr @text.ERROR_DRIVER, ptr @text.unknown
  ret ptr %last
}

; The file's last word is the seed, plus each earlier word, folded, times an odd number of its own.
define i32 @${name}_check_weights(ptr %weights, i64 %size) {
entry:
  %absent = icmp eq ptr %weights, null
  br i1 %absent, label %bad_argument, label %measure
measure:
  %is_whole = icmp eq i64 %size, $weights_size
  br i1 %is_whole, label %add, label %bad_weights
add:
  %position = phi i64 [0, %measure], [%next, %add]
  %before = phi i64 [$seed, %measure], [%sum, %add]
  %at = getelementptr i64, ptr %weights, i64 %position
  %word = load i64, ptr %at, align 1
  %high = lshr i64 %word, 32
  %folded = xor i64 %word, %high
  %next = add i64 %position, 1
  %odd = add i64 %position, %next
  %term = mul i64 %folded, %odd
  %sum = add i64 %before, %term
  %more = icmp ult i64 %next, $words
  br i1 %more, label %add, label %compare
compare:
  %seal_at = getelementptr i64, ptr %weights, i64 $words
  %seal = load i64, ptr %seal_at, align 1
  %intact = icmp eq i64 %sum, %seal
  br i1 %intact, label %ok, label %bad_weights
ok: ret i32 $OK
bad_argument: ret i32 $ERROR_ARGUMENT
bad_weights: ret i32 $ERROR_WEIGHTS
}

define private i1 @is_aligned(ptr %pointer, i64 %alignment) {
  %address = ptrtoint ptr %pointer to i64
  %mask = sub i64 %alignment, 1
  %excess = and i64 %address, %mask
  %aligned = icmp eq i64 %excess, 0
  %present = icmp ne i64 %address, 0
  %both = and i1 %aligned, %present
  ret i1 %both
}

; A tensor of no elements may be anywhere, and a list of no tensors too.
; Each has its size at `sizes`, `stride` bytes after the one before.
define private i1 @tensors_suit(ptr %pointers, ptr %table, i64 %count, ptr %sizes, i64 %stride) {
entry:
  br label %next
next:
  %number = phi i64 [0, %entry], [%following, %look]
  %done = icmp eq i64 %number, %count
  br i1 %done, label %yes, label %listed
listed:
  %absent = icmp eq ptr %pointers, null
  br i1 %absent, label %no, label %look
look:
  %slot = getelementptr ptr, ptr %pointers, i64 %number
  %pointer = load ptr, ptr %slot
  %skipped = mul i64 %number, %stride
  %size_at = getelementptr i8, ptr %sizes, i64 %skipped
  %size = load i64, ptr %size_at
  %alignment_at = getelementptr %tensor, ptr %table, i64 %number, i32 6
  %alignment = load i64, ptr %alignment_at
  %aligned = call i1 @is_aligned(ptr %pointer, i64 %alignment)
  %empty = icmp eq i64 %size, 0
  %suits = or i1 %aligned, %empty
  %following = add i64 %number, 1
  br i1 %suits, label %next, label %no
yes: ret i1 true
no: ret i1 false
}

define private i1 @fixed_tensors_suit(ptr %pointers, ptr %table, i64 %count) {
  %sizes = getelementptr %tensor, ptr %table, i64 0, i32 5
  %second = getelementptr %tensor, ptr null, i64 1
  %stride = ptrtoint ptr %second to i64
  %suit = call i1 @tensors_suit(ptr %pointers, ptr %table, i64 %count, ptr %sizes, i64 %stride)
  ret i1 %suit
}

define private i1 @blocks_suit(ptr %weights, ptr %scratch) {
  %first = call i1 @is_aligned(ptr %weights, i64 $alignment)
  %second = call i1 @is_aligned(ptr %scratch, i64 $alignment)
  %both = and i1 %first, %second
  ret i1 %both
}

define private i1 @arguments_suit(ptr %weights, ptr %inputs, ptr %outputs, ptr %scratch) {
  %blocks = call i1 @blocks_suit(ptr %weights, ptr %scratch)
  %read = call i1 @fixed_tensors_suit(ptr %inputs, ptr @inputs, i64 $input_count)
  %written = call i1 @fixed_tensors_suit(ptr %outputs, ptr @outputs, i64 $output_count)
  %tensors = and i1 %read, %written
  %all = and i1 %blocks, %tensors
  ret i1 %all
}

$seeding

define private void @make_key(ptr %key, i64 %seed, i64 %call) {
  %call_at = getelementptr i64, ptr %key, i64 1
  store i64 %seed, ptr %key
  store i64 %call, ptr %call_at
  ret void
}

; The program's list of inputs: the caller's, and the key, which only random operators read.
%inputs = type { [$input_count x ptr], ptr }

define private void @list_inputs(ptr %list, ptr %inputs, ptr %key) {
  %key_at = getelementptr ptr, ptr %list, i64 $key_place
  %rest_at = getelementptr ptr, ptr %key_at, i64 1
  %rest = getelementptr ptr, ptr %inputs, i64 $key_place
  %before = mul i64 $key_place, 8
  %all = mul i64 $input_count, 8
  %after = sub i64 %all, %before
  call void @llvm.memcpy.p0.p0.i64(ptr %list, ptr %inputs, i64 %before, i1 false)
  store ptr %key, ptr %key_at
  call void @llvm.memcpy.p0.p0.i64(ptr %rest_at, ptr %rest, i64 %after, i1 false)
  ret void
}

define private i64 @serial_scratch() {
  ret i64 $scratch_size
}

