"""Nodes that are compiled once, with open extents, and then run at several sizes."""

import numpy as np

import stepwell
from stepwell.pipelines.dynamic.specialized_model import SpecializedModel
from support.checked_mode import GUARDS, checked_mode
from support.nodes import Nodes
from support.reference import assert_agree, expected_outputs


def one_program(model, level=3):
    """A call that needs another program fails."""
    compiled = stepwell.compile(model, opt_level=level)
    program = getattr(compiled, "usual", compiled)
    assert not isinstance(program, SpecializedModel), program._reason
    return program


def opened(cases):
    """Each dimension that differs between the cases is open, under a name of its own."""
    model = type(cases[0].model)()
    model.CopyFrom(cases[0].model)
    for value in model.graph.input:
        by_axis = np.transpose([case.feeds[value.name].shape for case in cases])
        for dimension, extents in zip(value.type.tensor_type.shape.dim, by_axis, strict=True):
            if len(set(extents)) > 1:
                dimension.ClearField("dim_value")
    return model


def fixed_outputs(case):
    """For what ONNX Runtime lacks, or gets wrong."""
    return stepwell.compile(case.model, opt_level=0).run(case.feeds)


def check_sizes(add_nodes, sizes, levels=(3,), opset=22, oracle=expected_outputs):
    """`add_nodes` takes a `Nodes`, and the numbers of one entry of `sizes`."""
    built = [Nodes(opset) for _ in sizes]
    for nodes, size in zip(built, sizes, strict=True):
        add_nodes(nodes, *size)
    cases = [nodes.case() for nodes in built]
    expected = [nodes.expected or oracle(case) for nodes, case in zip(built, cases, strict=True)]
    for level in levels:
        program = one_program(opened(cases), level)
        for number, (case, wanted) in enumerate(zip(cases, expected, strict=True)):
            with checked_mode(GUARDS[number % 2]):
                outputs = program.run(case.feeds)
            assert_agree(outputs, wanted, f"{level}, at sizes {sizes[number]}")
