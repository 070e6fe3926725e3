define private <4 x i32> @registers(i32 %leaf, i32 %subleaf) {
  %all = call { i32, i32, i32, i32 } asm sideeffect "cpuid", "={ax},={bx},={cx},={dx},{ax},{cx}"
      (i32 %leaf, i32 %subleaf)
  %cell = alloca <4 x i32>
  store { i32, i32, i32, i32 } %all, ptr %cell
  %vector = load <4 x i32>, ptr %cell
  ret <4 x i32> %vector
}

; No bits for a leaf beyond the CPU's last, which may answer with another leaf's.
define private i64 @cpuid(i32 %leaf, i32 %subleaf, i32 %register) {
  %range = and i32 %leaf, u0x80000000
  %limits = call <4 x i32> @registers(i32 %range, i32 0)
  %last = extractelement <4 x i32> %limits, i32 0
  %exists = icmp ule i32 %leaf, %last
  %answer = call <4 x i32> @registers(i32 %leaf, i32 %subleaf)
  %word = extractelement <4 x i32> %answer, i32 %register
  %wide = zext i32 %word to i64
  %bits = select i1 %exists, i64 %wide, i64 0
  ret i64 %bits
}

; XCR0, which only a CPU that reports OSXSAVE can be asked for.
define private i64 @saved_state() {
  %bits = call i64 @cpuid(i32 1, i32 0, i32 2)
  %osxsave = and i64 %bits, u0x8000000
  %can_ask = icmp ne i64 %osxsave, 0
  br i1 %can_ask, label %ask, label %none
ask:
  %halves = call { i32, i32 } asm sideeffect "xgetbv", "={ax},={dx},{cx}"(i32 0)
  %low = extractvalue { i32, i32 } %halves, 0
  %state = zext i32 %low to i64
  ret i64 %state
none: ret i64 0
}
