import io
import re

import pytest
from mlir import ir

import stepwell
from stepwell.dialects.builtin import new_context
from support.models import graph
from support.networks import small_network
from support.passes import STANDARD
from support.reference import check

CASE = graph("float[4,8] x, float[8,16] w_", "p = MatMul (x, w_)  y = Relu (p)")
LABELS = [each.label for _, each in stepwell.standard_pipeline().steps]


def printed_titles(*names, **options):
    file = io.StringIO()
    stepwell.compile(CASE.model, instruments=[stepwell.PrintIR(*names, file=file, **options)])
    return re.findall(r"^// ----- IR after (\S+)", file.getvalue(), re.MULTILINE)


def test_instruments_see_every_pass_even_of_kernels_that_are_cached():
    stepwell.compile(CASE.model)
    assert list(dict.fromkeys(printed_titles())) == LABELS


def test_print_only_named_passes_or_only_changes():
    assert printed_titles("winograd", "fuse-kernels") == ["winograd", "fuse-kernels"]
    changed = printed_titles(changed_only=True)
    assert ["winograd" in changed, "pack-weights" in changed, "emit-kernels" in changed] == [
        False,
        True,
        True,
    ]
    with pytest.raises(stepwell.UsageError, match="Did you mean 'winograd'"):
        printed_titles("winogrd")


def test_an_instrument_can_skip_a_pass():
    class SkipWinograd(stepwell.Instrument):
        def before(self, step):
            return step.name != "winograd"

    source, timer = small_network().model, stepwell.TimePasses(io.StringIO())
    assert "@winograd" in stepwell.emit(source, "kernels")
    assert "@winograd" not in stepwell.emit(source, "kernels", instruments=[SkipWinograd(), timer])
    assert "winograd" not in timer.seconds
    check(small_network(), [3], instruments=[SkipWinograd()])


def test_time_passes_adds_up_the_runs_on_each_kernel():
    file = io.StringIO()
    stepwell.compile(CASE.model, instruments=[timer := stepwell.TimePasses(file)])
    assert (list(timer.seconds), timer.runs["winograd"]) == (LABELS, 1)
    assert timer.runs["emit-kernels"] > 1
    assert len(file.getvalue().splitlines()) == len(LABELS) + 2


@pytest.mark.parametrize(
    ("target", "level", "precision"),
    [("cpu", 0, "fp32"), ("cpu", 3, "fp32"), ("cuda:sm_80", 3, "fp32"), ("cuda:sm_90", 3, "fp16")],
)
def test_the_ir_after_every_pass_is_dumped_and_parses_back(tmp_path, target, level, precision):
    dump = stepwell.DumpIR(tmp_path)
    stepwell.compile(small_network().model, target, level, precision=precision, instruments=[dump])
    paths, steps = sorted(tmp_path.iterdir()), stepwell.standard_pipeline(target, level).steps
    assert paths[0].name == "0000-input.mlir"
    assert [each for _, each in steps if not any(p.stem.endswith(each.label) for p in paths)] == []
    with new_context():
        assert all(ir.Module.parse(path.read_text()).operation.verify() for path in paths)


def test_a_dump_replaces_only_a_dump(tmp_path):
    optimized = 1 + len(STANDARD.optimize)
    for stage, count in ("kernels", optimized + len(STANDARD.outline)), ("optimized", optimized):
        stepwell.emit(CASE.model, stage, instruments=[stepwell.DumpIR(tmp_path)])
        assert len(list(tmp_path.iterdir())) == count
    (tmp_path / "notes.mlir").write_text("mine")
    with pytest.raises(stepwell.UsageError, match="holds more than a dump"):
        stepwell.compile(CASE.model, instruments=[stepwell.DumpIR(tmp_path)])
    assert len(list(tmp_path.iterdir())) == optimized + 1
