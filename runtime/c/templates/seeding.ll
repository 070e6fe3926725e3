; The key of a call that brings none. The count of such calls is the library's only state.

declare i32 @getentropy(ptr, i64)

@calls = private global i64 0

; With no seed each call asks the system, so a forked child shares nothing with its parent.
define private i1 @take_key(ptr %key) {
  %call = atomicrmw add ptr @calls, i64 1 monotonic
  %call_at = getelementptr i64, ptr %key, i64 1
  store i64 %call, ptr %call_at
  store i64 $random_seed, ptr %key
  br i1 $is_seeded, label %done, label %ask
ask:
  %error = call i32 @getentropy(ptr %key, i64 8)
  %answered = icmp eq i32 %error, 0
  ret i1 %answered
done: ret i1 true
}

