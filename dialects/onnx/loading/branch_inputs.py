"""Lets an input that only one branch of an If reads have other lengths where that is not taken.

A merged decoder's first step is fed such placeholders: empty keys, whose length has the name of
the encoder's.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

import onnx

from stepwell.dialects.extents import Extent, Symbol, bound, symbol, symbols_of
from stepwell.dialects.onnx.loading.dimensions import unused_name
from stepwell.dialects.onnx.loading.library import subgraphs
from stepwell.runtime.program import TensorSpec

_Reader: TypeAlias = tuple[int, int] | None
"""The numbers of an If and of its branch. None stands for the whole graph."""


def with_own_lengths(
    graph: onnx.GraphProto, inputs: Sequence[TensorSpec]
) -> tuple[list[TensorSpec], dict[str, Extent]]:
    """The inputs with new symbols for such lengths, and what each must equal where it is read."""
    readers, sharers = _sole_readers(graph), defaultdict[Symbol, dict[_Reader, None]](dict)
    for spec in inputs:
        for each in sorted(symbols_of(*spec.shape), key=lambda each: each.name):
            sharers[each][readers.get(spec.name)] = None
    batches = symbols_of(*(spec.shape[0] for spec in inputs if spec.shape))
    taken, equals = {each.name for each in sharers}, {}
    own = defaultdict[_Reader, dict[str, Extent]](dict)
    for each, listed in sharers.items():
        keeper = None if None in listed else next(iter(listed))
        for reader in (other for other in listed if other != keeper and each not in batches):
            taken.add(name := unused_name(each.name, taken))
            own[reader][each.name] = symbol(name, each.typical)
            if keeper is None:
                equals[name] = symbol(each.name, each.typical)
    renamed = [
        replace(spec, shape=tuple(bound(n, own[readers.get(spec.name)]) for n in spec.shape))
        for spec in inputs
    ]
    return renamed, equals


def _sole_readers(graph: onnx.GraphProto) -> dict[str, _Reader]:
    if all(node.op_type != "If" for node in graph.node):
        return {}
    readers: dict[str, _Reader] = dict.fromkeys(value.name for value in graph.output)
    for position, node in enumerate(graph.node):
        readers |= dict.fromkeys(node.input)
        for side, body in enumerate(subgraphs(node)):
            reader = (position, side) if node.op_type == "If" else None
            for name in _names_read(body):
                readers[name] = reader if readers.get(name, reader) == reader else None
    return readers


def _names_read(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (value.name for value in graph.output)
    for node in graph.node:
        yield from node.input
        for body in subgraphs(node):
            yield from _names_read(body)
