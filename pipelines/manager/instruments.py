"""The instruments that come with Stepwell: they print, dump and time passes."""

from __future__ import annotations

import os
import re
import sys
from collections import Counter
from pathlib import Path
from typing import TextIO

from stepwell.pipelines.manager.pipeline import Instrument, Pipeline, Step
from stepwell.runtime.errors import UsageError
from stepwell.runtime.files.permissions import Permissions
from stepwell.runtime.files.writing import real_path, reporting_failure, write_folder, write_new

_DUMP_NAME = re.compile(r"[0-9]{4,}-[\w.-]+\.mlir")


class PrintIR(Instrument):
    """Prints the IR after each of the named passes, or after all, to standard error by default."""

    def __init__(self, *names: str, changed_only: bool = False, file: TextIO | None = None) -> None:
        self._names, self._changed_only, self._file = names, changed_only, file
        self._before = ""

    def start(self, pipeline: Pipeline) -> None:
        for name in self._names:
            pipeline[name]  # which raises for a name that would never be printed

    def before(self, step: Step) -> None:
        self._before = step.text if self._changed_only and self._wants(step) else ""

    def after(self, step: Step) -> None:
        if self._wants(step) and (text := step.text) != self._before:
            print(f"// ----- IR after {step.title} -----\n{text}\n", file=self._file or sys.stderr)

    def _wants(self, step: Step) -> bool:
        return not self._names or step.name in self._names


class DumpIR(Instrument):
    """Writes 0000-input.mlir, then a numbered file after each pass. It replaces an earlier dump."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder, self._count = Path(folder), 0
        self._permissions: Permissions | None = None

    def start(self, pipeline: Pipeline) -> None:
        self._count = 0
        with reporting_failure(self.folder):
            self._permissions = Permissions.strictest_of(real_path(self.folder).glob("*.mlir"))
        write_folder(self.folder, {}, _require_only_a_dump)

    def before(self, step: Step) -> None:
        if self._count == 0:
            self._write("input", step.text)

    def after(self, step: Step) -> None:
        self._write("-".join(filter(None, [step.kernel, step.name])), step.text)

    def _write(self, label: str, text: str) -> None:
        safe = re.sub(r"[^\w.-]", "-", label)
        path = real_path(self.folder) / f"{self._count:04}-{safe}.mlir"
        write_new(path, f"{text}\n".encode(), self._permissions)
        self._count += 1


def _require_only_a_dump(folder: Path, names: list[str]) -> None:
    are_dumps = all(_DUMP_NAME.fullmatch(n) and (folder / n).is_file() for n in names)
    if names and not (are_dumps and "0000-input.mlir" in names):
        raise UsageError(f"{folder} holds more than a dump. Choose an empty folder.")


class TimePasses(Instrument):
    """Adds up each pass's time in `seconds`, and prints a table, to standard error by default."""

    def __init__(self, file: TextIO | None = None) -> None:
        self._file = file
        self.seconds: dict[str, float] = {}
        self.runs: Counter[str] = Counter()

    def start(self, pipeline: Pipeline) -> None:
        self.seconds, self.runs = {}, Counter()

    def after(self, step: Step) -> None:
        self.seconds[step.name] = self.seconds.get(step.name, 0) + step.seconds
        self.runs[step.name] += 1

    def finish(self) -> None:
        total, file = sum(self.seconds.values()), self._file or sys.stderr
        print(f"{'ms':>9} {'share':>6} {'runs':>5}  pass", file=file)
        for name, seconds in self.seconds.items():
            print(
                f"{seconds * 1e3:9.1f} {seconds / total:6.1%} {self.runs[name]:5}  {name}",
                file=file,
            )
        print(f"{total * 1e3:9.1f} {'':12}  in all", file=file)
