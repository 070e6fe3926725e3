"""The instructions that multiply packed operands, for each type that they may have."""

import itertools

from mlir import ir
from mlir.dialects import llvm, nvgpu, nvvm, vector

from stepwell.dialects.builtin import FLOAT32, INT32, DType, create, element_type, number_attribute
from stepwell.passes.cuda.gemm import Gemm

WORD_BYTES = 4
CORNERS = [list(corner) for corner in itertools.product((0, 1), repeat=2)]
"""A lane's totals of one mma, in the order of their registers."""


def zero_matrix(rows: int, columns: int, dtype: DType = FLOAT32) -> ir.Value:
    zero = number_attribute(0, dtype)
    value = ir.DenseElementsAttr.get_splat(ir.VectorType.get([rows, columns], zero.type), zero)
    return create("arith.constant", [], [value.type], value=value).result


def registers_type(count: int, dtype: DType) -> ir.Type:
    return ir.Type.parse(f"!llvm.struct<({', '.join([str(element_type(dtype))] * count)})>")


def mma(gemm: Gemm, left: ir.Value, right: ir.Value, total: ir.Value) -> ir.Value:
    """A warp's 16x8 product over 32 bytes of depth. Each row of an operand is one register."""
    depth = 2 * gemm.piece
    if not gemm.is_integer:
        tf32 = gemm.left.dtype == FLOAT32
        return nvgpu.mma_sync(total.type, left, right, total, [16, 8, depth], tf32_enabled=tf32)
    # nvgpu's op would take both operands as signed, and would saturate.
    left_type, right_type = (nvvm.MMATypes[name] for name in gemm.operand_types)
    sums = nvvm.mma_sync(
        registers_type(len(CORNERS), INT32),
        ir.Attribute.parse(f"#nvvm.shape<m = 16, n = 8, k = {depth}>"),
        nvvm.MMALayout.row,
        nvvm.MMALayout.col,
        _words(left),
        _words(right),
        [vector.extract(total, [], corner) for corner in CORNERS],
        int_overflow_behavior=nvvm.MMAIntOverflow.wrapped,
        multiplicand_a_ptx_type=left_type,
        multiplicand_b_ptx_type=right_type,
    )
    for number, corner in enumerate(CORNERS):
        register = llvm.extractvalue(element_type(INT32), sums, [number])
        total = vector.insert(register, total, [], corner)
    return total


def _words(operand: ir.Value) -> list[ir.Value]:
    rows = (vector.extract(operand, [], [row]) for row in range(operand.type.shape[0]))
    return [llvm.bitcast(element_type(INT32), row) for row in rows]


def dp4a(gemm: Gemm, left: ir.Value, right: ir.Value, total: ir.Value) -> ir.Value:
    """`total`, plus the dot product of two vectors of four bytes."""
    kinds = nvvm.DotAccumulateType
    a, b = (kinds.SIGNED if name == "s8" else kinds.UNSIGNED for name in gemm.operand_types)
    return nvvm.dot_accumulate_4way(total.type, left, a, right, b, total)
