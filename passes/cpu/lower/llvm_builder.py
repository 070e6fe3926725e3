"""A builder of functions in the LLVM dialect, over pointers and integers."""

from collections.abc import Sequence
from typing import Any

from mlir import ir
from mlir.dialects import llvm

from stepwell.dialects.builtin import create, per_context, to_attribute

_DYNAMIC = -(1 << 31)  # among getelementptr's indices, the place of an operand


def pointer_type() -> ir.Type:
    return ir.Type.parse("!llvm.ptr")


def integer_type(bits: int = 64) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def declare(
    name: str, parameters: Sequence[ir.Type], result: ir.Type | None = None, **attributes: Any
) -> ir.Operation:
    """At the current insertion point."""
    signature = ir.Type.parse(f"!llvm.func<{result or 'void'} ({', '.join(map(str, parameters))})>")
    return llvm.LLVMFuncOp(name, ir.TypeAttr.get(signature), **attributes).operation


@per_context
def _indexing(index: int, element: ir.Type) -> dict[str, ir.Attribute]:
    indices = ir.DenseI32ArrayAttr.get([index])
    return {"rawConstantIndices": indices, "elem_type": ir.TypeAttr.get(element)}


class LlvmBuilder:
    """Gives a declared function its body. Each op goes to the end of the current block."""

    def __init__(self, function: ir.Operation, parameters: Sequence[ir.Type]) -> None:
        self._region, self.pointer, self.int64 = function.regions[0], pointer_type(), integer_type()
        self.enter(ir.Block.create_at_start(self._region, parameters))
        self.arguments = list(self._block.arguments)

    # Blocks

    @property
    def here(self) -> ir.InsertionPoint:
        return self._end

    def new_block(self, *arguments: ir.Type) -> ir.Block:
        return self._region.blocks.append(*arguments)

    def enter(self, block: ir.Block) -> None:
        """Blocks end up in the order in which they are entered."""
        block.append_to(self._region)
        self._block, self._end = block, ir.InsertionPoint(block)

    def jump(self, block: ir.Block, *arguments: ir.Value) -> None:
        llvm.BrOp(arguments, block, ip=self._end)

    def branch(self, condition: ir.Value, then: ir.Block, otherwise: ir.Block) -> None:
        llvm.CondBrOp(condition, [], [], then, otherwise, ip=self._end)

    def return_(self, value: ir.Value | None = None) -> None:
        llvm.ReturnOp(arg=value, ip=self._end)

    def call(self, name: str, *operands: ir.Value, result: ir.Type | None = None) -> ir.Value:
        """None, without a `result`."""
        return llvm.CallOp(result, operands, [], [], callee=name, ip=self._end).result

    # Values

    def integer(self, value: int, bits: int = 64) -> ir.Value:
        number = ir.IntegerAttr.get(self.int64 if bits == 64 else integer_type(bits), value)
        return self._value("mlir.constant", [], number.type, value=number)

    def arithmetic(self, op: str, left: ir.Value, right: ir.Value) -> ir.Value:
        return self._value(op, [left, right], left.type)

    def compare(self, predicate: str, left: ir.Value, right: ir.Value) -> ir.Value:
        number = to_attribute(int(llvm.ICmpPredicate[predicate]))
        return self._value("icmp", [left, right], integer_type(1), predicate=number)

    def select(self, condition: ir.Value, then: ir.Value, otherwise: ir.Value) -> ir.Value:
        return self._value("select", [condition, then, otherwise], then.type)

    def null(self) -> ir.Value:
        return self._value("mlir.zero", [], self.pointer)

    def address_of(self, symbol: str) -> ir.Value:
        name = ir.FlatSymbolRefAttr.get(symbol)
        return self._value("mlir.addressof", [], self.pointer, global_name=name)

    # Memory

    def allocate(self, count: int, element: ir.Type) -> ir.Value:
        """On the stack."""
        operands = [self.integer(count)]
        return self._value("alloca", operands, self.pointer, elem_type=ir.TypeAttr.get(element))

    def slot(self, table: ir.Value, position: int) -> ir.Value:
        """The address of one of an array of pointers."""
        return self._element([table], position, self.pointer)

    def offset(self, pointer: ir.Value, size: ir.Value) -> ir.Value:
        """In bytes."""
        return self._element([pointer, size], _DYNAMIC, integer_type(8))

    def load(self, address: ir.Value, result: ir.Type) -> ir.Value:
        return self._value("load", [address], result)

    def store(self, value: ir.Value, address: ir.Value) -> None:
        with self._end:
            create("llvm.store", [value, address])

    def _element(self, operands: Sequence[ir.Value], index: int, element: ir.Type) -> ir.Value:
        return self._value("getelementptr", operands, self.pointer, **_indexing(index, element))

    def _value(
        self, op: str, operands: Sequence[ir.Value], result: ir.Type, **attributes: ir.Attribute
    ) -> ir.Value:
        with self._end:
            return create(f"llvm.{op}", operands, [result], 0, **attributes).result
