"""Converters that a user registers."""

import runpy
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import stepwell
from stepwell.converters import call, converts
from stepwell.dialects.onnx.conversion.node import CONVERTERS
from support.models import graph


@pytest.fixture(autouse=True)
def forget_converters():
    with mock.patch.dict(CONVERTERS):
        yield


def run(nodes, element="float"):
    case = graph(f"{element}[4] x", nodes)
    return case.feeds["x"], stepwell.compile(case.model).run(case.feeds)["y"]


def test_the_example(capsys):
    runpy.run_path(Path(__file__).parents[1] / "examples/custom_operator.py", run_name="__main__")
    assert "nearest centres" in capsys.readouterr().out


def test_a_narrow_operand_is_widened_and_the_result_rounded():
    converts("custom.Third")(lambda node: node.map(lambda x: x / 3, node.input()))
    x, y = run("y = custom.Third (x)", "float16")
    np.testing.assert_array_equal(y, np.float16(np.float32(x) / 3), strict=True)


def test_a_standard_operator_can_be_replaced():
    converts("Relu")(lambda node: call(node, "Neg", node.input()))
    x, y = run("y = Relu (x)")
    np.testing.assert_array_equal(y, -x)


@pytest.mark.parametrize(
    ("converter", "message"),
    [
        (lambda node: None, "must return a Tensor"),
        (lambda node: [np.zeros(4)], "must return a Tensor"),
        (lambda node: 1 / 0, "ZeroDivisionError"),
        (lambda node: call(node, "Magic", node.input()), "Magic"),
    ],
)
def test_a_faulty_converter_is_reported_with_its_node(converter, message):
    converts("custom.Faulty")(converter)
    with pytest.raises(stepwell.StepwellError, match=message) as caught:
        run("[mine] y = custom.Faulty (x)")
    assert "mine" in str(caught.value)


def test_the_decorator_needs_a_name():
    with pytest.raises(stepwell.UsageError, match="the name of an operator"):
        converts(lambda node: node.input())
