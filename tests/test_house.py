"""Imports point down the list of folders, and the runtime stands alone."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import stepwell

ROOT = Path(__file__).parents[1]
FOLDERS = ["tools", "pipelines", "passes", "dialects", "runtime"]


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", FOLDERS)
def test_no_folder_imports_one_above_it(folder):
    above = tuple(f"stepwell.{name}" for name in FOLDERS[: FOLDERS.index(folder)])
    paths = list((ROOT / folder).rglob("*.py"))
    assert paths
    assert [(p.name, m) for p in paths for m in imported_modules(p) if m.startswith(above)] == []


def test_only_the_referee_imports_another_engine():
    engines = ("onnxruntime", "onnx.reference", "openvino", "torch")
    paths = (path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py"))
    users = [p.name for p in paths if any(m.startswith(engines) for m in imported_modules(p))]
    assert users == ["referee.py"]


def test_the_runtime_loads_neither_mlir_nor_onnx():
    script = "import sys, stepwell; stepwell.load; print({'mlir', 'onnx'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_every_public_name_is_listed_and_can_be_loaded():
    assert set(stepwell._HOMES) <= set(stepwell.__all__) <= set(dir(stepwell))
    assert all(getattr(stepwell, name).__name__ == name for name in stepwell.__all__)
