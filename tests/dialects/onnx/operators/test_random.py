"""The specification fixes distributions and not numbers, so these are tests of statistics."""

import math

import numpy as np
import pytest

import stepwell
from simulator.installing import simulated_gpu
from support.models import graph
from support.reference import assert_agree

DRAWS = graph(
    "float[200,100] x, float[2,4] logits",
    """
    uniform = RandomUniform <shape = [200, 100], low = -1.0, high = 3.0, seed = 1.0> ()
    twin = RandomUniformLike <low = -1.0, high = 3.0, seed = 1.0> (x)
    other = RandomUniformLike <low = -1.0, high = 3.0, seed = 2.0> (x)
    normal = RandomNormal <shape = [20000], mean = 5.0, scale = 2.0, dtype = 11> ()
    first = RandomNormalLike (x)
    second = RandomNormalLike (x)
    one = Constant <value_float = 1.0> ()
    scalar = RandomUniformLike (one)
    classes = Multinomial <sample_size = 10000, dtype = 7> (logits)
    """,
    "uniform, twin, other, normal, first, second, scalar, classes",
)
ODDS = np.array([[0.1, 0.2, 0.3, 0.4], [0.0, 0.75, 0.25, 0.0]])
with np.errstate(divide="ignore"):
    DRAWS.feeds["logits"] = (np.log(ODDS) + 100).astype(np.float32)


@pytest.fixture(scope="module")
def drawn():
    return stepwell.compile(DRAWS.model, seed=0).run(DRAWS.feeds)


def distance(samples, distribution):
    """Kolmogorov and Smirnov's statistic, which exceeds 1.95 by chance once in a thousand."""
    shares = np.vectorize(distribution)(np.sort(samples, None).astype(np.float64))
    return np.abs(shares - (np.arange(shares.size) + 0.5) / shares.size).max() * shares.size**0.5


def test_distributions(drawn):
    assert distance(drawn["uniform"], lambda x: (x + 1) / 4) < 1.95
    assert distance(drawn["normal"], lambda x: math.erfc((5 - x) / 8**0.5) / 2) < 1.95
    assert distance(drawn["first"], lambda x: math.erfc(-x / 2**0.5) / 2) < 1.95
    assert (drawn["normal"].dtype, drawn["scalar"].shape) == (np.float64, ())
    counts = np.array([np.bincount(row, minlength=4) for row in drawn["classes"]])
    np.testing.assert_allclose(counts / 10000, ODDS, rtol=0.1)


def test_only_equal_seeds_give_related_numbers(drawn):
    np.testing.assert_array_equal(drawn["uniform"], drawn["twin"])
    series = [drawn[name].ravel() for name in ("uniform", "other", "first", "second")]
    series += [np.roll(series[0], 1), np.roll(series[2], 1)]
    assert np.abs(np.corrcoef(series) - np.eye(len(series))).max() < 0.03


def test_every_level_and_target_draws_the_same(drawn):
    for level in 0, 1:
        model = stepwell.compile(DRAWS.model, opt_level=level, seed=0)
        assert_agree(model.run(DRAWS.feeds), drawn, level)
    with simulated_gpu(80):
        assert_agree(stepwell.compile(DRAWS.model, target="cuda", seed=0).run(DRAWS.feeds), drawn)


def test_a_row_with_no_possible_class_is_reported():
    feeds = DRAWS.feeds | {"logits": np.full((2, 4), -np.inf, np.float32)}
    with pytest.raises(stepwell.InputError, match=r"Multinomial.*no class that is possible"):
        stepwell.compile(DRAWS.model).run(feeds)


def test_each_iteration_of_a_loop_draws_afresh():
    def loop(name, body):
        return f"""{name} = Loop (three, "") <body = g (int64 {name}i, bool {name}c)
            => (bool {name}c, {name}row) {{ {body} }}>"""

    inner = loop("yrow", "yrowrow = RandomUniform <shape = [4], seed = 0.0> ()")
    case = graph("", "three = Constant <value_int = 3> ()\n" + loop("y", inner))
    drawn = stepwell.compile(case.model).run({})["y"]
    assert np.unique(drawn).size == drawn.size == 36


@pytest.mark.parametrize("element", ["float", "double", "float16", "bfloat16"])
def test_bernoulli_gives_1_with_the_given_chance(element):
    case = graph(
        f"{element}[10000,4] p",
        "y = Bernoulli (p)  z = Bernoulli <dtype = 9> (p)",
        "y, z",
        opset=22,
    )
    chances = np.array([0, 0.1, 0.75, 1], case.feeds["p"].dtype)
    drawn = stepwell.compile(case.model, seed=0).run({"p": np.tile(chances, (10000, 1))})
    assert (drawn["y"].dtype, drawn["z"].dtype) == (chances.dtype, bool)
    for each in drawn.values():
        np.testing.assert_allclose(each.mean(0, np.float64), chances, rtol=0.1)


def test_calls_and_seeds_give_unrelated_numbers():
    case = graph("", "y = RandomUniform <shape = [20000]> ()")
    model, series = stepwell.compile(case.model), []
    for seed in 0, 1, 2**63:
        model.reseed(seed)
        series += [model.run({})["y"] for _ in range(3)]
    series.append(np.roll(series[0], 1))
    assert np.abs(np.corrcoef(series) - np.eye(len(series))).max() < 0.03
    first_of_each_call = [model.run({})["y"][0] for _ in range(1000)]
    assert distance(first_of_each_call, lambda x: x) < 1.95
