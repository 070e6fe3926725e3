import numpy as np
import onnx
import onnxruntime
import pytest

import stepwell
from stepwell.dialects.onnx.loading.types import schema_type
from stepwell.pipelines.ort_compat import session, session_options
from stepwell.pipelines.ort_compat.session import InferenceSession
from stepwell.pipelines.ort_compat.session_options import CPU, CUDA, RunOptions, SessionOptions
from stepwell.runtime.program import TensorSpec
from support.models import graph_text

X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2


def model_bytes(rows="N"):
    inputs = f"float[{rows},3] x, int64[3] n, float[1] b = {{0.5}}"
    outputs = f"float[{rows},3] y, int64[3] m"
    model = onnx.parser.parse_model(graph_text(inputs, "y = Add (x, b)  m = Neg (n)", outputs))
    model.producer_name, model.doc_string, model.graph.doc_string = "tests", "a model", "a graph"
    onnx.helper.set_model_props(model, {"names": "{0: 'cat'}"})
    return model.SerializeToString()


def script(ort, path):
    """What it sees of the module `ort`."""
    ort.set_default_logger_severity(3)
    options = ort.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    made = ort.InferenceSession(path, sess_options=options, providers=[CPU])
    values = made.get_inputs(), made.get_outputs(), made.get_overridable_initializers()
    feeds, meta = {"x": X, "n": [1, 2, 3]}, made.get_modelmeta()
    runs = [
        made.run(None, feeds),
        made.run([], feeds, ort.RunOptions()),
        made.run(output_names=["m", "y"], input_feed=feeds | {"b": np.float32([2])}),
    ]
    return (
        [[(value.name, value.type, value.shape) for value in each] for each in values],
        [[(array.dtype, array.tolist()) for array in run] for run in runs],
        {name: getattr(meta, name) for name in session.ModelMetadata.__annotations__},
        (made.get_providers(), made.get_provider_options()),
        made.get_session_options().intra_op_num_threads,
        CPU in ort.get_available_providers(),
    )


@pytest.mark.parametrize("rows", ["2", "N"])
def test_a_script_changes_only_its_import(rows, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(model_bytes(rows))
    assert script(stepwell, path) == script(stepwell, path) == script(onnxruntime, path)


@pytest.fixture
def arguments(monkeypatch):
    """Those of the last call of `compile`, which is not made."""
    seen = {}
    monkeypatch.setattr(session, "compile", lambda _, **given: seen.clear() or seen.update(given))
    return seen


def test_options_become_settings(arguments):
    InferenceSession(model_bytes())
    assert arguments == {"opt_level": 3, "threads": None, "shapes": {}, "seed": None}
    options = SessionOptions()
    options.intra_op_num_threads, options.graph_optimization_level = 3, 0
    options.add_free_dimension_override_by_name("N", 5)
    InferenceSession(model_bytes(), options, seed=4)
    assert arguments == {"opt_level": 2, "threads": 3, "shapes": {"x": [5, 3]}, "seed": 4}


def test_the_first_available_provider_runs_the_model(arguments, monkeypatch):
    providers = ["TensorrtExecutionProvider", (CUDA, {"device_id": "1", "use_tf32": 1})]
    monkeypatch.setattr(session_options, "get_available_providers", lambda: [CPU])
    with pytest.warns(UserWarning, match="Tensorrt.*CUDA.* cannot be used") as caught:
        made = InferenceSession(model_bytes(), providers=providers)
    assert (made.get_providers(), caught[0].filename) == ([CPU], __file__)
    assert "target" not in arguments
    monkeypatch.setattr(session_options, "get_available_providers", lambda: [CUDA, CPU])
    made.set_providers(providers[1:])
    assert made.get_providers() == [CUDA, CPU]
    assert arguments.items() >= {"target": "cuda", "device": 1, "precision": "tf32"}.items()
    made.set_providers([CPU, CUDA])
    assert "target" not in arguments


def test_an_option_that_should_write_a_file_warns():
    with pytest.warns(UserWarning, match="enable_profiling writes no file"):
        InferenceSession(model_bytes(), SessionOptions(enable_profiling=True))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"sess_options": [CPU]}, "must be a stepwell.SessionOptions"),
        ({"sess_options": SessionOptions(intra_op_num_threads=-1)}, "threads must be"),
        ({"sess_options": SessionOptions(graph_optimization_level=7)}, "7 is not a Graph"),
        ({"providers": CPU}, "must be a list"),
        ({"providers": [CPU], "provider_options": [{}, {}]}, "same length"),
        ({"providers": [(CPU, 3)]}, "is not a provider"),
    ],
)
def test_bad_options(given, message):
    with pytest.raises(stepwell.UsageError, match=message):
        InferenceSession(model_bytes(), **given)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ((["z"], {}), "no output named 'z'. Its outputs are: 'y', 'm'"),
        (("y", {}), r"must be a list, as in \['y'\]"),
        ((None, {"x": X}), "no array was given for input 'n'"),
        ((None, {"x": X, "n": [1, [2]]}), "a list does not suit"),
        ((None, [X]), "must be a dict"),
        ((None, {}, RunOptions(terminate=True)), "terminate is set"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(stepwell.StepwellError, match=message):
        InferenceSession(model_bytes()).run(*call)


def test_every_element_type_is_spelled_as_in_onnx():
    for dtype in map(onnx.helper.tensor_dtype_to_np_dtype, onnx.helper.get_all_tensor_dtypes()):
        assert session.NodeArg.of(TensorSpec("x", dtype, ())).type == schema_type(dtype)
