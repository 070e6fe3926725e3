"""Parses a large model without its large initializers' data, which stay where they are.

A protobuf message is a run of fields, and parsing those in any number of pieces gives the same.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import DecodeError

from stepwell.dialects.onnx.loading.external import LEAST_DEFERRED, note_held
from stepwell.runtime.files.held import CHUNK, Held

_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # wire types
_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER << 3 | _SIZED
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER << 3 | _SIZED
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER << 3 | _SIZED


class _Field(NamedTuple):
    tag: int
    start: int
    value_start: int
    end: int


def parse_around_weights(content: Held) -> onnx.ModelProto:
    """The model can read its weights for as long as something keeps `content`."""
    parser, model = _Parser(content), onnx.ModelProto()
    for graph in parser.merge_but(model, parser.fields(0, content.size), _GRAPH):
        model.graph.SetInParent()
        inside = parser.fields(graph.value_start, graph.end)
        for initializer in parser.merge_but(model.graph, inside, _INITIALIZER):
            parser.parse_tensor(model.graph.initializer.add(), initializer)
    return model


class _Parser:
    def __init__(self, content: Held) -> None:
        self._content = content
        self._chunk = functools.lru_cache(2)(functools.partial(_chunk, content))

    def parse_tensor(self, tensor: onnx.TensorProto, field: _Field) -> None:
        found = list(self.merge_but(tensor, self.fields(field.value_start, field.end), _RAW_DATA))
        for _, _, start, end in found[-1:]:
            if end - start < LEAST_DEFERRED or tensor.data_location or tensor.external_data:
                tensor.raw_data = self._bytes(start, end)
            else:
                note_held(tensor, self._content, start, end - start)

    def merge_but(self, message: Any, fields: Iterable[_Field], tag: int) -> Iterator[_Field]:
        """Gives the fields with that tag, in place of merging them."""
        for is_wanted, run in itertools.groupby(fields, lambda each: each.tag == tag):
            if is_wanted:
                yield from run
            else:
                listed = list(run)
                message.MergeFromString(self._bytes(listed[0].start, listed[-1].end))

    def fields(self, start: int, end: int) -> Iterator[_Field]:
        while start < end:
            tag, value_start = self._varint(start, end)
            if (kind := tag & 7) == _SIZED:
                size, value_start = self._varint(value_start, end)
            elif kind == _VARINT:
                size = self._varint(value_start, end)[1] - value_start
            else:
                size = _FIXED_BYTES.get(kind, end)
            if value_start + size > end or tag < 8:
                raise DecodeError
            yield _Field(tag, start, value_start, value_start + size)
            start = value_start + size

    def _varint(self, start: int, end: int) -> tuple[int, int]:
        """Its value, and where it ends."""
        value = 0
        for at in range(start, min(start + 10, end)):
            byte = self._chunk(at // CHUNK)[at % CHUNK]
            value |= (byte & 0x7F) << 7 * (at - start)
            if byte < 0x80:
                return value, at + 1
        raise DecodeError

    def _bytes(self, start: int, end: int) -> bytes:
        if start < end and start // CHUNK == (end - 1) // CHUNK:
            return self._chunk(start // CHUNK)[start % CHUNK :][: end - start]
        return self._content.read(start, end - start).tobytes()


def _chunk(content: Held, number: int) -> bytes:
    return content.read(number * CHUNK, min(CHUNK, content.size - number * CHUNK)).tobytes()
