"""Buffers after memory planning: flat memrefs, cut from byte arrays and viewed with strides."""

from collections.abc import Callable

from mlir import ir

from stepwell.dialects.builtin import (
    DType,
    Shape,
    create,
    element_type,
    get_attribute,
    producer,
    to_attribute,
)
from stepwell.dialects.extents import Extent, is_open
from stepwell.dialects.ir.layout import Strided
from stepwell.dialects.ir.sizes import index_value, static_parts
from stepwell.dialects.ir.tensor import boxed, read_box, tensor_type

ALIGNED = "llvm.align"  # on a kernel's argument: a number of bytes that divides its address


def alignment_of(argument: ir.Value) -> int:
    owner = argument.owner
    roles = get_attribute(owner.owner, "arg_attrs", ()) if isinstance(owner, ir.Block) else ()
    return int(roles[argument.arg_number].get(ALIGNED, 1)) if roles else 1


def flat_type(length: int, dtype: DType) -> ir.Type:
    return ir.MemRefType.get(static_parts([length]), element_type(dtype))


def bytes_type(size: int) -> ir.Type:
    return ir.MemRefType.get(static_parts([size]), ir.IntegerType.get_signless(8))


def define_global(name: str, buffer_type: ir.Type, content: ir.Attribute) -> None:
    """A private, read-only buffer."""
    create(
        "memref.global",
        sym_name=ir.StringAttr.get(name),
        sym_visibility=ir.StringAttr.get("private"),
        type=ir.TypeAttr.get(buffer_type),
        initial_value=content,
        constant=ir.UnitAttr.get(),
    )


def declare_global(name: str, buffer_type: ir.Type, alignment: int) -> None:
    """A buffer that is defined elsewhere."""
    symbol, boundary = ir.StringAttr.get(name), to_attribute(alignment)
    create("memref.global", sym_name=symbol, type=ir.TypeAttr.get(buffer_type), alignment=boundary)


def get_global(name: str, buffer_type: ir.Type) -> ir.Value:
    attributes = {"name": ir.FlatSymbolRefAttr.get(name)}
    return ir.Operation.create("memref.get_global", [buffer_type], [], attributes).result


def view(
    block: ir.Value,
    byte_offset: ir.Value,
    shape: Shape,
    element: ir.Type,
    value_of: Callable[[Extent], ir.Value] = index_value,
) -> ir.Operation:
    """A part of an array of bytes, as a contiguous memref."""
    result = ir.MemRefType.get(static_parts(shape), element)
    sizes = map(value_of, filter(is_open, shape))
    return create("memref.view", [block, byte_offset, *sizes], [result])


def with_strides(flat: ir.Value, layout: Strided, offset: int = 0) -> ir.Value:
    (start,), shape, strides = map(static_parts, ([offset], layout.shape, layout.strides))
    plain = layout.is_contiguous and offset == 0
    attribute = None if plain else ir.StridedLayoutAttr.get(start, strides)
    result = ir.MemRefType.get(shape, flat.type.element_type, attribute)
    operands, attributes = boxed([flat], [offset], layout.shape, layout.strides)
    return create("memref.reinterpret_cast", operands, [result], 0, **attributes).result


def read_strides(value: ir.Value) -> tuple[ir.Value, Strided, int] | None:
    """The arguments of `with_strides`, if that made `value`."""
    op = producer(value)
    if op is None or op.name != "memref.reinterpret_cast" or not (box := read_box(op, 1)):
        return None
    (offset,), shape, strides = box
    return op.operands[0], Strided(shape, strides), offset


def to_tensor(buffer: ir.Value, shape: Shape, dtype: DType) -> ir.Value:
    """A buffer's contents, which bufferization may read in place but will never write."""
    result, restrict = tensor_type(shape, dtype), ir.UnitAttr.get()
    return create("bufferization.to_tensor", [buffer], [result], restrict=restrict).result


def materialize(tensor: ir.Value, buffer: ir.Value) -> None:
    create("bufferization.materialize_in_destination", [tensor, buffer], writable=ir.UnitAttr.get())
