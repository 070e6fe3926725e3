"""Runs the one program of a model with open dimensions at several sizes."""

import copy

import numpy as np

import stepwell
from support.checked_mode import checked_mode
from support.models import Case, random_array
from support.reference import assert_agree, expected_outputs


def at_sizes(case, **given):
    """With new feeds. A name is a dimension's, or that of an input to fill with the value."""
    generator, feeds = np.random.default_rng(0), {}
    for value in map(copy.deepcopy, case.model.graph.input):
        for dimension in value.type.tensor_type.shape.dim:
            if dimension.dim_param:
                dimension.dim_value = given[dimension.dim_param]
        array = feeds[value.name] = random_array(value, generator)
        if value.name in given:
            array[...] = given[value.name]
    return Case(case.model, feeds, case.weights)


def one_program(model, level=3):
    """It has nothing to fall back on."""
    compiled = stepwell.compile(model, opt_level=level)
    program = getattr(compiled, "usual", compiled)
    assert not hasattr(program, "_reason"), program._reason
    return program


def check_sizes(case, sizes, level=3):
    model = one_program(case.model, level)
    for sized in (at_sizes(case, **each) for each in sizes):
        expected = expected_outputs(sized)
        for guard in "leading", "trailing":
            with checked_mode(guard):
                assert_agree(model.run(sized.feeds), expected, level)
    return model
