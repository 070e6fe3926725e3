"""What `pipeline=` and `--pipeline` take: a pipeline, its text, a function, or a script."""

import os
import runpy
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

from stepwell.pipelines.manager.pipeline import Pipeline
from stepwell.runtime.errors import UsageError

PipelineChoice: TypeAlias = (
    Pipeline | Callable[[Pipeline], Pipeline] | str | os.PathLike[str] | None
)


def chosen_pipeline(choice: PipelineChoice, standard: Pipeline) -> Pipeline:
    """A function is given the standard pipeline for the target and the level."""
    if choice is None:
        return standard
    if is_script(choice):
        return _from_script(Path(str(choice)), standard)
    if isinstance(choice, str):
        return Pipeline.parse(choice)
    result = choice(standard) if callable(choice) else choice
    if not isinstance(result, Pipeline):
        raise UsageError(
            f"expected a Pipeline, not {result!r}. Each edit returns a new one: return that."
        )
    return result


def is_script(choice: PipelineChoice) -> bool:
    return isinstance(choice, os.PathLike) or (isinstance(choice, str) and choice.endswith(".py"))


def _from_script(path: Path, standard: Pipeline) -> Pipeline:
    """It defines `pipeline`, as for `chosen_pipeline`, or a list of `instruments`, or both."""
    if not os.path.isfile(path):
        raise UsageError(f"there is no pipeline script {path}. Check its path.")
    try:
        defined: dict[str, Any] = runpy.run_path(str(path), run_name="pipeline_script")
        if not defined.keys() & {"pipeline", "instruments"}:
            raise UsageError("it defines neither `pipeline` nor `instruments`.")
        pipeline = chosen_pipeline(defined.get("pipeline"), standard)
        return pipeline.instrumented(*defined.get("instruments", ()))
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        place = f"{path}, line {frames[-1].lineno}" if frames else str(path)
        kind = "" if isinstance(error, UsageError) else f"{type(error).__name__}: "
        raise UsageError(f"{place}: {kind}{error}") from error
