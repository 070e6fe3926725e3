"""Whether the outputs of a damaged model that still compiles are right."""

import contextlib
import multiprocessing

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

import stepwell
from fuzzing.damage.protos import messages
from stepwell.dialects.ir.formats import working_dtype
from stepwell.dialects.onnx.loading.types import to_array
from stepwell.pipelines.common.comparison import compare
from stepwell.pipelines.common.isolation import Breakdown, isolated
from stepwell.tools.common.reference import expected_outputs

_PATIENCE = 5  # seconds


def judge(model, feeds, outputs):
    """ONNX Runtime is the reference, and only ONNX's reference can overrule it.

    Where it gives no answer and the reference does not agree either, -O0 must.
    """
    first = _ask(_onnxruntime, model, feeds)
    if _agree(outputs, first) or _agree(outputs, _ask(_reference, model, feeds)):
        return "right"
    if any(map(_is_extreme, messages(model))) or _is_cast_of_a_nan(first):
        return "overflows"
    assert first is None, f"ONNX Runtime gives {first}, not {outputs}"
    plain = stepwell.compile(model, opt_level=0).run(feeds)
    assert _agree(outputs, plain), f"-O0 gives {plain}, not {outputs}"
    return "as at -O0"


def _is_extreme(message):
    """A float so large that sums overflow or cancel, and that casts to integers are undefined."""
    values = []
    if isinstance(message, onnx.AttributeProto):
        values = [message.f, *message.floats]
    elif isinstance(message, onnx.TensorProto):
        with contextlib.suppress(stepwell.StepwellError):  # an unused one may be past reading
            array = to_array(message, "")
            values = array if working_dtype(array.dtype).kind == "f" else []
    return not np.all(np.abs(np.asarray(values, np.float64)) < 1e6)


def _is_cast_of_a_nan(answer):
    """x86 makes a NaN the least integer. ONNX defines no such cast, as in the log of a negative."""
    arrays = list((answer or {}).values())
    is_least = (a.dtype.kind == "i" and (a == np.iinfo(a.dtype).min).all() for a in arrays)
    return any(each.size for each in arrays) and all(is_least)


def _ask(reference, model, feeds):
    """In a fork, since a reference may crash or hang on an odd model. None without an answer."""
    multiprocessing.current_process().daemon = False  # a daemon may have no children
    with contextlib.suppress(stepwell.UsageError):
        answer = isolated(lambda _: reference(model, feeds), _PATIENCE)
        return None if isinstance(answer, Breakdown) else answer


def _onnxruntime(model, feeds):
    if not any(map(_is_a_dilated_same_pool, messages(model))):
        return expected_outputs(model, feeds, is_plain=True)[1]


def _is_a_dilated_same_pool(message):
    """ONNX Runtime pads it as if it were not dilated."""
    if not (isinstance(message, onnx.NodeProto) and message.op_type.endswith("Pool")):
        return False
    is_same = any(each.s.startswith(b"SAME") for each in message.attribute)
    return is_same and any(each.name == "dilations" for each in message.attribute)


def _reference(model, feeds):
    evaluator = ReferenceEvaluator(model)
    results = map(np.asarray, evaluator.run(None, feeds))
    return dict(zip(evaluator.output_names, results, strict=True))


def _agree(outputs, expected):
    return expected is not None and all(
        compare(array, expected[name], opt_level=3).agrees for name, array in outputs.items()
    )
