"""Reads MLIR's pipeline text, in which our passes, a user's and upstream's may be mixed."""

from __future__ import annotations

import difflib
import functools
import importlib
import pkgutil
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mlir.passmanager import PassManager

import stepwell.passes
import stepwell.passes.graph.bind_extents
from stepwell.dialects.builtin import new_context
from stepwell.passes.base import REGISTRY, Pass, Upstream
from stepwell.runtime.errors import UsageError

# Any upstream pass may be used. The bindings cannot list them, so we suggest among these.
COMMON_UPSTREAM = """
    buffer-deallocation-pipeline canonicalize convert-bufferization-to-memref convert-gpu-to-nvvm
    convert-elementwise-to-linalg convert-func-to-llvm convert-linalg-to-affine-loops
    convert-linalg-to-loops convert-math-to-libm convert-math-to-llvm convert-nvgpu-to-nvvm
    convert-nvvm-to-llvm convert-scf-to-cf convert-to-llvm convert-vector-to-llvm cse
    expand-strided-metadata finalize-memref-to-llvm fold-memref-alias-ops inline
    linalg-fold-unit-extent-dims linalg-fuse-elementwise-ops linalg-generalize-named-ops
    linalg-specialize-generic-ops loop-invariant-code-motion lower-affine one-shot-bufferize
    print-op-stats reconcile-unrealized-casts sccp strip-debuginfo symbol-dce
""".split()  # noqa: SIM905
_QUOTED = r""""[^"]*"|'[^']*'"""
_TOKEN = re.compile(rf"\s*([\w.-]+|[(),]|\{{(?:{_QUOTED}|\{{[^{{}}]*\}}|[^{{}}])*\}})")
_OPTION = re.compile(rf"([^\s=]+)(?:=({_QUOTED}|\{{[^{{}}]*\}}|\S*))?")
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_DEEPEST = 16


@dataclass(frozen=True)
class Element:
    """`name`, `name{options}`, or `name(children)`."""

    name: str
    options: str = ""
    children: tuple[Element, ...] | None = None


def parse_elements(text: str) -> tuple[Element, ...]:
    """Without the `builtin.module(...)` that may surround them."""
    tokens, position = [], 0
    while found := _TOKEN.match(text, position):
        tokens.append(found[1])
        position = found.end()
    pending = tokens[::-1]
    elements = _elements(pending, text, depth=0)
    if pending or text[position:].strip():
        raise _syntax_error(text, pending[-1] if pending else text[position:].strip())
    match elements:
        case (Element("builtin.module", children=tuple(children)),):
            return children
    return elements


def parse_passes(text: str) -> list[Pass]:
    return list(to_passes(parse_elements(text)))


def to_passes(elements: Iterable[Element], anchors: Sequence[str] = ()) -> Iterator[Pass]:
    """An upstream pass inside `func.func(...)` or its like keeps its own copy of that nesting."""
    for element in elements:
        if element.children is not None:
            yield from to_passes(element.children, [*anchors, element.name])
        elif element.name not in python_passes():
            yield _upstream(element, anchors)
        elif anchors:
            raise UsageError(
                f"{element.name} runs on the module. Take it out of {anchors[-1]}(...)."
            )
        else:
            yield _python_pass(python_passes()[element.name], element.options)


def python_passes() -> dict[str, type[Pass]]:
    _import_every_pass()
    return {name: kind for name, kind in sorted(REGISTRY.items()) if kind is not Upstream}


def unknown(what: str, name: str, known: Iterable[str]) -> UsageError:
    """An error that suggests the nearest of the `known` names."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0)
    return UsageError(
        f"there is no {what} {name!r}." + "".join(f" Did you mean {n!r}?" for n in nearest)
    )


@functools.cache
def _import_every_pass() -> None:
    for found in pkgutil.walk_packages(stepwell.passes.__path__, "stepwell.passes."):
        importlib.import_module(found.name)


def _elements(pending: list[str], text: str, depth: int) -> tuple[Element, ...]:
    elements = []
    while pending and pending[-1] != ")":
        name = pending.pop()
        if name[0] in "({," or depth > _DEEPEST:
            raise _syntax_error(text, name)
        options = pending.pop()[1:-1] if pending and pending[-1][0] == "{" else ""
        children = None
        if not options and pending[-1:] == ["("]:
            pending.pop()
            children = _elements(pending, text, depth + 1)
            if not pending:
                raise _syntax_error(text, "its end")
            pending.pop()
        elements.append(Element(name, options.strip(), children))
        if pending[-1:] != [","]:
            break
        pending.pop()
    return tuple(elements)


def _syntax_error(text: str, where: str) -> UsageError:
    return UsageError(
        f"cannot read the pipeline {text.strip()[:200]!r} at {where[:40]!r}. Write passes with "
        "commas between them, as in: fold-scales,winograd{tile=4},func.func(cse)"
    )


def _python_pass(kind: type[Pass], options: str) -> Pass:
    fields, values = kind.options(), {}
    for found in _OPTION.finditer(options):
        key, text = found[1], "true" if found[2] is None else found[2]
        if key not in fields:
            raise unknown(f"option of {kind.name} named", key, fields)
        values[fields[key].name] = _value(f"{kind.name}'s {key}", fields[key].type, text)
    try:
        return kind(**values)
    except TypeError as error:
        raise UsageError(f"{kind.name} lacks an option: {error}") from None


def _value(label: str, annotation: Any, text: str) -> object:
    kind = getattr(annotation, "__name__", annotation)  # it may be a string already
    text = text[1:-1] if re.fullmatch(_QUOTED, text) else text
    readers: dict[str, Any] = {"bool": _BOOLEANS.__getitem__, "int": int, "float": float}
    try:
        return readers.get(kind, str)(text)
    except (KeyError, ValueError):
        raise UsageError(f"{label} must be of type {kind}, not {text!r}.") from None


def _upstream(element: Element, anchors: Sequence[str]) -> Upstream:
    """As in mlir-opt, a pass that runs on functions is nested without being asked."""
    bare, problem = _try_upstream(element.name, anchors)
    if not anchors and (anchor := re.search(r"restricted to '([\w.]+)'", problem)):
        return _upstream(element, [anchor[1]])
    if "does not refer to a registered pass" in problem:
        raise unknown("pass", element.name, [*python_passes(), *COMMON_UPSTREAM])
    known = re.findall(r"[{ ]([\w-]+)=", bare)
    for found in _OPTION.finditer(element.options) if known else ():
        if found[1] not in known and _try_upstream(f"{element.name}{{{found[0]}}}", anchors)[1]:
            raise unknown(f"option of {element.name} named", found[1], known)
    text = f"{element.name}{{{element.options}}}" if element.options else element.name
    if problem := _try_upstream(text, anchors)[1]:
        raise UsageError(f"MLIR refuses the pass {text}: {problem}")
    return Upstream(_nested(text, anchors))


def _try_upstream(text: str, anchors: Sequence[str]) -> tuple[str, str]:
    """The pass as MLIR prints it, with all its options; or else what MLIR holds against it."""
    with new_context():
        try:
            return str(PassManager.parse(f"builtin.module({_nested(text, anchors)})")), ""
        except ValueError as error:
            return "", " ".join(str(error).split())


def _nested(text: str, anchors: Sequence[str]) -> str:
    return "".join(f"{anchor}(" for anchor in anchors) + text + ")" * len(anchors)
