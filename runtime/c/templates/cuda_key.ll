declare i32 @cuMemsetD32Async(i64, i32, i64, ptr)
declare i32 @cuStreamIsCapturing(ptr, ptr)

; Puts a call's key on the device, a word at a time, so that the stream holds no host address. Every
; replay of a captured call has the same key, so only one that is the caller's `own` may be captured.
define private i32 @send_key(ptr %to, ptr %key, i1 %own, ptr %stream) {
entry:
  %capture_at = alloca i32
  store i32 0, ptr %capture_at
  %asked = call i32 @cuStreamIsCapturing(ptr %stream, ptr %capture_at)
  %capture = load i32, ptr %capture_at
  %is_direct = icmp eq i32 %capture, 0
  %allowed = or i1 %is_direct, %own
  %start = select i1 %allowed, i32 %asked, i32 900  ; CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
  br label %next
next:
  %number = phi i64 [0, %entry], [%following, %send]
  %result = phi i32 [%start, %entry], [%sent, %send]
  %good = icmp eq i32 %result, 0
  %more = icmp ult i64 %number, 4
  %goes_on = and i1 %good, %more
  br i1 %goes_on, label %send, label %end
send:
  %word_at = getelementptr i32, ptr %key, i64 %number
  %word = load i32, ptr %word_at
  %place = getelementptr i32, ptr %to, i64 %number
  %address = ptrtoint ptr %place to i64
  %sent = call i32 @cuMemsetD32Async(i64 %address, i32 %word, i64 1, ptr %stream)
  %following = add i64 %number, 1
  br label %next
end: ret i32 %result
}
