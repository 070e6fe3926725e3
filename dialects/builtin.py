"""Contexts, types, attributes, and the few operations on IR that every pass needs."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, TypeVarTuple

import numpy as np
from mlir import ir

from stepwell.dialects.extents import Extent, Symbolic, spell
from stepwell.runtime.process.exits import stop_if_exiting

DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[Extent, ...]
Arguments = TypeVarTuple("Arguments")
T = TypeVar("T")

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

CONTROL_FLOW = "stepwell.control_flow"  # on an scf op whose blocks hold graphs, and not scalar code

_FLOATS = (FLOAT32, FLOAT64, FLOAT16)  # every other type is an integer in the IR
_DIALECTS = (
    "affine arith bufferization cf func gpu linalg llvm math memref nvgpu nvvm scf tensor vector"
)
_MEMOS: dict[ir.Context, dict[tuple[Any, ...], Any]] = {}  # of the contexts that are entered


@contextlib.contextmanager
def new_context() -> Iterator[ir.Context]:
    """Enter a fresh MLIR context. It has no threads of its own, so it survives a fork."""
    context = ir.Context(load_on_create_dialects=_DIALECTS.split())
    context.enable_multithreading(False)
    _MEMOS[context] = {}
    try:
        with context, ir.Location.unknown():
            yield context
    finally:
        del _MEMOS[context]


def per_context(function: Callable[[*Arguments], T]) -> Callable[[*Arguments], T]:
    """Memoise a function that makes or reads types and attributes, of which a model has few.

    They hold their context alive, so `functools.cache` would leak it. Ops and values are no keys:
    they change, and their addresses are used again.
    """

    @functools.wraps(function)
    def memoised(*arguments: *Arguments) -> T:
        if (memo := _MEMOS.get(ir.Context.current)) is None:
            return function(*arguments)
        result: T | None = memo.get(key := (function, arguments))
        if result is None:
            result = memo[key] = function(*arguments)
        return result

    return memoised


@per_context
def element_type(dtype: DType) -> ir.Type:
    """MLIR's integers are signless: the operations on them carry the sign."""
    if dtype in _FLOATS:
        return {2: ir.F16Type, 4: ir.F32Type, 8: ir.F64Type}[dtype.itemsize].get()
    return ir.IntegerType.get_signless(1 if dtype == BOOL else 8 * dtype.itemsize)


def stored_dtype(dtype: DType) -> DType:
    """Tensors hold booleans as bytes, as NumPy does. Vectors of i1 would be packed bits."""
    return INT8 if dtype == BOOL else dtype


def integer_like(dtype: DType) -> DType:
    """The signed integer type of the same size."""
    return np.dtype(f"i{dtype.itemsize}")


def ir_dtype(dtype: DType) -> DType:
    """What a tensor of `dtype` reads as, once it is in the IR."""
    return dtype if dtype in _FLOATS else integer_like(dtype)


@per_context
def dtype_of(element: ir.Type) -> DType:
    """The NumPy type of the same width. Integers and indices read as signed."""
    if isinstance(element, ir.FloatType):
        return np.dtype(f"f{element.width // 8}")
    if isinstance(element, ir.IndexType):
        return INT64
    return BOOL if element.width == 1 else np.dtype(f"i{element.width // 8}")


def number_attribute(value: float, dtype: DType) -> ir.Attribute:
    if dtype in _FLOATS:
        return ir.FloatAttr.get(element_type(dtype), float(value))
    signed = np.array(value, dtype).view(integer_like(dtype))
    return ir.IntegerAttr.get(element_type(dtype), int(signed))


def to_attribute(value: Any) -> ir.Attribute:
    """An attribute from booleans, extents, strings, and lists and dicts of them."""
    if isinstance(value, ir.Attribute):
        return value
    if isinstance(value, Symbolic):
        return ir.StringAttr.get(spell(value))
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    if isinstance(value, int):
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
    if isinstance(value, str):
        return ir.StringAttr.get(value)
    if isinstance(value, Mapping):
        return ir.DictAttr.get({name: to_attribute(item) for name, item in value.items()})
    return ir.ArrayAttr.get([to_attribute(item) for item in value])


def from_attribute(attribute: ir.Attribute) -> Any:
    """The inverse of `to_attribute`, with tuples for lists."""
    if isinstance(attribute, ir.DictAttr):
        return {entry.name: from_attribute(entry.attr) for entry in attribute}
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(from_attribute(item) for item in attribute)
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.StringAttr):
        return attribute.value
    return attribute


def get_attribute(op: ir.Operation, name: str, default: Any = None) -> Any:
    return from_attribute(op.attributes[name]) if name in op.attributes else default


def set_attribute(op: ir.Operation, name: str, value: Any) -> None:
    op.attributes[name] = to_attribute(value)


def create(
    name: str,
    operands: Sequence[ir.Value] = (),
    results: Sequence[ir.Type] = (),
    regions: int = 0,
    **attributes: ir.Attribute,
) -> ir.Operation:
    """A new op at the current insertion point and location."""
    stop_if_exiting()
    return ir.Operation.create(name, results, operands, attributes, None, regions).operation


def operations(block: ir.Block) -> list[ir.Operation]:
    """A snapshot of a block's ops, which stays valid while the block is rewritten."""
    return [view.operation for view in block.operations]


def body(op: ir.Operation) -> ir.Block:
    return op.regions[0].blocks[0]


def nested_operations(op: ir.Operation) -> list[ir.Operation]:
    """`op` and everything inside it, inner ops first."""
    # The callback runs no Python, in which Ctrl-C would be raised and turned into a RuntimeError.
    found: dict[ir.Operation, ir.WalkResult]
    found = collections.defaultdict(itertools.repeat(ir.WalkResult.ADVANCE).__next__)
    op.walk(found.__getitem__)
    return list(found)


def nested_values(op: ir.Operation) -> list[ir.Value]:
    """Every result and block argument in `op`."""
    ops = nested_operations(op)
    blocks = (block for each in ops for region in each.regions for block in region)
    return [*(r for each in ops for r in each.results), *(a for b in blocks for a in b.arguments)]


def producer(value: ir.Value) -> ir.Operation | None:
    """The op that makes `value`; None for a block argument."""
    owner = value.owner
    return None if isinstance(owner, ir.Block) else owner.operation


def users(value: ir.Value) -> list[ir.Operation]:
    """The ops of `value`'s own block that use it, as an operand or from inside a region."""
    op = producer(value)
    home = value.owner if op is None else op.block

    def at_home(user: ir.Operation) -> ir.Operation:
        while user.block != home:
            user = user.parent
        return user

    return list(dict.fromkeys(at_home(use.owner.operation) for use in value.uses))


def is_used(value: ir.Value) -> bool:
    return next(value.uses, None) is not None


def free_values(op: ir.Operation) -> list[ir.Value]:
    """What `op` takes from outside itself: its operands, and the values its regions capture."""
    if not len(op.regions):
        return list(dict.fromkeys(op.operands))
    inner = nested_operations(op)[:-1]
    defined = {result for each in inner for result in each.results}
    for block in {each.block for each in inner}:
        defined.update(block.arguments)
    used = [operand for each in [op, *inner] for operand in each.operands]
    return [value for value in dict.fromkeys(used) if value not in defined]


def clone(op: ir.Operation, mapping: dict[ir.Value, ir.Value]) -> ir.Operation:
    """Copy `op` to the insertion point, through `mapping`, and add its results to `mapping`."""
    copy = op.clone().operation
    for each in nested_operations(copy):
        for position, operand in enumerate(each.operands):
            if operand in mapping:
                each.operands[position] = mapping[operand]
    mapping.update(zip(op.results, copy.results, strict=True))
    return copy


def erase_unused(block: ir.Block) -> None:
    """Erase the ops whose results nothing uses. The ops must be free of side effects."""
    for op in reversed(operations(block)):
        count = len(op.results)
        if count and not (is_used(op.result) if count == 1 else any(map(is_used, op.results))):
            op.erase()
        elif CONTROL_FLOW in op.attributes:
            for inner in (inner for region in op.regions for inner in region):
                erase_unused(inner)


@contextlib.contextmanager
def before(op: ir.Operation) -> Iterator[None]:
    """Build in front of `op`, at its location."""
    with ir.InsertionPoint(op), op.location:
        yield


def node_names(location: ir.Location) -> list[str]:
    """The ONNX nodes that a location names."""
    if location.is_a_name():
        return [location.name_str]
    parts = location.locations if location.is_a_fused() else []
    return [name for part in parts for name in node_names(part)]
