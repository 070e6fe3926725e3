"""Expected outputs from engines other than Stepwell, and the comparison with them."""

import numpy as np
import onnxruntime
from onnx.reference import ReferenceEvaluator

import stepwell
from support.checked_mode import checked_mode

# By element size, the error allowed: this share of the element's magnitude plus a typical one, and
# never more than this share of the largest.
TOLERANCES = {4: 1e-4, 8: 1e-9}
NARROW_TOLERANCES = {"tf32": 3e-3, "fp16": 3e-3}  # for the few layers of a test
_MEDIANS = 3  # in a typical magnitude: two standard deviations, if the elements are normal


def plain_session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=False)


def expected_outputs(case):
    """From ONNX Runtime without its optimiser, unless the model's metadata names the reference."""
    model = case.model
    if any((p.key, p.value) == ("oracle", "reference") for p in model.metadata_props):
        results = ReferenceEvaluator(model).run(None, case.feeds)
    else:
        results = plain_session(model).run(None, case.feeds)
    return {o.name: np.asarray(r) for o, r in zip(model.graph.output, results, strict=True)}


def assert_agree(outputs, expected, level=3, share=None, cancels=False):
    """`share` takes the place of the level's tolerance.

    `cancels` says that small elements are sums of large terms, whose errors they keep. All are then
    held to a share of the largest.
    """
    assert list(outputs) == list(expected)
    for name, wanted in expected.items():
        got, label = outputs[name], f"{name} at -O{level}"
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), label
        if wanted.dtype.kind != "f":
            np.testing.assert_array_equal(got, wanted, label)
            continue
        limit = share or TOLERANCES[wanted.itemsize] * (10 if level == 4 else 1)
        typical, largest = _magnitudes(wanted)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=limit * largest, err_msg=label)
        if not cancels:
            np.testing.assert_allclose(got, wanted, rtol=limit, atol=limit * typical, err_msg=label)


def _magnitudes(array):
    """A typical one, which outliers and zeros do not move, and the largest that is finite."""
    sizes = np.abs(array[np.isfinite(array) & (array != 0)], dtype=np.float64)
    return (_MEDIANS * np.median(sizes), sizes.max()) if sizes.size else (0, 0)


def check(case, levels=(0, 1, 2, 3), expected=None, **options):
    """Code for a CPU runs in the checked mode, against the leading guard at even levels."""
    expected = expected or expected_outputs(case)
    for level in levels:
        with checked_mode("trailing" if level % 2 else "leading"):
            outputs = stepwell.compile(case.model, opt_level=level, **options).run(case.feeds)
        assert_agree(outputs, expected, level, NARROW_TOLERANCES.get(options.get("precision")))
