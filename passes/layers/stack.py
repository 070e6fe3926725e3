"""Finds a stack of layers that compute the same function of their own arguments.

Each layer takes one tensor from the layer before it. All else that it reads is an argument of
@main, or is the same value for every layer, as a mask is.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from mlir import ir

from stepwell.dialects.builtin import body, operations, producer, users
from stepwell.dialects.ir import control, func
from stepwell.dialects.ir.func import Function
from stepwell.dialects.linalg import Generic
from stepwell.dialects.views.contraction import Contraction
from stepwell.passes.graph.rewriting import reduced_loops

_FEWEST_LAYERS, _FEWEST_GENERICS = 5, 4
_MOST_PERIODS = 6  # layers that look alike may take turns, as those with a local window do

_Ends = tuple[ir.Value, ir.Value]  # what a layer takes, and what it gives
Match = dict[ir.Value, ir.Value]
"""From the template's values to another layer's. A value that they share maps to itself."""


@dataclass(frozen=True)
class Stack:
    """The template makes `result` from `source`. Its copies follow it, one after another.

    A further layer stands on either side, so passes meet the template among its usual neighbours.
    """

    source: ir.Value
    result: ir.Value
    copies: Sequence[Match]

    @staticmethod
    def of(main: Function) -> Stack | None:
        """Only one whose copies are a third of the graph."""
        generics = [op for op in main.operations if op.name == "linalg.generic" and op.results]
        matcher = _Matcher(main)
        for run, period in itertools.islice(_periodic_runs(generics), _MOST_PERIODS):
            for first in range(run.start + period, run.start + 2 * period):
                ends = [op.results[0] for op in generics[first : run.stop - period : period]]
                following = generics[first + 1 : first + period + 1]
                if len(ends) > 2 and _is_residual(ends[0], following):
                    copies = matcher.copies(ends)
                    if 3 * len(copies) * period >= len(generics):
                        return Stack(ends[0], ends[1], copies)
        return None


def own_values(match: Match) -> set[ir.Value]:
    return {value for value, other in match.items() if value != other}


def _periodic_runs(generics: Sequence[ir.Operation]) -> Iterator[tuple[range, int]]:
    """Where ops look as those one period later do, through the middle and half of the graph."""
    looks = [hash((op.results[0].type, op.attributes["indexing_maps"])) for op in generics]
    count, middle = len(looks), len(looks) // 2
    for period in range(_FEWEST_GENERICS, count // _FEWEST_LAYERS + 1):
        start = stop = middle
        while start and looks[start - 1] == looks[start - 1 + period]:
            start -= 1
        while stop + period < count and looks[stop] == looks[stop + period]:
            stop += 1
        if 2 * (stop + period - start) >= count:
            yield range(start, stop + period), period


def _is_residual(value: ir.Value, following: Sequence[ir.Operation]) -> bool:
    """Whether it is read on both sides of a product, and so is stored however ops are fused."""
    readers = set(users(value))
    places = [number for number, op in enumerate(following) if op in readers]
    is_read_earlier = len(readers) > len(places)  # through a reshape
    between = following[0 if is_read_earlier else places[0] : places[-1]] if places else ()
    return any(Contraction.of(Generic.of(op)) for op in filter(reduced_loops, between))


class _Matcher:
    def __init__(self, main: Function) -> None:
        self._main = main
        self._template = functools.cache(_structure)

    @functools.cached_property
    def _inputs(self) -> set[ir.Value]:
        roles = zip(self._main.arguments, self._main.argument_roles, strict=True)
        return {value for value, role in roles if func.INPUT in role}

    def copies(self, ends: Sequence[ir.Value]) -> list[Match]:
        """Of the layer between the first two ends, up to the first layer that differs."""
        template, *others = itertools.pairwise(ends)
        found: list[Match] = []
        for match in (self._match(template, other) for other in others):
            if not match or (found and own_values(match) != own_values(found[0])):
                break
            found.append(match)
        return found

    def _match(self, template: _Ends, layer: _Ends) -> Match:
        """Walks back from both results in step. Empty where the two layers differ."""
        found, pending = {template[0]: layer[0]}, [(template[1], layer[1])]
        while pending:
            value, other = pending.pop()
            if value in found:
                if found[value] != other:
                    return {}
                continue
            found[value] = other
            if value == other:
                continue
            op, twin = producer(value), producer(other)
            if op is None or twin is None:
                is_alike = (value in self._inputs) == (other in self._inputs)
                if op is not twin or not is_alike or value.type != other.type:
                    return {}
                continue
            (form, operands), (other_form, others) = self._template(op), _structure(twin)
            if form != other_form or op.is_before_in_block(template[0].owner):
                return {}
            pending += zip(operands, others, strict=True)
        return found


def _structure(op: ir.Operation) -> tuple[list[Hashable], list[ir.Value]]:
    """All that there is to an op but the values that it reads from outside, and those values.

    Control flow, and an op with several results or with loops inside, equals only itself.
    """
    operands, regions = list(op.operands), len(op.regions)
    if regions > 1 or len(op.results) != 1 or control.is_marked(op):
        return [op], operands
    form: list[Hashable] = [op.name, op.result.type, len(operands), *op.attributes.items()]
    numbers = {value: n for n, value in enumerate(body(op).arguments)} if regions else {}
    for inner in operations(body(op)) if regions else ():
        form += [inner if len(inner.regions) else inner.name, *inner.attributes.items()]
        for value in inner.operands:
            form.append(number := numbers.get(value))
            operands += [value] * (number is None)
        for value in inner.results:
            form.append(value.type)
            numbers[value] = len(numbers)
    return form, operands
