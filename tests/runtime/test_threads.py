import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest

import stepwell
from support.models import graph

NETWORK = graph(
    """float[1,3,45,51] x, float[32,3,3,3] w_a, float[32,32,3,3] w_b, float[32,1,3,3] w_c,
       float[96,32,1,1] w_d, float[96,200] w_e""",
    """a = Conv (x, w_a)  b = Conv (a, w_b)  c = Conv <group = 32> (b, w_c)  d = Conv (c, w_d)
       p = GlobalAveragePool (d)  f = Flatten (p)  y = MatMul (f, w_e)""",
    outputs="y, d",
)


def bits(model, scale=1):
    return [array.tobytes() for array in model.run({"x": NETWORK.feeds["x"] * scale}).values()]


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_the_bits_do_not_depend_on_the_threads(threads):
    alone, shared = (stepwell.compile(NETWORK.model, threads=n) for n in (1, threads))
    assert shared.threads == threads
    assert all(bits(shared) == bits(alone) for _ in range(20))


def test_many_callers_may_share_one_model():
    model = stepwell.compile(NETWORK.model, threads=2)
    expected = [bits(model, scale) for scale in range(60)]
    with ThreadPoolExecutor(4) as callers:
        assert list(callers.map(lambda scale: bits(model, scale), range(60))) == expected


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_runs_its_parents_model():
    model, context = stepwell.compile(NETWORK.model, threads=2), multiprocessing.get_context("fork")
    expected, answers = bits(model), context.Queue()
    child = context.Process(target=lambda: answers.put(bits(model) == expected), daemon=True)
    child.start()
    assert answers.get(timeout=60)
