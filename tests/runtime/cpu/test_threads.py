"""Many threads in one model and one compiler, and the pool's own threads."""

import ctypes
import platform
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest

import stepwell
from support.forking import in_child
from support.models import graph
from support.serving import (
    check_layer,
    feeds,
    layer,
    needs_proc,
    run_script,
    thread_ids,
    thread_status,
)

NETWORK = graph(
    """float[1,3,45,51] x, float[32,3,3,3] w_a, float[32,32,3,3] w_b, float[32,1,3,3] w_c,
       float[96,32,1,1] w_d, float[96,200] w_e""",
    """a = Conv (x, w_a)  b = Conv (a, w_b)  c = Conv <group = 32> (b, w_c)  d = Conv (c, w_d)
       p = GlobalAveragePool (d)  f = Flatten (p)  y = MatMul (f, w_e)""",
    outputs="y, d",
)


def bits(model, scale=1):
    return [array.tobytes() for array in model.run({"x": NETWORK.feeds["x"] * scale}).values()]


@pytest.mark.parametrize("threads", [2, 7])
def test_the_bits_do_not_depend_on_the_threads(threads):
    alone, shared = (stepwell.compile(NETWORK.model, threads=n) for n in (1, threads))
    assert shared.threads == threads
    assert all(bits(shared) == bits(alone) for _ in range(20))


def test_many_callers_may_share_one_model():
    model = stepwell.compile(NETWORK.model, threads=2)
    expected = [bits(model, scale) for scale in range(60)]
    with ThreadPoolExecutor(4) as callers:
        assert list(callers.map(lambda scale: bits(model, scale), range(60))) == expected


def together(count, work):
    barrier = threading.Barrier(count)
    with ThreadPoolExecutor(count) as callers:
        list(callers.map(lambda number: (barrier.wait(), work(number)), range(count)))


def test_many_callers_may_share_a_session_with_open_shapes():
    session = stepwell.InferenceSession(layer("n"))

    def call(number):
        for turn in range(20):
            given = feeds(rows := (3, 256)[(number + turn) % 2], seed=number)
            check_layer(session.model, rows, seed=number)
            assert session.run(None, given)[0].tobytes() == session.model.run(given)["y"].tobytes()

    together(6, call)


def test_many_threads_may_compile_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path))
    together(4, lambda n: check_layer(stepwell.compile(layer(1 + n % 2)), rows=1 + n % 2))


def test_threads_may_work_after_the_main_one_has_returned_and_while_the_process_ends(tmp_path):
    script = """if True:
        import sys, threading, numpy, stepwell

        def serve():
            threading.main_thread().join()
            model = stepwell.compile(sys.argv[1], threads=2)
            feeds = {"x": numpy.ones((256, 64), "f4")}
            print(model.run(feeds)["y"].shape)
            endless = map(model.run, iter(lambda: feeds, None))
            threading.Thread(target=all, args=[endless], daemon=True).start()

        threading.Thread(target=serve).start()
    """
    onnx.save(layer(), tmp_path / "layer.onnx")
    assert run_script(script, tmp_path / "layer.onnx") == "(256, 64)\n"


def test_a_process_that_can_start_no_thread_still_compiles_and_runs(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    check_layer(stepwell.compile(layer(), threads=1))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="sets a register of x86")
def test_workers_compute_in_their_callers_floating_point_mode():
    alone, shared = (stepwell.compile(NETWORK.model, threads=n) for n in (1, 2))
    usual = bits(shared)

    def round_upward():
        bits(shared)  # the workers start, in the usual mode
        assert ctypes.CDLL("libm.so.6").fesetround(0x800) == 0
        expected = bits(alone)
        assert expected != usual
        assert all(bits(shared) == expected for _ in range(50))

    assert in_child(round_upward) == 0


def with_new_workers(threads):
    """A model that has run, and the threads that it started."""
    before = thread_ids()
    check_layer(model := stepwell.compile(layer(), threads=threads))
    wait_until(lambda: len(thread_ids() - before) == threads - 1)
    return model, thread_ids() - before


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@needs_proc
def test_idle_workers_sleep_and_leave_signals_alone():
    model, workers = with_new_workers(5)

    def statuses():
        return [thread_status(each) for each in workers]

    def switches():
        return [[n for name, n in each.items() if "ctxt_switches" in name] for each in statuses()]

    def are_asleep():
        before = switches()
        time.sleep(0.2)
        return switches() == before and all(each["State"][0] == "S" for each in statuses())

    wait_until(are_asleep)
    for blocked in (int(each["SigBlk"], 16) for each in statuses()):
        assert [blocked >> n - 1 & 1 for n in (signal.SIGTERM, signal.SIGSEGV)] == [1, 0]
    check_layer(model)


@needs_proc
def test_a_pool_is_shared_and_ends_with_its_last_model():
    first, workers = with_new_workers(6)
    before, second = thread_ids(), stepwell.compile(layer(), threads=6)
    del first
    check_layer(second)
    wait_until(lambda: thread_ids() <= before)
    assert workers <= thread_ids()
    del second
    wait_until(lambda: not workers & thread_ids())
