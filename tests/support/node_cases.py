"""ONNX's own node tests, for every operator that has a converter."""

import functools
import re
import warnings

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import stepwell
import stepwell.dialects.onnx.operators
from stepwell.dialects.onnx.node import CONVERTERS

OPERATORS = sorted(CONVERTERS)
# The only reasons for which a case of a supported operator may be refused.
REFUSALS = "Stepwell compiles float32|is not a tensor|training_mode|Stepwell reads 7 to"

# This case's expected values count what overhangs the padding. ONNX Runtime, like us, does not.
DISAGREEMENTS = {"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"}


@functools.cache
def cases_by_operator():
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    found = {}
    for case in cases:
        if len(case.model.graph.node) == 1 and not case.model.graph.node[0].domain:
            found.setdefault(case.model.graph.node[0].op_type, []).append(case)
    return found


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def run(case, options):
    """An input that decides a shape is made a constant, as the error message advises."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    names = [value.name for value in model.graph.input]
    feeds = dict(zip(names, map(as_array, case.data_sets[0][0]), strict=True))
    while True:
        try:
            return stepwell.compile(model, **options).run(feeds)
        except stepwell.UnsupportedError as error:
            if not (needed := re.search("a run-time value for '(.*?)'", str(error))):
                raise
            array = np.asarray(feeds.pop(needed[1]))
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, needed[1]))


def fault(case, options):
    try:
        outputs = run(case, options)
        for got, value in zip(outputs.values(), case.data_sets[0][1], strict=True):
            wanted = np.asarray(as_array(value))
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(got, wanted, case.rtol, case.atol, strict=True)
            else:
                np.testing.assert_array_equal(got, wanted, strict=True)
    except stepwell.UnsupportedError as error:
        return None if re.search(REFUSALS, str(error)) else str(error)
    except AssertionError as error:
        return str(error)
    return None


def unexpected_faults(operator, most=None, **options):
    """Of the operator's cases, or of `most` of them, evenly spread."""
    cases = cases_by_operator()[operator]
    faults = {
        case.name: fault(case, options) for case in cases[:: -(-len(cases) // (most or len(cases)))]
    }
    return {name: why for name, why in faults.items() if bool(why) != (name in DISAGREEMENTS)}
