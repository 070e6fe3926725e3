"""NVIDIA's ptxas, from the wheel nvidia-cuda-nvcc. It needs no GPU."""

import functools
import importlib.metadata
import re
import subprocess
import tempfile
from pathlib import Path

from simulator import require


@functools.cache
def assemble(ptx, may_spill=False):
    """Every kernel must assemble with no warning, and as a rule no spill. Gives its registers."""
    (ptxas,) = (f for f in importlib.metadata.files("nvidia-cuda-nvcc") if f.name == "ptxas")
    architecture = re.search(r"^\.target (\w+)", ptx, re.MULTILINE)[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [ptxas.locate(), "--verbose", f"--gpu-name={architecture}", "kernel.ptx"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    report = result.stderr
    require(result.returncode == 0, report)
    require("warning" not in report, report)
    require(may_spill or not re.search(r"Performance Loss|[1-9]\d* bytes spill", report), report)
    return max(map(int, re.findall(r"Used (\d+) registers", report)), default=0)
