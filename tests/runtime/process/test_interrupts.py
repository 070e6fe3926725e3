"""Ctrl-C raises KeyboardInterrupt without waiting for native code, and harms nothing."""

import gc
import inspect
import itertools
import signal
import sys
import threading

import numpy as np
import pytest
from mlir import ir

import stepwell
from stepwell.dialects.builtin import nested_operations, new_context
from stepwell.pipelines.backends.cpu import objects
from support.forking import in_child
from support.models import graph
from support.serving import check_layer, layer

COUNTING = graph(
    "int64 n, float[4] x",
    """y = Loop <body = step (int64 i, bool go, float[4] a) => (bool on, float[4] b) {
           on = Identity (go)  b = Cos (a) }> (n, "", x)""",
)


def press_ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def passes_in_a_child(test):
    """There a signal cannot reach pytest, and the thread is the main one."""

    def with_the_usual_handler():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        test()

    return in_child(with_the_usual_handler) == 0


def interrupted_at(count, call):
    """Whether `call` began `count` of Stepwell's functions. Ctrl-C came as that one began."""

    def watch(frame, event, argument):
        # A generator may be closing, and Python drops what is raised then.
        is_ours = frame.f_globals.get("__name__", "").startswith("stepwell")
        if is_ours and not frame.f_code.co_flags & inspect.CO_GENERATOR and next(calls) == count:
            raise KeyboardInterrupt

    calls = itertools.count()
    sys.settrace(watch)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def test_a_compilation_may_be_interrupted_anywhere(monkeypatch):
    monkeypatch.setenv("STEPWELL_CACHE_SIZE", "0")

    def compile_and_run(source):
        check_layer(stepwell.compile(source), 3)

    def test():
        gc.disable()  # Python also drops what is raised in a finaliser
        compile_and_run(source := layer(3))  # the imports
        count = 1
        while interrupted_at(count, lambda: compile_and_run(source)):
            assert ir.Context.current is None
            count = count * 3 // 2 + 1
        assert count > 1000
        assert in_child(lambda: compile_and_run(source)) == 0

    assert passes_in_a_child(test)


def test_a_walk_of_the_ir_runs_no_python_whose_interrupt_mlir_would_swallow():
    with new_context():
        module = ir.Module.parse("func.func @f() { return }")
        assert not interrupted_at(1, lambda: nested_operations(module.operation))


def test_ctrl_c_does_not_wait_for_llvm(monkeypatch):
    def test():
        released, generate, presses = threading.Event(), objects.generate, [press_ctrl_c]

        def slowly(*arguments):
            if presses:
                presses.pop()()
                released.wait()
            return generate(*arguments)

        monkeypatch.setenv("STEPWELL_CACHE_SIZE", "0")
        monkeypatch.setattr(objects, "generate", slowly)
        with pytest.raises(KeyboardInterrupt):
            stepwell.compile(layer(3))
        released.set()
        check_layer(stepwell.compile(layer(3)), 3)

    assert passes_in_a_child(test)


def test_ctrl_c_does_not_wait_for_a_run():
    model, x = stepwell.compile(COUNTING.model), COUNTING.feeds["x"]

    def test():
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, press_ctrl_c).start()
            model.run({"n": np.int64(2**62), "x": x})
        np.testing.assert_allclose(model.run({"n": np.int64(1), "x": x})["y"], np.cos(x), atol=1e-6)

    assert passes_in_a_child(test)
