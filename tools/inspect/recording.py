"""Compiles a model, and keeps everything that the page shows."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from mlir import ir

from stepwell.dialects.builtin import nested_operations, node_names
from stepwell.dialects.extents import hint
from stepwell.dialects.ir import func
from stepwell.dialects.ir.size_rules import SizeRules
from stepwell.dialects.onnx.conversion.validation import node_name
from stepwell.dialects.onnx.loading.models import load_model
from stepwell.pipelines.backends.survey import Call, Operand, ScheduleLog, survey
from stepwell.pipelines.backends.units import ENTRY_POINTS, entry_module, kernel_module
from stepwell.pipelines.common.progress import progress_bar
from stepwell.pipelines.driver.compilation import Compilation, opened
from stepwell.pipelines.driver.settings import Settings
from stepwell.pipelines.driver.stages import print_module
from stepwell.pipelines.manager import saved_ir
from stepwell.pipelines.manager.pipeline import Instrument, Step
from stepwell.tools.inspect.listings import Listings

Fields = dict[str, Any]


@dataclass(frozen=True)
class Recording:
    title: str
    index: Fields
    listings: list[str]


class _Recorder(Instrument):
    def __init__(self, listings: Listings) -> None:
        self._listings = listings
        self.steps: dict[str | None, list[Fields]] = {}

    def begin(self, label: str, module: ir.Module, kernel: str | None) -> None:
        listing = self._listings.add_ir(print_module(module, located=kernel is None), kernel)
        self.steps[kernel] = [{"name": label, **listing}]

    def after(self, step: Step) -> None:
        listing = self._listings.add_ir(step.text, step.kernel)
        about = {"name": step.name, "pass": str(step.transform), "seconds": step.seconds}
        self.steps[step.kernel].append(about | listing)


def record(path: Path, settings: Settings) -> Recording:
    source = path if saved_ir.is_saved_ir(path) else load_model(path)
    with opened(source, settings) as compilation:
        compilation.require_unscheduled("inspect")
        module, nodes = compilation.module, _nodes(source, compilation.module)
        numbers = {name: number for number, name in enumerate(nodes)}
        listings = Listings({str(ir.StringAttr.get(name)): n for name, n in numbers.items()})
        recorder, log = _Recorder(listings), ScheduleLog()
        compilation.pipeline = compilation.pipeline.instrumented(recorder, log)
        recorder.begin(saved_ir.stage_of(module), module, None)
        compilation.plan()
        calls = {
            entry: _calls(survey(module, entry), numbers) for entry in (func.MAIN, func.PREPARE)
        }
        _lower_kernels(compilation, recorder, listings)
        index = {
            "target": compilation.backend.label,
            "level": settings.opt_level,
            "nodes": [{"name": name, "operator": operator} for name, operator in nodes.items()],
            "passes": recorder.steps.pop(None),
            "kernels": {
                name: _kernel(name, steps, log) for name, steps in recorder.steps.items() if name
            },
            "calls": calls,
            "arenas": {
                each.name: func.typical_bytes(each.arguments[-1], each.argument_roles[-1])
                for each in func.entry_points(module)
            },
            "typical": _typical_sizes(module),
        }
    return Recording(path.name, index, listings.packed)


def _typical_sizes(module: ir.Module) -> dict[str, int]:
    """At which the page gives offsets, bytes and work."""
    rules = SizeRules.of(func.functions(module)[func.MAIN])
    computed = (each for each, formula in rules.definitions if formula is None)
    return {each.name: each.typical for each in (*rules.inputs, *computed)}


def _nodes(source: onnx.ModelProto | Path, module: ir.Module) -> dict[str, str]:
    """The operator of each, by name. Saved IR knows only the names."""
    if isinstance(source, onnx.ModelProto):
        return dict(_operators(source.graph))
    located = (
        name for op in nested_operations(module.operation) for name in node_names(op.location)
    )
    return dict.fromkeys(located, "")


def _operators(graph: onnx.GraphProto, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each node is followed by those of its subgraphs, which are named after it."""
    for position, node in enumerate(graph.node):
        yield (name := prefix + node_name(node, position)), node.op_type
        for attribute in node.attribute:
            yield from _operators(attribute.g, f"{name}/")


def _lower_kernels(compilation: Compilation, recorder: _Recorder, listings: Listings) -> None:
    module, backend = compilation.module, compilation.backend
    units = [
        (k.name, kernel_module(k, backend.target), ["schedule", "lower"])
        for k in func.kernels(module)
    ]
    if compilation.pipeline.lower_entries:
        units.append((ENTRY_POINTS, entry_module(module), ["lower_entries"]))
    with progress_bar(len(units), "recording kernels") as advance:
        for name, unit, phases in units:
            recorder.begin("planned", unit, name)
            compilation.pipeline.run(unit, *phases, kernel=name)
            code = listings.add_code(backend.assembly(unit), backend.assembly_lexer)
            recorder.steps[name].append({"name": backend.assembly_title, **code})
            advance()


def _kernel(name: str, steps: list[Fields], log: ScheduleLog) -> Fields:
    return {
        "steps": steps,
        "schedule": log.schedules.get(name),
        "declined": log.declined.get(name, ()),
        "fallback": name in log.fallbacks,
    }


def _calls(calls: list[Call], numbers: dict[str, int]) -> list[Fields]:
    """Each with the earlier calls whose results it reads."""
    writers: dict[int, list[int]] = {}
    listed = []
    for position, call in enumerate(calls):
        read = (each.allocation for each in call.operands if not each.is_written)
        listed.append(
            {
                "kernel": call.kernel,
                "nodes": [numbers[name] for name in call.nodes if name in numbers],
                "after": sorted({writer for each in read for writer in writers.get(each, ())}),
                "operands": list(map(_operand, call.operands)),
                "flops": hint(call.flops),
                "declined": call.declined,
            }
        )
        for operand in (each for each in call.operands if each.is_written):
            writers.setdefault(operand.allocation, []).append(position)
    return listed


def _operand(operand: Operand) -> Fields:
    layouts = [layout for layout, _ in operand.pieces]
    described = [
        f"{list(each.shape)}" + f" strides {list(each.strides)}" * (not each.is_contiguous)
        for each in layouts
    ]
    typical = operand.map_extents(hint)
    return {
        "written": operand.is_written,
        "layout": f"{operand.dtype}{described[0]}"
        if len(layouts) == 1
        else f"{operand.dtype}, a border",
        "home": operand.home,
        "offset": typical.offset,
        "size": typical.size,
    }
