import pytest

from support.node_cases import OPERATORS, unexpected_faults


@pytest.mark.parametrize("level", [0, 3])
@pytest.mark.parametrize("operator", OPERATORS)
def test_onnx_node_cases(operator, level):
    assert unexpected_faults(operator, opt_level=level) == {}
