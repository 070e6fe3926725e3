"""The tuning log: what is read from it, what is skipped, and what `compile` makes of it."""

import json
import re
import warnings

import pytest

import stepwell
from stepwell.dialects.builtin import new_context
from stepwell.passes.graph.choose_algorithms import layers
from stepwell.pipelines.backends.cpu.backend import CpuBackend
from stepwell.pipelines.backends.cpu.levels import cpu_pipeline
from stepwell.pipelines.backends.cpu.targets import machine_for
from stepwell.pipelines.backends.registry import backend_for
from stepwell.pipelines.driver.compilation import import_for
from stepwell.pipelines.records.log import LogWriter, Record, Scope, read_records, winners
from stepwell.pipelines.tuning.tasks import kernel_tasks, layer_tasks
from support.models import CASES, constant, graph, load_case
from support.reference import check

SCOPE = Scope("cpu:a-0", 1)
CASE = graph(
    "float[1,32,12,12] x, float[32,32,3,3] w_a, float[48,32,1,1] w_b",
    "a = Conv <pads = [1,1,1,1]> (x, w_a)  y = Conv (a, w_b)",
)


def record(task="k", status="kept", seconds=1.0, **choice):
    return Record(task, choice, status, seconds, 2.0)


def write(path, *records, scope=SCOPE):
    log = LogWriter(path, scope)
    for each in records:
        log.append(each)
    return path


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log.jsonl"


@pytest.fixture(scope="module")
def tasks():
    """The 3x3 layer and the 1x1 kernel, each with its default choice."""
    machine, pipeline = machine_for("cpu", 1), cpu_pipeline(3)
    with new_context():
        layer = layer_tasks(import_for(machine, CASE.model)[0], pipeline)[0]
        module, _ = import_for(machine, CASE.model)
        (kernel,) = (t for t in kernel_tasks(module, pipeline) if t.name.startswith("contraction"))
        return (layer.name, layer.default), (kernel.name, kernel.default)


def host_log(path, *records):
    return write(path, *records, scope=Scope.of(CpuBackend(machine_for("cpu", 1))))


def kernels_with(log):
    return stepwell.emit(CASE.model, "scheduled", threads=1, records=log)


def test_records_come_back_as_they_went(log):
    records = [record(unroll=(1, 2), engine="mma"), Record("k", {}, "hung", detail="a\nb")]
    assert read_records(write(log, *records), SCOPE) == records


def test_skipped_lines_are_counted_by_their_cause(log):
    good = write(log, record()).read_text()
    changes = [{"version": 2}, {"target": "x"}, {"target": "y"}, {"threads": 2}]
    damage = [{"seconds": -1.0}, {"seconds": "1"}, {"choice": {"a": [[1]]}}, {"status": []}]
    lines = [json.dumps(json.loads(good) | each) for each in changes + damage]
    log.write_text("\n".join([*lines, "\0\xff", "[" * 10**5, "[]", good, good[:30]]))
    counts = (
        "8 damaged, 1 in another version of the format, "
        "2 for another machine or target, 1 for another number of threads"
    )
    with pytest.warns(stepwell.TuningWarning, match=counts):
        assert read_records(log, SCOPE) == [record()]


def test_a_record_outlives_the_version_that_wrote_it(log, monkeypatch):
    write(log, record())
    monkeypatch.setattr(stepwell, "__version__", "9.0")
    with warnings.catch_warnings(action="error"):
        assert read_records(log, SCOPE) == [record()]


def test_an_illegal_record_gives_way_to_the_next_best(log, tasks):
    name, default = tasks[1]
    legal = record(name, **default | {"rows": 1, "row_block": 2})
    wanted = kernels_with(host_log(log, legal))
    host_log(log, record(name, seconds=0.5, **default | {"rows": 1000}))
    with pytest.warns(stepwell.TuningWarning, match="refused a record"):
        assert kernels_with(log) == wanted != kernels_with(None)


def test_the_key_of_a_grouped_layer_is_that_of_stored_logs():
    model = load_case(CASES / "reported/convtranspose-grouped-bias.onnxtxt").model
    with new_context():
        module, _ = import_for(machine_for("cpu:x86-64-v3", 1), model)
        cpu_pipeline(3).remove("winograd", "pack-weights").run(module, "optimize")
        assert [layer.key for layer in layers(module)] == ["layer_0121fe3fe36c"]


def test_a_torn_line_costs_no_other_record(log, tmp_path):
    whole = write(log, record("a"), record("b")).read_bytes()
    log.write_bytes(whole[:-9])
    joined = tmp_path / "joined.jsonl"
    joined.write_bytes(whole[:-9] + whole)
    with pytest.warns(stepwell.TuningWarning, match="1 damaged"):
        assert [r.task for r in read_records(write(log, record("c")), SCOPE)] == ["a", "c"]
    with pytest.warns(stepwell.TuningWarning, match="1 damaged"):
        assert [r.task for r in read_records(joined, SCOPE)] == ["a", "a", "b"]


def test_logs_saved_on_windows_can_be_joined(log):
    windows = b"\xef\xbb\xbf" + write(log, record()).read_bytes().replace(b"\n", b"\r\n")
    log.write_bytes(windows * 2)
    with warnings.catch_warnings(action="error"):
        assert read_records(log, SCOPE) == [record()] * 2


def test_the_best_kept_choice_wins_unless_it_was_ever_wrong():
    records = [record(n=1), record(seconds=0.5, n=2), record(status="measured", seconds=0.1, n=3)]
    assert [r.choice["n"] for r in winners(records)["k"]] == [2, 1]
    assert [r.choice["n"] for r in winners([*records, record(status="wrong", n=2)])["k"]] == [1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot read"),
        (b"\x08\x07onnx", "not a tuning log"),
        ("{}".encode("utf-16"), "not a tuning log in UTF-8"),
    ],
)
def test_what_is_no_log_is_an_error(log, content, cause):
    if content:
        log.write_bytes(content)
    with pytest.raises(stepwell.UsageError, match=cause):
        stepwell.compile(CASE.model, records=log)


def test_an_empty_log_changes_nothing(log):
    assert kernels_with(host_log(log)) == kernels_with(None)


def test_a_schedule_is_applied_and_other_kernels_keep_theirs(log, tasks):
    name, default = tasks[1]
    host_log(log, record(name, **default | {"rows": 1, "row_block": 2}))
    changed = set(kernels_with(log).splitlines()) - set(kernels_with(None).splitlines())
    (heading,) = (line for line in changed if "stepwell.schedule" in line)
    assert name in heading and "row_block = 2 " in heading and " rows = 1 " in heading
    check(CASE, [2, 3], threads=1, records=log)


@pytest.mark.parametrize("tile", [0, 2, 6])
def test_an_algorithm_is_applied(log, tasks, tile):
    lanes = machine_for("cpu", 1).vector_bytes // 4
    choice = {"tile": tile, "panel": lanes} | ({"chunk": 32} if tile else {})
    text = stepwell.emit(
        CASE.model, "kernels", threads=1, records=host_log(log, record(tasks[0][0], **choice))
    )
    assert (f"tile = {tile} " in text, "@winograd" in text) == (bool(tile), bool(tile))
    assert "stepwell.algorithm" not in text
    check(CASE, [1, 2, 3], threads=1, records=log)


@pytest.mark.parametrize(
    "change",
    [{"rows": 1000}, {"row_loops": (0, 0)}, {"width": 0}, {"unroll": "__import__('os')"}, {"x": 1}],
    ids=str,
)
def test_an_illegal_schedule_is_refused(log, tasks, change):
    name, default = tasks[1]
    host_log(log, record(name, **default | change), record(tasks[0][0], tile=5))
    with pytest.warns(stepwell.TuningWarning, match="refused a record") as seen:
        assert kernels_with(log) == kernels_with(None)
    assert len(seen) == 2


def test_a_block_reduction_of_the_first_release_keeps_its_knobs(tmp_path):
    case = graph("float[4,2048] x", f"{constant('a', [1])}  y = ReduceMax (x, a)")
    scope = Scope.of(backend_for("cuda:sm_80"))
    (name,) = re.findall(
        r"func.func @(reduce_\w+)", stepwell.emit(case.model, "scheduled", "cuda:sm_80")
    )
    choice = {"kind": "team", "team": 8, "width": 2, "unroll": 3}
    log = write(tmp_path / "log.jsonl", Record(name, choice, "kept", 1.0, 2.0), scope=scope)
    scheduled = stepwell.emit(case.model, "scheduled", "cuda:sm_80", records=log)
    assert 'group = 8 : i64, kind = "block_reduction", unroll = 3' in scheduled
