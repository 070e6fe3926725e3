"""What a worker does with a candidate: compile it, check its output, and time it."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from mlir import ir

import stepwell
from stepwell.dialects.builtin import new_context
from stepwell.dialects.ir import func
from stepwell.passes.algorithm import Algorithm
from stepwell.passes.graph.choose_algorithms import ChooseAlgorithms
from stepwell.passes.graph.outlining import kind_of
from stepwell.passes.preset_schedules import PresetSchedules
from stepwell.pipelines.backends.registry import AnyBackend, backend_for, backend_of
from stepwell.pipelines.backends.runner import Blocks, Footprint
from stepwell.pipelines.backends.survey import Call
from stepwell.pipelines.common.comparison import compare
from stepwell.pipelines.common.isolation import LONGEST_WAIT
from stepwell.pipelines.manager.pipeline import GRAPH_PHASES, Pipeline
from stepwell.pipelines.profiling.stepping import calls_with_memory
from stepwell.pipelines.records.log import Scope, Status
from stepwell.pipelines.tuning.machine_lock import machine
from stepwell.pipelines.tuning.samples import KernelSample
from stepwell.pipelines.tuning.turns import time_in_turns
from stepwell.runtime.errors import UsageError
from stepwell.runtime.memory import Array

_TURNS, _CONFIRMING_TURNS = 3, 11
_CONFIRMING_FACTOR = 8
_SCAFFOLDING = ("copy", "halo")  # a layer has these only because it was cut out of its model


@dataclass(frozen=True)
class Site:
    """Where trials are to run, in the words of `compile`'s arguments."""

    target: str
    threads: int | None
    precision: str
    device: int

    def backend(self) -> AnyBackend:
        """Called in a worker, whose machine may not be the tuner's."""
        backend = backend_for(self.target, self.threads, self.precision, self.device)
        backend.require_runnable()
        _machine_name(backend)  # which needs the hardware to be there
        return backend


def _machine_name(backend: AnyBackend) -> str:
    return f"{os.uname().nodename} ({backend.hardware})"


@dataclass(frozen=True)
class Conditions:
    """What all trials of a run share."""

    site: Site
    scope: Scope
    opt_level: int
    footprint: Footprint
    repeat_seconds: float
    timeout: float
    version: str = stepwell.__version__
    """That of the tuner, whose workers must compile as it does."""


@dataclass(frozen=True)
class Trial:
    sample: KernelSample
    pipeline: Pipeline = field(compare=False)
    conditions: Conditions
    choice: Any = None
    """A schedule or an algorithm. None asks only for the time of the default."""
    is_confirming: bool = False


@dataclass(frozen=True)
class Outcome:
    status: Status
    seconds: float | None = None
    default_seconds: float | None = None
    detail: str = ""
    machine: str = ""


def run_trial(trial: Trial) -> Outcome:
    backend = trial.conditions.site.backend()
    own, name = (Scope.of(backend), stepwell.__version__), _machine_name(backend)
    if own != (wanted := (trial.conditions.scope, trial.conditions.version)):
        raise UsageError(
            f"the workers differ: {name} is {own}, and another is {wanted}. "
            "Use machines of one kind, with one version of Stepwell."
        )
    return replace(_outcome(trial), machine=name)


def _outcome(trial: Trial) -> Outcome:
    conditions = trial.conditions
    with machine(alone=False):
        default = _default(replace(trial, choice=None, is_confirming=False))
        candidate = default if trial.choice is None else _Candidate(trial)
        for got, expected in zip(candidate.outputs, default.outputs, strict=True):
            found = compare(got, expected, conditions.opt_level, conditions.site.precision)
            if not found.agrees:
                return Outcome("wrong", detail=found.detail)
    with machine(alone=True):
        for each in default, candidate:
            each.warm_up()
        seconds = conditions.repeat_seconds * (_CONFIRMING_FACTOR if trial.is_confirming else 1)
        turns = _CONFIRMING_TURNS if trial.is_confirming else _TURNS
        result = time_in_turns(default.time, candidate.time, seconds, turns)
    status: Status = "kept" if result.is_won else "dropped"
    return Outcome(
        status if trial.is_confirming else "measured", result.seconds, result.default_seconds
    )


class _Candidate:
    """A sample, compiled with one choice and run on its random data at each of its sizes."""

    def __init__(self, trial: Trial) -> None:
        self._conditions, pipeline = trial.conditions, _with_choice(trial.pipeline, trial.choice)
        with new_context():
            module = ir.Module.parse(trial.sample.text)
            with _time_limit(self._conditions.timeout):
                pipeline.run(module, *GRAPH_PHASES)
                backend = backend_of(module, self._conditions.site.device)
                self._runner = backend.runner(module, pipeline)
            steps, self.outputs = self._run(module, trial.sample)
            self._blocks: Blocks = steps[-1][1]
            self._calls = _timed([call for call, blocks in steps if blocks is self._blocks])
            if small := trial.sample.small:
                is_same = small.text == trial.sample.text
                self.outputs += self._run(
                    module if is_same else ir.Module.parse(small.text), small
                )[1]

    def _run(
        self, planned: ir.Module, sample: KernelSample
    ) -> tuple[list[tuple[Call, Blocks]], list[Array]]:
        """The calls that it makes, and its outputs."""
        main, arrays = func.functions(planned)[func.MAIN], _random_arrays(sample)
        steps = list(calls_with_memory(planned, arrays, arrays))
        for call, blocks in steps:
            with _time_limit(self._conditions.timeout):
                self._runner.run(call, blocks)
        return steps, [
            block.view(np.dtype(role[func.DTYPE]))
            for block, role in zip(steps[-1][1], main.argument_roles, strict=True)
            if func.OUTPUT in role
        ]

    def warm_up(self) -> None:
        self._runner.warm_up(self._conditions.footprint)

    def time(self) -> float:
        with _time_limit(self._conditions.timeout):
            footprint = self._conditions.footprint
            return sum(self._runner.time(call, self._blocks, footprint) for call in self._calls)


_default = functools.lru_cache(maxsize=4)(_Candidate)
_random_arrays = functools.lru_cache(maxsize=4)(KernelSample.random_arrays)


def _with_choice(pipeline: Pipeline, choice: Any) -> Pipeline:
    """A function among its passes also keeps each candidate's code out of the cache."""
    if choice is None:
        return pipeline
    if isinstance(choice, Algorithm):
        pipeline = replace(
            pipeline, optimize=(ChooseAlgorithms(lambda _: choice), *pipeline.optimize)
        )
    schedule = None if isinstance(choice, Algorithm) else choice
    return replace(pipeline, schedule=(PresetSchedules(lambda *_: schedule), *pipeline.schedule))


def _timed(calls: Sequence[Call]) -> Sequence[Call]:
    return [call for call in calls if kind_of(call.kernel) not in _SCAFFOLDING] or calls


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """The alarm kills this process, whatever code it is in, and even if the tuner has gone."""
    signal.setitimer(signal.ITIMER_REAL, min(seconds, LONGEST_WAIT))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
