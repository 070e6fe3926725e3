"""The plot of a model's time against the time spent tuning it."""

from pathlib import Path

from stepwell.pipelines.tuning.extras import require
from stepwell.pipelines.tuning.report import TuningReport
from stepwell.runtime.errors import UsageError
from stepwell.runtime.files.writing import replacing

_FORMATS = (".png", ".svg", ".pdf")


def require_plottable(path: Path) -> None:
    require("matplotlib")
    if path.suffix.lower() not in _FORMATS:
        raise UsageError(f"cannot plot to {path}. Name a {', '.join(_FORMATS)} file.")


def write_plot(path: Path, report: TuningReport) -> None:
    figure = require("matplotlib.figure").Figure(figsize=(7, 3.6), layout="constrained")
    axes, (times, latencies) = figure.subplots(), zip(*report.history, strict=True)
    axes.axhline(report.default_seconds * 1e3, color="grey", linestyle="--", label="default")
    axes.step(times, [seconds * 1e3 for seconds in latencies], where="post", label="tuned")
    axes.set(xlabel="tuning time, s", ylabel="sum of the kernels' times, ms", xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=130)
