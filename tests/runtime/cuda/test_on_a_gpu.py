"""The graphs in cases/ on a real GPU. Without one, they are skipped and the error is checked."""

import pytest

import stepwell
from stepwell.runtime.cuda.device import open_device
from support import models
from support.reference import check, expected_outputs


def why_no_gpu():
    try:
        open_device(0)
    except stepwell.DeviceError as error:
        return str(error)
    return None


def test_every_case_on_a_gpu():
    if why := why_no_gpu():
        pytest.skip(f"needs a GPU: {why}")
    for path in models.CASE_PATHS:
        case = models.load_case(path)
        expected = expected_outputs(case)
        check(case, range(4), expected, target="cuda")
        for precision in "tf32", "fp16":
            check(case, [3], expected, target="cuda", precision=precision)


def test_a_machine_without_a_gpu_gets_a_clear_error():
    if not why_no_gpu():
        pytest.skip("this machine has a GPU")
    case = models.graph("float[2] x", "y = Neg (x)")
    with pytest.raises(stepwell.DeviceError, match=r"driver is missing|no CUDA device"):
        stepwell.compile(case.model, "cuda:sm_80").run(case.feeds)
