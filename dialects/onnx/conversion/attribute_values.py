"""Refuses attribute values that ONNX's checker lets through, but that its text gives no meaning.

Engines differ on them, so any answer would be a guess.
"""

import math

import onnx

from stepwell.dialects.onnx.conversion.node import Node

_FLAGS = {
    *("align_corners", "allowzero", "antialias", "ceil_mode", "count_include_pad"),
    *("exclude_outside", "exclusive", "fmod", "input_forget", "inverse"),
    *("is_causal", "keepdims", "largest", "layout", "new_axis"),
    *("noop_with_empty_axes", "onesided", "periodic", "reverse", "select_last_index"),
    *("sorted", "storage_order", "training_mode", "upper"),
}
_COEFFICIENTS = {"alpha", "beta", "bias", "epsilon", "gamma", "lambd", "scale", "spatial_scale"}


def check_attribute_values(node: Node) -> None:
    for each in node.proto.attribute:
        if each.type in (each.INT, each.FLOAT) and (demand := _unmet_demand(node.op_type, each)):
            node.invalid(f"{each.name} must be {demand}, not {node.attribute(each.name)}")


def _unmet_demand(operator: str, attribute: onnx.AttributeProto) -> str | None:
    name, value = attribute.name, onnx.helper.get_attribute_value(attribute)
    if name in _FLAGS and value not in (0, 1):
        return "0 or 1"
    if name in _COEFFICIENTS and not math.isfinite(value):
        return "a finite number"
    if name in ("softcap", "max_skip_count") and not 0 <= value < math.inf:
        return "a finite number from 0 up"
    if name == "clip" and not value > 0:
        return "above 0"
    if (operator, name, value) == ("Celu", "alpha", 0):
        return "a number to divide by"
    return None
