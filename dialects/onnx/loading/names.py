"""Names that are not UTF-8, which protobuf hands over as bytes. They are given escapes."""

from collections.abc import Iterator
from typing import Any

import onnx

from stepwell.runtime.errors import ModelError


def has_undecodable_names(model: onnx.ModelProto) -> bool:
    return any(isinstance(text, bytes) for *_, text in _strings(model))


def escape_names(model: onnx.ModelProto) -> None:
    """The byte 0xff becomes the four characters \\xff."""
    found = list(_strings(model))
    originals = {text: text for *_, text in found if isinstance(text, str)}
    for message, field, position, text in (each for each in found if isinstance(each[-1], bytes)):
        escaped = text.decode(errors="backslashreplace")
        if originals.setdefault(escaped, text) != text:
            raise ModelError(
                f"the name {text!r} is not UTF-8, and another has its escaped form. Rename one."
            )
        if position is None:
            setattr(message, field, escaped)
        else:
            getattr(message, field)[position] = escaped


def _strings(model: onnx.ModelProto) -> Iterator[tuple[Any, str, int | None, Any]]:
    """Each string's message, field, position if the field is repeated, and value."""
    pending: list[Any] = [model]
    while pending:
        if isinstance(message := pending.pop(), onnx.TensorProto):  # listing would copy its data
            yield message, "name", None, message.name
            continue
        for field, value in message.ListFields():
            if field.type == field.TYPE_MESSAGE:
                pending += [value] if hasattr(value, "ListFields") else value
            elif field.type == field.TYPE_STRING and isinstance(value, str | bytes):
                yield message, field.name, None, value
            elif field.type == field.TYPE_STRING:
                yield from ((message, field.name, *each) for each in enumerate(value))
