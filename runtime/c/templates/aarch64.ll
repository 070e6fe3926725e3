declare i64 @getauxval(i64)
