"""Open extents in the IR: in types, as values, and in the ops that check and define them.

A type spells the formula of each `?` in its encoding, and a value has its formula as an attribute.
Neither depends on where it stands, so passes move and copy them as they do constants.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mlir import ir

from stepwell.dialects.builtin import (
    CONTROL_FLOW,
    Shape,
    create,
    get_attribute,
    nested_operations,
    operations,
    per_context,
    producer,
    to_attribute,
)
from stepwell.dialects.extents import (
    Condition,
    Extent,
    Symbol,
    Symbolic,
    is_open,
    parse,
    spell,
    symbols_of,
)
from stepwell.dialects.scalar import INTEGER_PREDICATES
from stepwell.runtime.errors import ModelError

OPEN = "stepwell.open"  # on a module that has open extents
FORMULA = "stepwell.extent"  # on the op that gives an open extent's value
DYNAMIC = -(1 << 63)  # MLIR's `?`, as a size, a stride or an offset
_DEFINES, _ASSUMED, _SHORTCUT = "stepwell.defines", "stepwell.assumed", "stepwell.shortcut"
EXTENT_OP, _ASSERT = "builtin.unrealized_conversion_cast", "cf.assert"


def has_open_extents(module: ir.Module) -> bool:
    return OPEN in module.operation.attributes


# Types


def static_parts(extents: Sequence[Extent]) -> list[int]:
    return [DYNAMIC if isinstance(each, Symbolic) else int(each) for each in extents]


def ranked_type(shape: Sequence[Extent], element: ir.Type) -> ir.Type:
    formulas = [spell(each) for each in shape if isinstance(each, Symbolic)]
    encoding = to_attribute(formulas) if formulas else None
    return ir.RankedTensorType.get(static_parts(shape), element, encoding)


@per_context
def shape_of(tensor_type: ir.Type) -> Shape:
    shape = tuple(tensor_type.shape)
    if DYNAMIC not in shape:
        return shape
    encoding = getattr(tensor_type, "encoding", None)
    listed = encoding if isinstance(encoding, ir.ArrayAttr) else ()
    formulas = [parse(each.value) for each in listed if isinstance(each, ir.StringAttr)]
    if len(formulas) != shape.count(DYNAMIC) or not all(map(is_open, formulas)):
        raise ModelError(
            f"the type {tensor_type} must give a formula for each `?`, "
            'as in tensor<?x4xf32, ["batch~1"]>.'
        )
    return tuple(formulas.pop(0) if n == DYNAMIC else n for n in shape)


# Values


def index_value(extent: Extent) -> ir.Value:
    index = ir.IndexType.get()
    if isinstance(extent, Symbolic):
        return create(EXTENT_OP, (), [index], **{FORMULA: ir.StringAttr.get(extent.text)}).result
    return create("arith.constant", [], [index], value=ir.IntegerAttr.get(index, extent)).result


def dynamic_parts(*listed: Sequence[Extent]) -> list[ir.Value]:
    """The operands that stand for the `?` of `static_parts`."""
    return [index_value(each) for extents in listed for each in extents if type(each) is Symbolic]


def is_extent(op: ir.Operation | None) -> bool:
    return op is not None and op.name == EXTENT_OP and FORMULA in op.attributes


def share_extents(block: ir.Block) -> None:
    """Leave each formula's first op with all its uses. Half of an open graph's ops are repeats."""
    first: dict[ir.Attribute, ir.Value] = {}
    for op in filter(is_extent, operations(block)):
        if (value := first.setdefault(op.attributes[FORMULA], op.result)) != op.result:
            op.result.replace_all_uses_with(value)


def read_extent(value: ir.Value) -> Extent | None:
    """The inverse of `index_value`."""
    if (op := producer(value)) is None:
        return None
    if op.name == "arith.constant" and isinstance(value.type, ir.IndexType):
        return int(op.attributes["value"].value)
    return parse(op.attributes[FORMULA].value) if is_extent(op) else None


def read_parts(static: Sequence[int], dynamic: list[ir.Value]) -> Shape | None:
    """Takes its operands off the front of `dynamic`. None if one of them is no extent."""
    parts = [read_extent(dynamic.pop(0)) if each == DYNAMIC else each for each in static]
    known = tuple(each for each in parts if each is not None)
    return known if len(known) == len(parts) else None


def symbols_in(op: ir.Operation) -> list[Symbol]:
    """Those that the values in `op` need, in the order of their names."""
    formulas = {each.attributes[FORMULA].value for each in nested_operations(op) if is_extent(each)}
    return sorted(symbols_of(*map(parse, formulas)), key=lambda each: each.name)


# Assertions


@dataclass(frozen=True)
class Requirement:
    """What a call's sizes must meet. It is checked as soon as they are known."""

    condition: Condition
    fault: str
    is_assumed: bool = False
    """The model may be valid without it, but then needs another program."""
    is_shortcut: bool = False
    """An assumption that the model's general program, also for all sizes, does without."""

    @staticmethod
    def of(op: ir.Operation) -> Requirement | None:
        if op.name != _ASSERT or _DEFINES in op.attributes:
            return None
        margin = _required_extent(op.operands[0].owner.operands[0])
        marks = (mark in op.attributes for mark in (_ASSUMED, _SHORTCUT))
        return Requirement(Condition(margin), op.attributes["msg"].value, *marks)

    def build(self) -> None:
        flags = {_ASSUMED: self.is_assumed, _SHORTCUT: self.is_shortcut}
        marks = {name: ir.UnitAttr.get() for name, is_set in flags.items() if is_set}
        _assert("sge", index_value(self.condition.margin), index_value(0), self.fault, **marks)


@dataclass(frozen=True)
class Definition:
    """Gives a symbol its value, for the ops that follow."""

    symbol: Extent
    source: ir.Value
    """An index, or the int64 scalar, as a tensor or in memory, that a kernel has computed."""

    @staticmethod
    def of(op: ir.Operation) -> Definition | None:
        if op.name != _ASSERT or _DEFINES not in op.attributes:
            return None
        value = op.operands[0].owner.operands[1]
        is_computed = read_extent(value) is None
        source = _scalar_behind(value) if is_computed else value
        return Definition(parse(str(get_attribute(op, _DEFINES))), source)

    @property
    def name(self) -> str:
        return repr(self.symbol)

    @property
    def formula(self) -> Extent | None:
        """None for a size that is computed from data."""
        return read_extent(self.source)

    def build(self) -> None:
        value, kind = self.source, self.source.type
        if isinstance(kind, ir.ShapedType):
            is_tensor = isinstance(kind, ir.RankedTensorType)
            name, at = ("tensor.extract", []) if is_tensor else ("memref.load", [index_value(0)])
            value = _marked(name, [value, *at], [kind.element_type]).result
            value = _marked("arith.index_cast", [value], [ir.IndexType.get()]).result
        marks = {_DEFINES: to_attribute(self.symbol)}
        _assert("eq", index_value(self.symbol), value, f"defines {self.name}", **marks)


def defined_in(block: ir.Block) -> frozenset[Symbol]:
    """Those of a loop's body have a value of their own in each iteration."""
    return symbols_of(*(each.symbol for each in map(Definition.of, operations(block)) if each))


def computed_symbols(ops: Sequence[ir.Operation]) -> set[str]:
    """The names of those that depend on data."""
    names = set[str]()
    for each in filter(None, map(Definition.of, ops)):
        if each.formula is None or any(used.name in names for used in symbols_of(each.formula)):
            names.add(each.name)
    return names


def _scalar_behind(value: ir.Value) -> ir.Value:
    for _ in "cast", "load":
        if (op := producer(value)) is None or not op.operands:
            raise ModelError("a definition must give a formula or a computed scalar. Restore it.")
        value = op.operands[0]
    return value


def _required_extent(value: ir.Value) -> Extent:
    if (extent := read_extent(value)) is None:
        raise ModelError("an assertion must compare an open extent with 0. Restore it.")
    return extent


def _assert(
    predicate: str, left: ir.Value, right: ir.Value, message: str, **marks: ir.Attribute
) -> None:
    number, boolean = INTEGER_PREDICATES.index(predicate), ir.IntegerType.get_signless(1)
    holds = _marked("arith.cmpi", [left, right], [boolean], predicate=to_attribute(number))
    _marked(_ASSERT, [holds.result], [], msg=to_attribute(message), **marks)


def _marked(
    name: str, operands: Sequence[ir.Value], results: Sequence[ir.Type], **attributes: ir.Attribute
) -> ir.Operation:
    """Like control flow, it stays in the entry point."""
    return create(name, operands, results, 0, **attributes, **{CONTROL_FLOW: ir.UnitAttr.get()})
