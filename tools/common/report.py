"""Prints a subcommand's report, for people or as JSON."""

import json
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

_NODES_WIDTH = 60


def print_report(as_json: bool, fields: Mapping[str, Any], lines: Sequence[str]) -> None:
    print(json.dumps(fields, indent=2, allow_nan=False) if as_json else "\n".join(lines))


def printable(name: str) -> str:
    """A name from a model, with anything that a terminal would act on escaped."""
    return name if name.isprintable() else repr(name)


def node_list(nodes: Sequence[str]) -> str:
    text = ", ".join(map(printable, nodes))
    return text if len(text) <= _NODES_WIDTH else f"{text[: _NODES_WIDTH - 3]}..."


def table(rows: Sequence[Sequence[str]], right_aligned: Collection[int] = ()) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.rjust if column in right_aligned else str.ljust for column in range(len(widths))]
    return ["  ".join(map(operator.call, pads, row, widths)).rstrip() for row in rows]


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
