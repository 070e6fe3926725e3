module attributes {stepwell.machine = {cpu = "x86-64-v2", features = "", l1_bytes = 32768 : i64, l2_bytes = 524288 : i64, threads = 2 : i64, triple = "x86_64-unknown-linux-gnu", vector_bytes = 16 : i64, vector_registers = 16 : i64}} {
  func.func @prepare(%arg0: memref<16384xi8> {stepwell.copied = []} loc(unknown), %arg1: memref<16384xi8> {stepwell.shape = [64, 64], stepwell.weight = "w_"} loc(unknown), %arg2: memref<0xi8> loc(unknown)) {
    %c0 = arith.constant 0 : index loc("MatMul#0")
    %view = memref.view %arg1[%c0][] {stepwell.allocation = 0 : i64} : memref<16384xi8> to memref<4096xf32> loc("MatMul#0")
    %c0_0 = arith.constant 0 : index loc("MatMul#0")
    %view_1 = memref.view %arg0[%c0_0][] {stepwell.allocation = 1 : i64} : memref<16384xi8> to memref<4096xf32> loc("MatMul#0")
    call @map_569b8707283b(%view, %view_1) {stepwell.nodes = ["MatMul#0"]} : (memref<4096xf32>, memref<4096xf32>) -> () loc("MatMul#0")
    return loc(unknown)
  } loc(unknown)
  func.func @main(%arg0: memref<16384xi8> {stepwell.copied = []} loc(unknown), %arg1: memref<16384xi8> {stepwell.dtype = "float32", stepwell.input = "x", stepwell.shape = [64, 64]} loc(unknown), %arg2: memref<16384xi8> {stepwell.dtype = "float32", stepwell.output = "y", stepwell.shape = [64, 64]} loc(unknown), %arg3: memref<0xi8> loc(unknown)) {
    %c0 = arith.constant 0 : index loc(fused["MatMul#0", "Relu#1"])
    %view = memref.view %arg1[%c0][] {stepwell.allocation = 0 : i64} : memref<16384xi8> to memref<4096xf32> loc(fused["MatMul#0", "Relu#1"])
    %c0_0 = arith.constant 0 : index loc(fused["MatMul#0", "Relu#1"])
    %view_1 = memref.view %arg0[%c0_0][] {stepwell.allocation = 2 : i64} : memref<16384xi8> to memref<4096xf32> loc(fused["MatMul#0", "Relu#1"])
    %c0_2 = arith.constant 0 : index loc(fused["MatMul#0", "Relu#1"])
    %view_3 = memref.view %arg2[%c0_2][] {stepwell.allocation = 1 : i64} : memref<16384xi8> to memref<4096xf32> loc(fused["MatMul#0", "Relu#1"])
    call @contraction_c5c920b9d08f(%view, %view_1, %view_3) {stepwell.nodes = ["MatMul#0", "Relu#1"]} : (memref<4096xf32>, memref<4096xf32>, memref<4096xf32>) -> () loc(fused["MatMul#0", "Relu#1"])
    return loc(unknown)
  } loc(unknown)
  func.func @map_569b8707283b(%arg0: memref<4096xf32> loc(unknown), %arg1: memref<4096xf32> loc(unknown)) {
    %reinterpret_cast = memref.reinterpret_cast %arg0 to offset: [0], sizes: [64, 64], strides: [64, 1] : memref<4096xf32> to memref<64x64xf32> loc("MatMul#0")
    %0 = bufferization.to_tensor %reinterpret_cast restrict : memref<64x64xf32> to tensor<64x64xf32> loc("MatMul#0")
    %1 = tensor.empty() : tensor<8x64x8xf32> loc("MatMul#0")
    %2 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2) -> (d1, d0 * 8 + d2)>, affine_map<(d0, d1, d2) -> (d0, d1, d2)>], iterator_types = ["parallel", "parallel", "parallel"]} ins(%0 : tensor<64x64xf32>) outs(%1 : tensor<8x64x8xf32>) {
    ^bb0(%in: f32 loc("MatMul#0"), %out: f32 loc("MatMul#0")):
      linalg.yield %in : f32 loc("MatMul#0")
    } -> tensor<8x64x8xf32> loc("MatMul#0")
    %reinterpret_cast_0 = memref.reinterpret_cast %arg1 to offset: [0], sizes: [8, 64, 8], strides: [512, 8, 1] : memref<4096xf32> to memref<8x64x8xf32> loc("MatMul#0")
    bufferization.materialize_in_destination %2 in writable %reinterpret_cast_0 : (tensor<8x64x8xf32>, memref<8x64x8xf32>) -> () loc("MatMul#0")
    return loc(unknown)
  } loc(unknown)
  func.func @contraction_c5c920b9d08f(%arg0: memref<4096xf32> loc(unknown), %arg1: memref<4096xf32> loc(unknown), %arg2: memref<4096xf32> loc(unknown)) {
    %reinterpret_cast = memref.reinterpret_cast %arg0 to offset: [0], sizes: [64, 64], strides: [64, 1] : memref<4096xf32> to memref<64x64xf32> loc(fused["MatMul#0", "Relu#1"])
    %0 = bufferization.to_tensor %reinterpret_cast restrict : memref<64x64xf32> to tensor<64x64xf32> loc(fused["MatMul#0", "Relu#1"])
    %reinterpret_cast_0 = memref.reinterpret_cast %arg1 to offset: [0], sizes: [8, 64, 8], strides: [512, 8, 1] : memref<4096xf32> to memref<8x64x8xf32> loc(fused["MatMul#0", "Relu#1"])
    %1 = bufferization.to_tensor %reinterpret_cast_0 restrict : memref<8x64x8xf32> to tensor<8x64x8xf32> loc(fused["MatMul#0", "Relu#1"])
    %cst = arith.constant 0.000000e+00 : f32 loc("MatMul#0")
    %2 = tensor.empty() : tensor<64x64xf32> loc("MatMul#0")
    %3 = linalg.fill ins(%cst : f32) outs(%2 : tensor<64x64xf32>) -> tensor<64x64xf32> loc("MatMul#0")
    %4 = linalg.generic {indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d2)>, affine_map<(d0, d1, d2) -> (d1 floordiv 8, d2, d1 mod 8)>, affine_map<(d0, d1, d2) -> (d0, d1)>], iterator_types = ["parallel", "parallel", "reduction"]} ins(%0, %1 : tensor<64x64xf32>, tensor<8x64x8xf32>) outs(%3 : tensor<64x64xf32>) {
    ^bb0(%in: f32 loc("MatMul#0"), %in_2: f32 loc("MatMul#0"), %out: f32 loc("MatMul#0")):
      %6 = arith.mulf %in, %in_2 : f32 loc("MatMul#0")
      %7 = arith.addf %out, %6 : f32 loc("MatMul#0")
      linalg.yield %7 : f32 loc("MatMul#0")
    } -> tensor<64x64xf32> loc("MatMul#0")
    %5 = linalg.generic {indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>, affine_map<(d0, d1) -> (d0, d1)>], iterator_types = ["parallel", "parallel"]} ins(%4 : tensor<64x64xf32>) outs(%2 : tensor<64x64xf32>) {
    ^bb0(%in: f32 loc("Relu#1"), %out: f32 loc("Relu#1")):
      %6 = arith.cmpf olt, %in, %cst : f32 loc("Relu#1")
      %7 = arith.select %6, %cst, %in : f32 loc("Relu#1")
      linalg.yield %7 : f32 loc("Relu#1")
    } -> tensor<64x64xf32> loc("Relu#1")
    %reinterpret_cast_1 = memref.reinterpret_cast %arg2 to offset: [0], sizes: [64, 64], strides: [64, 1] : memref<4096xf32> to memref<64x64xf32> loc(fused["MatMul#0", "Relu#1"])
    bufferization.materialize_in_destination %5 in writable %reinterpret_cast_1 : (tensor<64x64xf32>, memref<64x64xf32>) -> () loc(fused["MatMul#0", "Relu#1"])
    return loc(unknown)
  } loc(unknown)
} loc(unknown)
