import json
from pathlib import Path

import onnx
import pytest

from simulator.installing import simulated_gpu
from stepwell.pipelines.profiling import peaks
from support.models import graph

SOURCE = graph(
    "float[64,32] x, float[32,48] w_, int64[1,1] at, float[1,48] row",
    "[product] p = MatMul (x, w_)  [exp] e = Exp (p)  [patch] y = ScatterND (e, at, row)",
).model


@pytest.fixture(autouse=True)
def small_peaks(command, monkeypatch):
    onnx.save(SOURCE, "m.onnx")
    monkeypatch.setattr(peaks, "STREAMED_ELEMENTS", 1 << 12)
    monkeypatch.setattr(peaks, "MATRIX_SIDE", 32)


def test_each_kernel_has_its_nodes_work_time_and_share(command):
    report = json.loads(command("profile m.onnx --seconds 0.01 --json --trace trace.json"))
    (product,) = (row for row in report["kernels"] if row["nodes"] == ["product", "exp"])
    assert product["flops"] == 2 * 64 * 32 * 48 + 64 * 48
    assert product["bytes"] == 4 * (64 * 32 + 32 * 48 + 64 * 48)
    assert product["gflops"] == pytest.approx(product["flops"] / product["seconds"] / 1e9)
    shares = [product[rate] / report["peak"][rate] for rate in ("gflops", "gbytes_per_second")]
    assert product["share_of_peak"] == pytest.approx(max(shares))
    assert [row["nodes"] for row in report["kernels"] if row["fallback"]] == [["patch"]]
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events] == [row["kernel"] for row in report["kernels"]]
    assert events[-1]["ts"] + events[-1]["dur"] == pytest.approx(report["seconds"] * 1e6)


def test_the_table_marks_the_fallback(command):
    lines = command("profile m.onnx --seconds 0.01 --sort time").splitlines()
    assert lines[0].split()[:5] == ["#", "kernel", "time", "share", "GFLOP/s"]
    assert [line.split()[-1] for line in lines if "(fallback)" in line] == ["patch"]
    assert "Measured peaks" in lines[-1]


def test_on_a_gpu_each_kernel_is_timed_by_events(command):
    with simulated_gpu(90):
        report = json.loads(command("profile m.onnx --target cuda --seconds 0.01 --json"))
    assert {(row["seconds"], row["fallback"]) for row in report["kernels"]} == {(2e-4, False)}
    assert report["processor"] == "Simulated GPU"
