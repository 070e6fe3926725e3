"""A short seeded campaign of generated graphs, and the generator's own soundness."""

import functools
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import stepwell
from fuzzing import campaign
from fuzzing.graphs.firings import all_that_can_fire
from fuzzing.graphs.planted import BUGS, is_exposed_by
from fuzzing.graphs.search import example, shrunk, write_failure
from fuzzing.graphs.trial import trial

CPU_SEEDS = [*range(200), 399]  # the last reaches `lift-lines`, which few graphs do
GPU_SEEDS = [*range(300, 420), 660]  # the last reaches Winograd, which a GPU seldom gets
# `python -m fuzzing.graphs.planted` prints new ones, once the generator has changed.
EXPOSING_SEEDS = {
    "groups": 84,
    "odd size": 127,
    "second reader": 3,
    "schedule option": 22,
    "GPU tile edge": 3,
}


def test_generated_graphs_agree_with_the_referee_and_make_everything_fire():
    tally = campaign.run(functools.partial(trial, family="cpu"), CPU_SEEDS)
    tally.add(campaign.run(functools.partial(trial, family="cuda"), GPU_SEEDS))
    assert tally.failures == {}
    assert all_that_can_fire() - {row for row, _ in tally.counts} == set()


def test_a_graph_in_every_way():
    ways = {row for row, _ in trial(0, in_every_way=True) if row.startswith("way")}
    assert {f"way -O{level}" for level in range(5)} | {"way bundle"} <= ways


def test_graphs_are_valid_and_distinct():
    graphs = [example(seed)[0] for seed in range(100)]
    for graph in graphs:
        onnx.checker.check_model(graph.model, full_check=True)
    assert len({graph.digest for graph in graphs}) > 95


def test_a_step_that_has_nothing_to_choose_from_is_left_out():
    graph, _ = example(903594918511)  # it asks for an axis of a scalar
    onnx.checker.check_model(graph.model, full_check=True)


def test_a_seed_gives_the_same_graph_in_another_process():
    script = "from fuzzing.graphs.search import example; print(example(5)[0].digest)"
    tests = Path(__file__).parents[1]
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tests, text=True)
    assert printed.strip() == example(5)[0].digest


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_found(name):
    assert is_exposed_by(BUGS[name], EXPOSING_SEEDS[name])


def test_a_failure_shrinks_to_its_cause_and_is_written_ready_to_run(tmp_path):
    def has_a_conv(graph, way=None):
        return "it has a Conv" if "Conv" in (node.op_type for node in graph.nodes) else None

    examples = ((seed, example(seed)[0]) for seed in range(100))
    seed = next(seed for seed, graph in examples if has_a_conv(graph) and len(graph.nodes) > 5)
    graph, way, failure = shrunk(seed, seconds=3, fails=has_a_conv)
    assert [node.op_type for node in graph.nodes] == ["Conv"]
    write_failure(path := tmp_path / "failure.onnxtxt", graph, way, failure)
    outputs = stepwell.compile(path).run(dict(np.load(path.with_suffix(".npz"))))
    assert [v.fault_in(outputs[v.name]) for v in graph.outputs] == [None]
