"""What a model's outputs should be: ONNX Runtime's or, failing that, those of -O0."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx.numpy_helper import from_array, to_array

from stepwell.dialects.onnx.external import embed_external_data
from stepwell.dialects.onnx.signature import fed_inputs
from stepwell.pipelines.child_processes import describe_error
from stepwell.pipelines.compilation import Settings, opened
from stepwell.pipelines.compiler import compile
from stepwell.pipelines.levels import PLAIN
from stepwell.pipelines.targets import attach_target, machine_for
from stepwell.runtime.errors import UsageError
from stepwell.runtime.memory import Array

_IR_VERSION = 10  # later versions add only element types, and ONNX Runtime lags them
# The places of the input's zero point, the weights, and their zero point.
_INTEGER_PRODUCTS = {
    "MatMulInteger": (2, 1, 3),
    "QLinearConv": (2, 3, 5),
    "QLinearMatMul": (2, 3, 5),
}


def expected_outputs(
    source: onnx.ModelProto | Path,
    feeds: Mapping[str, Array],
    is_plain: bool,
    weights: Path | None = None,
) -> tuple[str, dict[str, Array]]:
    """Which referee was asked, and its outputs. `is_plain` says that -O0 is being checked."""
    if isinstance(source, Path):
        return "the same IR on the plain path", _run_plainly(source, feeds, weights)
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        return _ask_onnxruntime(_with_unsigned_weights(_for_any_shape(source)), feeds)
    except ImportError:
        why = "ONNX Runtime is not installed"
    except Exception as error:  # its errors have no common base
        why = f"ONNX Runtime refused the model: {describe_error(error).splitlines()[0]}"
    if is_plain:
        raise UsageError(f"-O0 has no referee ({why}). Check a higher level, against -O0.")
    shapes = {value.name: feeds[value.name].shape for value in fed_inputs(source.graph)}
    return f"Stepwell at -O0 ({why})", compile(source, opt_level=0, shapes=shapes).run(feeds)


def _run_plainly(path: Path, feeds: Mapping[str, Array], weights: Path | None) -> dict[str, Array]:
    with opened(path, Settings(weights=weights)) as compilation:
        compilation.require_unscheduled("--check")
        attach_target(compilation.module, machine_for("cpu", 1))
        compilation.pipeline = PLAIN
        return compilation.build().run(feeds)


def _ask_onnxruntime(
    source: onnx.ModelProto, feeds: Mapping[str, Array]
) -> tuple[str, dict[str, Array]]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(
        source.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    native = {name: array.astype(array.dtype.newbyteorder("=")) for name, array in feeds.items()}
    outputs = zip(session.get_outputs(), session.run(None, native), strict=True)
    return f"ONNX Runtime {onnxruntime.__version__}", {o.name: np.asarray(a) for o, a in outputs}


def _for_any_shape(source: onnx.ModelProto) -> onnx.ModelProto:
    """A copy without declared shapes, which `--shape` may have overridden."""
    model = copy.deepcopy(source)
    embed_external_data(model)
    model.ir_version = min(model.ir_version, _IR_VERSION)
    del model.graph.value_info[:]
    for value in *model.graph.input, *model.graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    return model


def _with_unsigned_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """The same products. On AVX2, ONNX Runtime's sums of uint8 times int8 saturate."""
    graph, add = model.graph, model.graph.initializer.append
    stored = {t.name: t for t in graph.initializer if t.data_type == onnx.TensorProto.INT8}
    for number, node in enumerate(graph.node):
        if not (places := _INTEGER_PRODUCTS.get(node.op_type)):
            continue
        inputs = [*node.input, *[""] * (places[-1] + 1 - len(node.input))]
        input_zero, weights, zero = (inputs[place] for place in places)
        if input_zero in stored or weights not in stored or (zero and zero not in stored):
            continue
        for place in places[1:]:
            signed = to_array(stored[inputs[place]]) if inputs[place] else np.zeros((), np.int8)
            inputs[place] = f"unsigned input {place} of node {number}"
            add(from_array(np.asarray(signed.view(np.uint8) ^ 128), inputs[place]))
        node.input[:] = inputs
    return model
