"""A forked child can use its parent's models, whatever the parent's other threads were doing."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import stepwell
from simulator.installing import simulated_gpu
from support.forking import in_child
from support.models import graph
from support.serving import check_layer, layer


def test_a_child_runs_and_drops_its_parents_model():
    models = [stepwell.compile(layer(), threads=9)]
    check_layer(models[0])

    def run_and_drop():
        check_layer(models.pop())
        gc.collect()  # which must not wait for the parent's workers

    assert in_child(run_and_drop) == 0
    check_layer(models[0])


def test_a_fork_while_other_threads_run():
    models = [stepwell.compile(layer(rows), threads=2) for rows in (256, "n")]
    done = threading.Event()

    def run_both():
        for model in models:
            check_layer(model)

    def keep_running():
        while not done.is_set():
            run_both()

    run_both()
    with ThreadPoolExecutor(2) as callers:
        running = [callers.submit(keep_running) for _ in range(2)]
        try:
            assert [in_child(run_both) for _ in range(5)] == [0] * 5
        finally:
            done.set()
    assert [each.exception() for each in running] == [None, None]


@pytest.mark.parametrize("rows", [3, "n"])
def test_a_fork_while_another_thread_compiles(rows):
    class Watch(stepwell.Instrument):
        def start(self, pipeline):
            events.append("start")
            started.set()

        def finish(self):
            events.append("finish")

    def compile_and_run():
        check_layer(opened or stepwell.compile(layer(3), instruments=[Watch()]), 3)

    def in_the_child():
        assert events == ["start", "finish"]
        compile_and_run()

    events, started = [], threading.Event()
    opened = rows == "n" and stepwell.compile(layer("n"), instruments=[Watch()])
    with ThreadPoolExecutor(1) as caller:
        compiling = caller.submit(compile_and_run)
        started.wait(60)
        assert in_child(in_the_child) == 0
        compiling.result()


def test_a_compilation_may_itself_fork():
    class Fork(stepwell.Instrument):
        def after(self, step):
            if step.kernel and step.phase == "lower_entries" and not statuses:
                statuses.append(in_child(lambda: check_layer(stepwell.compile(layer()))))

    statuses = []
    check_layer(stepwell.compile(layer(3), instruments=[Fork()]), 3)
    assert statuses == [0]


def test_a_child_is_told_that_the_gpu_stays_with_its_parent():
    def run():
        with pytest.raises(stepwell.DeviceError, match="was forked"):
            model.run(case.feeds)

    case = graph("float[4] x", "y = Relu (x)")
    with simulated_gpu():
        (model := stepwell.compile(case.model, "cuda")).run(case.feeds)
        assert in_child(run) == 0
