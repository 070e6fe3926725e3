"""Einsum, as transposes and batched matrix products, so that it shares MatMul's fast path."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from stepwell.dialects.extents import hint
from stepwell.dialects.ir.tensor import Tensor, reshape
from stepwell.dialects.linalg import Point, compute, reduce, transpose
from stepwell.dialects.onnx.conversion.node import Node, converts
from stepwell.dialects.onnx.operators.common.delegation import convert_as
from stepwell.dialects.scalar import Expr

_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"
_EQUATION = re.compile(rf"{_TERM}(,{_TERM})*(->{_TERM})?")


@dataclass(frozen=True, eq=False)
class _Operand:
    tensor: Tensor
    labels: Sequence[str]
    """One for each axis. The axes of an ellipsis are numbered, from the last one back."""

    @property
    def extents(self) -> dict[str, int]:
        return dict(zip(self.labels, self.tensor.shape, strict=True))

    def at(self, labels: Sequence[str], point: Point) -> Expr:
        return self.tensor[[point[labels.index(label)] for label in self.labels]]

    def keeping(self, wanted: Collection[str]) -> _Operand:
        """The diagonal of each repeated label, summed over those that are not wanted."""
        extents = self.extents
        kept = [label for label in extents if label in wanted]
        summed = [label for label in extents if label not in wanted]
        if kept == list(self.labels):
            return self
        shape, window = ([extents[label] for label in each] for each in (kept, summed))
        return _Operand(
            reduce("add", shape, window, lambda at, n: self.at(kept + summed, at + n)), kept
        )

    def grouped(self, *groups: Sequence[str]) -> Tensor:
        """With one axis for each group of labels."""
        ordered = transpose(self.tensor, [self.labels.index(n) for group in groups for n in group])
        return reshape(ordered, [math.prod(self.extents[n] for n in group) for group in groups])


@converts("Einsum")
def einsum(node: Node) -> Tensor:
    terms, output = _parse(node)
    extents = _extents(node, terms)
    operands = [_operand(node, *pair, extents) for pair in zip(node.inputs, terms, strict=True)]
    operands = [each.keeping(_needed(operands, output, [each])) for each in operands]
    while len(operands) > 1:
        pair = min(
            itertools.combinations(operands, 2),
            key=lambda two: hint(math.prod((two[0].extents | two[1].extents).values())),
        )
        product = _contract(node, *pair, _needed(operands, output, pair))
        operands = [product, *(each for each in operands if each not in pair)]
    ordered = operands[0].grouped(*([label] for label in output if extents[label] != 1))
    return reshape(ordered, [extents[label] for label in output])


def _parse(node: Node) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand's axes, and of the result's."""
    equation = node.attribute("equation").replace(" ", "")
    given, arrow, wanted = equation.replace("...", ".").partition("->")
    texts = given.split(",")
    if not _EQUATION.fullmatch(equation) or len(texts) != len(node.inputs):
        node.invalid(f"{equation!r} is not an equation for {len(node.inputs)} operand(s)")
    hidden = [
        t.rank - len(text.replace(".", "")) for t, text in zip(node.inputs, texts, strict=True)
    ]
    for text, count, tensor in zip(texts, hidden, node.inputs, strict=True):
        if count < 0 or (count and "." not in text):
            node.invalid(f"{equation!r} does not suit an operand of shape {list(tensor.shape)}")
    if not arrow:
        wanted = "." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    if len(set(wanted)) != len(wanted) or not set(wanted) <= {*given, "."}:
        node.invalid(f"the result of {equation!r} repeats a label, or has one that no operand has")
    return list(map(_labels, texts, hidden)), _labels(wanted, max(hidden))


def _labels(text: str, hidden: int) -> list[str]:
    before, ellipsis, after = text.partition(".")
    return [*before, *map(str, reversed(range(hidden if ellipsis else 0))), *after]


def _extents(node: Node, terms: Sequence[Sequence[str]]) -> Mapping[str, int]:
    """As in NumPy, an extent of 1 broadcasts against another operand's."""
    extents: dict[str, int] = {}
    for labels, tensor in zip(terms, node.inputs, strict=True):
        own = dict(zip(labels, tensor.shape, strict=True))
        problem = f"a repeated label names unequal axes of shape {list(tensor.shape)}"
        node.require_equal(tensor.shape, [own[label] for label in labels], problem)
        for label, extent in own.items():
            known = extents.get(label, 1)
            problem = f"one label names axes of extents {known} and {extent}"
            extents[label] = node.broadcast_extent(problem, known, extent)
    return extents


def _operand(
    node: Node, tensor: Tensor, labels: Sequence[str], extents: Mapping[str, int]
) -> _Operand:
    """Without its axes of extent 1. An open one that may be 1 is stretched instead."""
    axes = [axis for axis, extent in enumerate(tensor.shape) if extent != 1]
    own, kept = reshape(tensor, [tensor.shape[n] for n in axes]), [labels[n] for n in axes]
    if (shape := tuple(extents[label] for label in kept)) == own.shape:
        return _Operand(own, kept)
    return _Operand(compute(shape, lambda at: node.element(own, at, shape)), kept)


def _needed(
    operands: Sequence[_Operand], output: Sequence[str], apart: Sequence[_Operand]
) -> set[str]:
    """The labels of the result, and of the operands that are not set `apart`."""
    return set(output).union(*(each.labels for each in operands if each not in apart))


def _contract(node: Node, left: _Operand, right: _Operand, wanted: Collection[str]) -> _Operand:
    shared = [label for label in left.labels if label in right.labels]
    batch, inner = [n for n in shared if n in wanted], [n for n in shared if n not in wanted]
    rows, columns = ([n for n in each.labels if n not in shared] for each in (left, right))
    labels, extents = batch + rows + columns, left.extents | right.extents
    shape, stacked = [extents[label] for label in labels], [[label] for label in batch]
    if not inner:
        return _Operand(compute(shape, lambda p: left.at(labels, p) * right.at(labels, p)), labels)
    matrices = [left.grouped(*stacked, rows, inner), right.grouped(*stacked, inner, columns)]
    return _Operand(reshape(convert_as(node, "MatMul", *matrices), shape), labels)
