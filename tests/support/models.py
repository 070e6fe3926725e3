"""Models from ONNX's text format, with seeded data.

An input named w_* becomes a random constant, and one named w_pos_* a positive one.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from stepwell.dialects.ir.formats import working_dtype

CASES = Path(__file__).parents[1] / "cases"
CASE_PATHS = sorted(CASES.glob("*/*.onnxtxt"))
# Two of the graphs take minutes or gigabytes at full size, so most tests run them smaller.
_SHRUNK = {
    "conv3d-same-uneven-kernel": {"128,64,32": "17,6,5"},
    "depthwise-deconv-upsample16": {"768,768": "23,29", "12288,12288": "368,464"},
}


@dataclass
class Case:
    model: onnx.ModelProto
    feeds: dict
    weights: dict


def parse(text, seed=0):
    model, generator = onnx.parser.parse_model(text), np.random.default_rng(seed)
    defaulted = {tensor.name for tensor in model.graph.initializer}
    case = Case(model, {}, {})
    for value in [each for each in model.graph.input if each.name not in defaulted]:
        array = random_array(value, generator)
        if value.name.startswith("w_"):
            case.weights[value.name] = array
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
            model.graph.input.remove(value)
        else:
            case.feeds[value.name] = array
    return case


def load_case(path, shrink=True):
    text = path.read_text()
    for full, small in _SHRUNK.get(path.stem, {}).items() if shrink else ():
        text = text.replace(full, small)
    return parse(text)


def graph_text(inputs, nodes, outputs="y", opset=19):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "custom" : 1]>'
    return f"{header}\ng ({inputs}) => ({outputs}) {{\n{nodes}\n}}"


def graph(inputs, nodes, outputs="y", opset=19, seed=0):
    return parse(graph_text(inputs, nodes, outputs, opset), seed)


def tensor(name, shape, element="float"):
    return f"{element}{[int(n) for n in shape] or ''} {name}"


def attributes(**values):
    """Node attributes as text. Those that are None are left out."""

    def spelled(value):
        return f'"{value}"' if isinstance(value, str) else np.asarray(value).tolist()

    listed = [f"{name} = {spelled(value)}" for name, value in values.items() if value is not None]
    return f"<{', '.join(listed)}>" if listed else ""


def constant(name, values):
    kind = "floats" if np.asarray(values).dtype.kind == "f" else "ints"
    return f"{name} = Constant <value_{kind} = {np.asarray(values).tolist()}> ()"


def random_array(value, generator):
    declared = value.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
    shape = [dimension.dim_value for dimension in declared.shape.dim]
    if working_dtype(dtype).kind == "f":
        data = generator.standard_normal(shape)
    elif dtype.kind == "b":
        data = generator.integers(0, 2, shape)
    else:
        signs = generator.choice([-1, 1], shape) if dtype.kind == "i" else 1
        data = generator.integers(1, 10, shape) * signs
    positive = value.name.startswith("w_pos_")
    return np.asarray(np.abs(data) + 0.1 if positive else data).astype(dtype)
