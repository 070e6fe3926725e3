module attributes {stepwell.machine = {cpu = "x86-64-v2", features = "", l1_bytes = 32768 : i64, l2_bytes = 524288 : i64, threads = 2 : i64, triple = "x86_64-unknown-linux-gnu", vector_bytes = 16 : i64, vector_registers = 16 : i64}} {
  func.func @prepare(%arg0: memref<704xi8> {stepwell.copied = [{name = "Resize#4", offset = 64 : i64, size = 64 : i64}]} loc(unknown), %arg1: memref<4xi8> {stepwell.shape = [2, 1, 1], stepwell.weight = "w_a"} loc(unknown), %arg2: memref<16xi8> {stepwell.shape = [8], stepwell.weight = "Constant#8"} loc(unknown), %arg3: memref<0xi8> loc(unknown)) {
    %c0 = arith.constant 0 : index loc("Mul#0")
    %view = memref.view %arg1[%c0][] {stepwell.allocation = 0 : i64} : memref<4xi8> to memref<2xf16> loc("Mul#0")
    %c0_0 = arith.constant 0 : index loc("Mul#0")
    %view_1 = memref.view %arg0[%c0_0][] {stepwell.allocation = 2 : i64} : memref<704xi8> to memref<2xf32> loc("Mul#0")
    call @map_1d47e67de399(%view, %view_1) {stepwell.nodes = ["Mul#0"]} : (memref<2xf16>, memref<2xf32>) -> () loc("Mul#0")
    %c128 = arith.constant 128 : index loc("Add#7")
    %view_2 = memref.view %arg0[%c128][] {stepwell.allocation = 4 : i64} : memref<704xi8> to memref<128xf32> loc("Add#7")
    call @map_6c6a0f4b2d7f(%view_2) {stepwell.nodes = ["Add#7"]} : (memref<128xf32>) -> () loc("Add#7")
    %c0_3 = arith.constant 0 : index loc("Mul#9")
    %view_4 = memref.view %arg2[%c0_3][] {stepwell.allocation = 1 : i64} : memref<16xi8> to memref<8xf16> loc("Mul#9")
    %c640 = arith.constant 640 : index loc("Mul#9")
    %view_5 = memref.view %arg0[%c640][] {stepwell.allocation = 5 : i64} : memref<704xi8> to memref<8xf32> loc("Mul#9")
    call @map_b5012548d549(%view_4, %view_5) {stepwell.nodes = ["Mul#9"]} : (memref<8xf16>, memref<8xf32>) -> () loc("Mul#9")
    return loc(unknown)
  } loc(unknown)
  func.func @main(%arg0: memref<704xi8> {stepwell.copied = [{name = "Resize#4", offset = 64 : i64, size = 64 : i64}]} loc(unknown), %arg1: memref<64xi8> {stepwell.dtype = "float16", stepwell.input = "x", stepwell.shape = [1, 2, 4, 4]} loc(unknown), %arg2: memref<256xi8> {stepwell.dtype = "float16", stepwell.output = "y", stepwell.shape = [1, 2, 8, 8]} loc(unknown), %arg3: memref<128xi8> loc(unknown)) {
    %c0 = arith.constant 0 : index loc(fused["Mul#0", "Pow#2", "Resize#4"])
    %view = memref.view %arg1[%c0][] {stepwell.allocation = 0 : i64} : memref<64xi8> to memref<32xf16> loc(fused["Mul#0", "Pow#2", "Resize#4"])
    %c0_0 = arith.constant 0 : index loc(fused["Mul#0", "Pow#2", "Resize#4"])
    %view_1 = memref.view %arg0[%c0_0][] {stepwell.allocation = 2 : i64} : memref<704xi8> to memref<2xf32> loc(fused["Mul#0", "Pow#2", "Resize#4"])
    %c0_2 = arith.constant 0 : index loc(fused["Mul#0", "Pow#2", "Resize#4"])
    %view_3 = memref.view %arg3[%c0_2][] {stepwell.allocation = 6 : i64} : memref<128xi8> to memref<32xf32> loc(fused["Mul#0", "Pow#2", "Resize#4"])
    call @map_8aeda21009ba(%view, %view_1, %view_3) {stepwell.nodes = ["Mul#0", "Pow#2", "Resize#4"]} : (memref<32xf16>, memref<2xf32>, memref<32xf32>) -> () loc(fused["Mul#0", "Pow#2", "Resize#4"])
    %c64 = arith.constant 64 : index loc(fused["Resize#4", "Add#7", "Mul#9"])
    %view_4 = memref.view %arg0[%c64][] {stepwell.allocation = 3 : i64} : memref<704xi8> to memref<8xi64> loc(fused["Resize#4", "Add#7", "Mul#9"])
    %c0_5 = arith.constant 0 : index loc(fused["Resize#4", "Add#7", "Mul#9"])
    %view_6 = memref.view %arg3[%c0_5][] {stepwell.allocation = 6 : i64} : memref<128xi8> to memref<32xf32> loc(fused["Resize#4", "Add#7", "Mul#9"])
    %c128 = arith.constant 128 : index loc(fused["Resize#4", "Add#7", "Mul#9"])
    %view_7 = memref.view %arg0[%c128][] {stepwell.allocation = 4 : i64} : memref<704xi8> to memref<128xf32> loc(fused["Resize#4", "Add#7", "Mul#9"])
    %c640 = arith.constant 640 : index loc(fused["Resize#4", "Add#7", "Mul#9"])
    %view_8 = memref.view %arg0[%c640][] {stepwell.allocation = 5 : i64} : memref<704xi8> to memref<8xf32> loc(fused["Resize#4", "Add#7", "Mul#9"])
    %c0_9 = arith.constant 0 : index loc(fused["Resize#4", "Add#7", "Mul#9"])
    %view_10 = memref.view %arg2[%c0_9][] {stepwell.allocation = 1 : i64} : memref<256xi8> to memref<128xf16> loc(fused["Resize#4", "Add#7", "Mul#9"])
    call @map_c7b66102c649(%view_4, %view_6, %view_7, %view_8, %view_10) {stepwell.nodes = ["Resize#4", "Add#7", "Mul#9"]} : (memref<8xi64>, memref<32xf32>, memref<128xf32>, memref<8xf32>, memref<128xf16>) -> () loc(fused["Resize#4", "Add#7", "Mul#9"])
    return loc(unknown)
  } loc(unknown)
  func.func @map_1d47e67de399(%arg0: memref<2xf16> loc(unknown), %arg1: memref<2xf32> loc(unknown)) {
    %reinterpret_cast = memref.reinterpret_cast %arg0 to offset: [0], sizes: [2, 1, 1], strides: [1, 1, 1] : memref<2xf16> to memref<2x1x1xf16> loc("Mul#0")
    %0 = bufferization.to_tensor %reinterpret_cast restrict : memref<2x1x1xf16> to tensor<2x1x1xf16> loc("Mul#0")
    %1 = tensor.empty() : tensor<2x1x1xf32> loc("Mul#0")
    %2 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d1, d2)>, affine_map<(d0, d1, d2) -> (d0, d1, d2)>], iterator_types = ["parallel", "parallel", "parallel"]} ins(%0 : tensor<2x1x1xf16>) outs(%1 : tensor<2x1x1xf32>) {
    ^bb0(%in: f16 loc("Mul#0"), %out: f32 loc("Mul#0")):
      %3 = arith.extf %in : f16 to f32 loc("Mul#0")
      linalg.yield %3 : f32 loc("Mul#0")
    } -> tensor<2x1x1xf32> loc("Mul#0")
    %reinterpret_cast_0 = memref.reinterpret_cast %arg1 to offset: [0], sizes: [2, 1, 1], strides: [1, 1, 1] : memref<2xf32> to memref<2x1x1xf32> loc("Mul#0")
    bufferization.materialize_in_destination %2 in writable %reinterpret_cast_0 : (tensor<2x1x1xf32>, memref<2x1x1xf32>) -> () loc("Mul#0")
    return loc(unknown)
  } loc(unknown)
  func.func @map_6c6a0f4b2d7f(%arg0: memref<128xf32> loc(unknown)) {
    %0 = tensor.empty() : tensor<1x2x8x8xf32> loc("Resize#4")
    %1 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} outs(%0 : tensor<1x2x8x8xf32>) {
    ^bb0(%out: f32 loc("Add#7")):
      %cst = arith.constant 1.000000e+00 : f16 loc("Add#7")
      %2 = arith.extf %cst : f16 to f32 loc("Add#7")
      linalg.yield %2 : f32 loc("Add#7")
    } -> tensor<1x2x8x8xf32> loc("Add#7")
    %reinterpret_cast = memref.reinterpret_cast %arg0 to offset: [0], sizes: [1, 2, 8, 8], strides: [128, 64, 8, 1] : memref<128xf32> to memref<1x2x8x8xf32> loc("Add#7")
    bufferization.materialize_in_destination %1 in writable %reinterpret_cast : (tensor<1x2x8x8xf32>, memref<1x2x8x8xf32>) -> () loc("Add#7")
    return loc(unknown)
  } loc(unknown)
  func.func @map_b5012548d549(%arg0: memref<8xf16> loc(unknown), %arg1: memref<8xf32> loc(unknown)) {
    %reinterpret_cast = memref.reinterpret_cast %arg0 to offset: [0], sizes: [8], strides: [1] : memref<8xf16> to memref<8xf16> loc("Mul#9")
    %0 = bufferization.to_tensor %reinterpret_cast restrict : memref<8xf16> to tensor<8xf16> loc("Mul#9")
    %1 = tensor.empty() : tensor<8xf32> loc("Mul#9")
    %2 = linalg.generic {indexing_maps = [affine_map<(d0) -> (d0)>, affine_map<(d0) -> (d0)>], iterator_types = ["parallel"]} ins(%0 : tensor<8xf16>) outs(%1 : tensor<8xf32>) {
    ^bb0(%in: f16 loc("Mul#9"), %out: f32 loc("Mul#9")):
      %3 = arith.extf %in : f16 to f32 loc("Mul#9")
      linalg.yield %3 : f32 loc("Mul#9")
    } -> tensor<8xf32> loc("Mul#9")
    %reinterpret_cast_0 = memref.reinterpret_cast %arg1 to offset: [0], sizes: [8], strides: [1] : memref<8xf32> to memref<8xf32> loc("Mul#9")
    bufferization.materialize_in_destination %2 in writable %reinterpret_cast_0 : (tensor<8xf32>, memref<8xf32>) -> () loc("Mul#9")
    return loc(unknown)
  } loc(unknown)
  func.func @map_8aeda21009ba(%arg0: memref<32xf16> loc(unknown), %arg1: memref<2xf32> loc(unknown), %arg2: memref<32xf32> loc(unknown)) {
    %reinterpret_cast = memref.reinterpret_cast %arg0 to offset: [0], sizes: [1, 2, 4, 4], strides: [32, 16, 4, 1] : memref<32xf16> to memref<1x2x4x4xf16> loc(fused["Mul#0", "Pow#2", "Resize#4"])
    %0 = bufferization.to_tensor %reinterpret_cast restrict : memref<1x2x4x4xf16> to tensor<1x2x4x4xf16> loc(fused["Mul#0", "Pow#2", "Resize#4"])
    %reinterpret_cast_0 = memref.reinterpret_cast %arg1 to offset: [0], sizes: [2, 1, 1], strides: [1, 1, 1] : memref<2xf32> to memref<2x1x1xf32> loc(fused["Mul#0", "Pow#2", "Resize#4"])
    %1 = bufferization.to_tensor %reinterpret_cast_0 restrict : memref<2x1x1xf32> to tensor<2x1x1xf32> loc(fused["Mul#0", "Pow#2", "Resize#4"])
    %2 = tensor.empty() : tensor<1x2x4x4xf32> loc("Mul#0")
    %3 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%0 : tensor<1x2x4x4xf16>) outs(%2 : tensor<1x2x4x4xf32>) {
    ^bb0(%in: f16 loc("Mul#0"), %out: f32 loc("Mul#0")):
      %8 = arith.extf %in : f16 to f32 loc("Mul#0")
      linalg.yield %8 : f32 loc("Mul#0")
    } -> tensor<1x2x4x4xf32> loc("Mul#0")
    %4 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d1, 0, 0)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%3, %1 : tensor<1x2x4x4xf32>, tensor<2x1x1xf32>) outs(%2 : tensor<1x2x4x4xf32>) {
    ^bb0(%in: f32 loc("Mul#0"), %in_2: f32 loc("Mul#0"), %out: f32 loc("Mul#0")):
      %8 = arith.mulf %in, %in_2 : f32 loc("Mul#0")
      linalg.yield %8 : f32 loc("Mul#0")
    } -> tensor<1x2x4x4xf32> loc("Mul#0")
    %5 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%4 : tensor<1x2x4x4xf32>) outs(%2 : tensor<1x2x4x4xf32>) {
    ^bb0(%in: f32 loc("Pow#2"), %out: f32 loc("Pow#2")):
      %8 = arith.truncf %in : f32 to f16 loc("Pow#2")
      %9 = arith.extf %8 : f16 to f32 loc("Pow#2")
      linalg.yield %9 : f32 loc("Pow#2")
    } -> tensor<1x2x4x4xf32> loc("Pow#2")
    %6 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%5 : tensor<1x2x4x4xf32>) outs(%2 : tensor<1x2x4x4xf32>) {
    ^bb0(%in: f32 loc("Pow#2"), %out: f32 loc("Pow#2")):
      %8 = arith.mulf %in, %in : f32 loc("Pow#2")
      linalg.yield %8 : f32 loc("Pow#2")
    } -> tensor<1x2x4x4xf32> loc("Pow#2")
    %7 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%6 : tensor<1x2x4x4xf32>) outs(%2 : tensor<1x2x4x4xf32>) {
    ^bb0(%in: f32 loc("Resize#4"), %out: f32 loc("Resize#4")):
      %8 = arith.truncf %in : f32 to f16 loc("Resize#4")
      %9 = arith.extf %8 : f16 to f32 loc("Resize#4")
      linalg.yield %9 : f32 loc("Resize#4")
    } -> tensor<1x2x4x4xf32> loc("Resize#4")
    %reinterpret_cast_1 = memref.reinterpret_cast %arg2 to offset: [0], sizes: [1, 2, 4, 4], strides: [32, 16, 4, 1] : memref<32xf32> to memref<1x2x4x4xf32> loc(fused["Mul#0", "Pow#2", "Resize#4"])
    bufferization.materialize_in_destination %7 in writable %reinterpret_cast_1 : (tensor<1x2x4x4xf32>, memref<1x2x4x4xf32>) -> () loc(fused["Mul#0", "Pow#2", "Resize#4"])
    return loc(unknown)
  } loc(unknown)
  func.func @map_c7b66102c649(%arg0: memref<8xi64> loc(unknown), %arg1: memref<32xf32> loc(unknown), %arg2: memref<128xf32> loc(unknown), %arg3: memref<8xf32> loc(unknown), %arg4: memref<128xf16> loc(unknown)) {
    %reinterpret_cast = memref.reinterpret_cast %arg0 to offset: [0], sizes: [8], strides: [1] : memref<8xi64> to memref<8xi64> loc(fused["Resize#4", "Add#7", "Mul#9"])
    %0 = bufferization.to_tensor %reinterpret_cast restrict : memref<8xi64> to tensor<8xi64> loc(fused["Resize#4", "Add#7", "Mul#9"])
    %reinterpret_cast_0 = memref.reinterpret_cast %arg1 to offset: [0], sizes: [1, 2, 4, 4], strides: [32, 16, 4, 1] : memref<32xf32> to memref<1x2x4x4xf32> loc(fused["Resize#4", "Add#7", "Mul#9"])
    %1 = bufferization.to_tensor %reinterpret_cast_0 restrict : memref<1x2x4x4xf32> to tensor<1x2x4x4xf32> loc(fused["Resize#4", "Add#7", "Mul#9"])
    %reinterpret_cast_1 = memref.reinterpret_cast %arg2 to offset: [0], sizes: [1, 2, 8, 8], strides: [128, 64, 8, 1] : memref<128xf32> to memref<1x2x8x8xf32> loc(fused["Resize#4", "Add#7", "Mul#9"])
    %2 = bufferization.to_tensor %reinterpret_cast_1 restrict : memref<1x2x8x8xf32> to tensor<1x2x8x8xf32> loc(fused["Resize#4", "Add#7", "Mul#9"])
    %reinterpret_cast_2 = memref.reinterpret_cast %arg3 to offset: [0], sizes: [8], strides: [1] : memref<8xf32> to memref<8xf32> loc(fused["Resize#4", "Add#7", "Mul#9"])
    %3 = bufferization.to_tensor %reinterpret_cast_2 restrict : memref<8xf32> to tensor<8xf32> loc(fused["Resize#4", "Add#7", "Mul#9"])
    %4 = tensor.empty() : tensor<1x2x8x8xf32> loc("Resize#4")
    %5 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d2)>, affine_map<(d0, d1, d2, d3) -> (d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%0, %0 : tensor<8xi64>, tensor<8xi64>) outs(%4 : tensor<1x2x8x8xf32>) {
    ^bb0(%in: i64 loc("Resize#4"), %in_4: i64 loc("Resize#4"), %out: f32 loc("Resize#4")):
      %12 = linalg.index 0 : index loc("Resize#4")
      %13 = linalg.index 1 : index loc("Resize#4")
      %14 = arith.index_cast %in : i64 to index loc("Resize#4")
      %15 = arith.index_cast %in_4 : i64 to index loc("Resize#4")
      %extracted = tensor.extract %1[%12, %13, %14, %15] : tensor<1x2x4x4xf32> loc("Resize#4")
      linalg.yield %extracted : f32 loc("Resize#4")
    } -> tensor<1x2x8x8xf32> loc("Resize#4")
    %6 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%5 : tensor<1x2x8x8xf32>) outs(%4 : tensor<1x2x8x8xf32>) {
    ^bb0(%in: f32 loc("Add#7"), %out: f32 loc("Add#7")):
      %12 = arith.truncf %in : f32 to f16 loc("Add#7")
      %13 = arith.extf %12 : f16 to f32 loc("Add#7")
      linalg.yield %13 : f32 loc("Add#7")
    } -> tensor<1x2x8x8xf32> loc("Add#7")
    %7 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%6, %2 : tensor<1x2x8x8xf32>, tensor<1x2x8x8xf32>) outs(%4 : tensor<1x2x8x8xf32>) {
    ^bb0(%in: f32 loc("Add#7"), %in_4: f32 loc("Add#7"), %out: f32 loc("Add#7")):
      %12 = arith.addf %in, %in_4 : f32 loc("Add#7")
      linalg.yield %12 : f32 loc("Add#7")
    } -> tensor<1x2x8x8xf32> loc("Add#7")
    %8 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%7 : tensor<1x2x8x8xf32>) outs(%4 : tensor<1x2x8x8xf32>) {
    ^bb0(%in: f32 loc("Mul#9"), %out: f32 loc("Mul#9")):
      %12 = arith.truncf %in : f32 to f16 loc("Mul#9")
      %13 = arith.extf %12 : f16 to f32 loc("Mul#9")
      linalg.yield %13 : f32 loc("Mul#9")
    } -> tensor<1x2x8x8xf32> loc("Mul#9")
    %9 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%8, %3 : tensor<1x2x8x8xf32>, tensor<8xf32>) outs(%4 : tensor<1x2x8x8xf32>) {
    ^bb0(%in: f32 loc("Mul#9"), %in_4: f32 loc("Mul#9"), %out: f32 loc("Mul#9")):
      %12 = arith.mulf %in, %in_4 : f32 loc("Mul#9")
      linalg.yield %12 : f32 loc("Mul#9")
    } -> tensor<1x2x8x8xf32> loc("Mul#9")
    %10 = tensor.empty() : tensor<1x2x8x8xf16> loc("Mul#9")
    %11 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>, affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%9 : tensor<1x2x8x8xf32>) outs(%10 : tensor<1x2x8x8xf16>) {
    ^bb0(%in: f32 loc("Mul#9"), %out: f16 loc("Mul#9")):
      %12 = arith.truncf %in : f32 to f16 loc("Mul#9")
      linalg.yield %12 : f16 loc("Mul#9")
    } -> tensor<1x2x8x8xf16> loc("Mul#9")
    %reinterpret_cast_3 = memref.reinterpret_cast %arg4 to offset: [0], sizes: [1, 2, 8, 8], strides: [128, 64, 8, 1] : memref<128xf16> to memref<1x2x8x8xf16> loc(fused["Resize#4", "Add#7", "Mul#9"])
    bufferization.materialize_in_destination %11 in writable %reinterpret_cast_3 : (tensor<1x2x8x8xf16>, memref<1x2x8x8xf16>) -> () loc(fused["Resize#4", "Add#7", "Mul#9"])
    return loc(unknown)
  } loc(unknown)
} loc(unknown)
