"""Rewrites the table in operators.md from the importer: `python docs/operator_table.py`."""

import re
from pathlib import Path

import onnx

import stepwell.dialects.onnx.operators  # noqa: F401  (registers the converters)
from stepwell.dialects.onnx.conversion.node import CONVERTERS
from stepwell.dialects.onnx.loading.library import has_body

PAGE = Path(__file__).with_name("operators.md")
HEADER = "| Family | Operators |\n|---|---|\n"
EXPANDED, REFUSED = "from ONNX's function body", "**refused**"


def family_of(schema: onnx.defs.OpSchema) -> str:
    if converter := CONVERTERS.get(schema.name):
        return converter.__module__.rpartition(".")[2].replace("_", " ")
    return EXPANDED if has_body(schema) else REFUSED


def table() -> str:
    newest = {schema.name: schema for schema in onnx.defs.get_all_schemas() if not schema.domain}
    families: dict[str, list[str]] = {}
    for name in sorted(newest):
        families.setdefault(family_of(newest[name]), []).append(name)
    order = sorted(families, key=lambda family: (family == REFUSED, family == EXPANDED, family))
    return HEADER + "".join(f"| {each} | {', '.join(families[each])} |\n" for each in order)


def current_page() -> str:
    return re.sub(re.escape(HEADER) + r"(\|.*\n)*", lambda _: table(), PAGE.read_text(), count=1)


if __name__ == "__main__":
    PAGE.write_text(current_page())
