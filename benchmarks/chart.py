"""Draw docs/performance.svg from the table of run times in docs/performance.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

PAGE = Path(__file__).resolve().parents[1] / "docs/performance.md"
ROW = re.compile(r"^\| ([^|]+) \| (\d+) \|(?: [\d.]+ \|){3} \**([\d.]+)x\** \|$", re.MULTILINE)
TICKS = [0.5, 1, 2, 4, 8, 16, 32]


def main() -> None:
    rows = ROW.findall(PAGE.read_text())
    models = list(dict.fromkeys(model for model, _, _ in rows))
    counts = sorted({int(threads) for _, threads, _ in rows})
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "stepwell", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8, 0.4 * len(models) + 0.8), layout="constrained")
    thickness = 0.8 / len(counts)
    for number, count in enumerate(counts):
        own = [(models.index(model), float(x)) for model, n, x in rows if int(n) == count]
        places, ratios = np.array(own).T
        places += (number + 0.5) * thickness - 0.4
        label = f"{count} thread{'s' * (count > 1)}"
        bars = axes.barh(places, ratios - 1, thickness, left=1, label=label)
        axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xticks(TICKS, [f"{tick}x" for tick in TICKS])
    axes.set_yticks(range(len(models)), models)
    axes.set(xlim=(0.6, 1.5 * max(float(x) for *_, x in rows)), ylim=(len(models) - 0.5, -0.5))
    axes.set_xlabel("Speed-up over the faster of ONNX Runtime and OpenVINO")
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
