"""What a compiled model remembers of its source, for the bundle that it may become."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stepwell.runtime.errors import UsageError

_LONGEST_NAME = 100


@dataclass(frozen=True)
class Origin:
    name: str = "model"
    """Of the bundle's files, and the prefix of its symbols."""
    opt_level: int = 3
    planned: str = ""
    """The IR whose kernels were compiled. A program that came from the `llvm` stage has none."""
    graph: tuple[str, ...] = ()
    """The ONNX graph without its weights' values, a line for each part. Saved IR has none."""
    imported: str = ""
    """A hash of the `imported` stage, before its weights are compacted. Two models with the same
    one can share their code."""
    folded: dict[str, Any] | None = None
    """What else the code depends on, in ONNX's terms, which outlast changes to the importer."""
    declared: dict[str, Any] | None = None
    """The `inputs` and `outputs` as the graph declares them, for a program with open extents."""
    sources: tuple[Path, ...] = field(default=(), compare=False)
    """The files that it was read from, which saving must spare. A bundle does not list them."""

    def named(self, name: str | None) -> Origin:
        if name is None:
            return self
        if not isinstance(name, str) or name != identifier(name):
            raise UsageError(
                f"{name!r} cannot name a bundle in C. Use letters, digits and single underscores, "
                f"as in {identifier(str(name))!r}."
            )
        return replace(self, name=name)


def name_for(source: object) -> str:
    """That of its file, if it has one."""
    return identifier(Path(source).stem) if isinstance(source, str | os.PathLike) else Origin.name


def identifier(text: str) -> str:
    """A C identifier that resembles `text`, and that neither C nor C++ reserves as a prefix."""
    words = re.findall(r"[A-Za-z0-9]+", text)
    starts_with_a_letter = bool(words) and words[0][0].isalpha()
    return "_".join(words if starts_with_a_letter else ["model", *words])[:_LONGEST_NAME].strip("_")
