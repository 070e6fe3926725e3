"""The texts that the page shows. Each is packed by itself, and unpacked only when shown."""

import base64
import gzip
import json
import re
from collections.abc import Mapping
from typing import Any

from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Keyword, Literal, Name, String, is_token_subtype
from rapidfuzz.distance import Indel

_STRING = r'"(?:\\.|[^"\\])*"'
_LOCATION = re.compile(rf'{_STRING}| loc\(((?:{_STRING}|[^()"])*)\)')
# Values are numbered afresh after every pass, which is no change worth showing.
_VALUE_NAME = re.compile(r"[%^][\w.#]+")
_TOKEN_CLASSES = [
    (Comment, "comment"),
    (String, "string"),
    (Literal, "number"),
    (Name.Variable, "value"),
    (Name.Function, "op"),
    (Keyword, "op"),
    (Name.Label, "symbol"),
    (Name.Attribute, "type"),
]


class Listings:
    def __init__(self, node_numbers: Mapping[str, int]) -> None:
        """`node_numbers` goes by each name as MLIR spells it, quotes included."""
        self.packed: list[str] = []
        self._node_numbers = node_numbers
        self._latest: dict[str | None, tuple[str, list[str], int]] = {}

    def add_ir(self, text: str, unit: str | None) -> dict[str, Any]:
        """Its number, and how it differs from the unit's IR before."""
        lines, marks = self._without_locations(text) if unit is None else (text.splitlines(), {})
        bare = "\n".join(lines)
        old_text, old, before = self._latest.get(unit, ("", [], None))
        if bare == old_text:
            return {"listing": before, "before": before, "added": 0, "removed": 0}
        new = _VALUE_NAME.sub("%", bare).splitlines()
        changes = _changes(old, new) if old else []
        number = self._pack({"text": bare, "marks": marks, "changes": changes})
        self._latest[unit] = bare, new, number
        added, removed = (sum(each[n + 1] - each[n] for each in changes) for n in (2, 0))
        return {"listing": number, "before": before, "added": added, "removed": removed}

    def add_code(self, text: str, language: str) -> dict[str, Any]:
        """Pygments knows assembly and PTX. It does not know MLIR, which the page colours itself."""
        lines: list[list[tuple[str, str]]] = [[]]
        for token, value in get_lexer_by_name(language).get_tokens(text.expandtabs()):
            style = next(
                (name for kind, name in _TOKEN_CLASSES if is_token_subtype(token, kind)), ""
            )
            first, *rest = value.split("\n")
            lines[-1].append((style, first))
            lines += [[(style, each)] for each in rest]
        return {"listing": self._pack({"tokens": lines}), "before": None}

    def _pack(self, content: dict[str, Any]) -> int:
        compressed = gzip.compress(json.dumps(content, separators=(",", ":")).encode(), 4, mtime=0)
        self.packed.append(base64.b64encode(compressed).decode())
        return len(self.packed) - 1

    def _without_locations(self, text: str) -> tuple[list[str], dict[int, list[int]]]:
        """The lines, and which of them each ONNX node's location was on."""
        lines: list[str] = []
        marks: dict[int, list[int]] = {}

        def take(found: re.Match[str]) -> str:
            if found[1] is None:  # a string, in which "loc(" would mean nothing
                return found[0]
            spelled = re.findall(_STRING, found[1])
            opens = bool(lines) and lines[-1].endswith("{") and "^bb" in found.string
            for node in (
                self._node_numbers[name] for name in spelled if name in self._node_numbers
            ):
                own = marks.setdefault(node, [])
                if own[-1:] != [len(lines)]:  # an op's location is printed only at its end
                    own += [len(lines) - 1] * opens + [len(lines)]
            return ""

        for line in text.splitlines():
            lines.append(_LOCATION.sub(take, line))
        return lines, marks


def _changes(old: list[str], new: list[str]) -> list[tuple[int, int, int, int]]:
    """Between each two runs of equal lines: where that starts and ends in `old`, then in `new`."""
    changes, old_end, new_end = [], 0, 0
    for equal in Indel.opcodes(old, new).as_matching_blocks():  # the last is empty, at both ends
        if (old_end, new_end) != (equal.a, equal.b):
            changes.append((old_end, equal.a, new_end, equal.b))
        old_end, new_end = equal.a + equal.size, equal.b + equal.size
    return changes
