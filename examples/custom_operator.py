"""Teach Stepwell two operators of your own: one as a formula, and one made of ONNX's."""

import numpy as np
import onnx

import stepwell
from stepwell.converters import Node, Tensor, apply, call, converts, reduce

MODEL = """
<ir_version: 10, opset_import: ["" : 21, "com.example" : 1]>
nearest (float[5,8] points, float[3,8] centres) => (float[5,3] shares) {
    distances = com.example.Distances (points, centres)
    shares = com.example.Softmin <temperature = 0.5> (distances)
}
"""


@converts("com.example.Distances")
def distances(node: Node) -> Tensor:
    left, right = node.input(0), node.input(1)
    if left.rank != 2 or left.shape[1:] != right.shape[1:]:
        node.invalid("the inputs must be matrices with rows of one length")

    def square(at, inner):
        difference = left[at[0], inner[0]] - right[at[1], inner[0]]
        return difference * difference

    total = reduce("add", (left.shape[0], right.shape[0]), left.shape[1:], square)
    return node.map(lambda x: apply("math.sqrt", x), total)


@converts("com.example.Softmin")
def softmin(node: Node) -> list[Tensor]:
    scaled = node.map(lambda x: -x / node.attribute("temperature", 1.0), node.input())
    return call(node, "Softmax", scaled, axis=-1)


if __name__ == "__main__":
    generator = np.random.default_rng(0)
    points, centres = (generator.standard_normal((n, 8), np.float32) for n in (5, 3))
    model = stepwell.compile(onnx.parser.parse_model(MODEL))
    shares = model.run({"points": points, "centres": centres})["shares"]
    odds = np.exp(-np.linalg.norm(points[:, None] - centres, axis=2) / 0.5)
    np.testing.assert_allclose(shares, odds / odds.sum(1, keepdims=True), rtol=1e-4)
    print("nearest centres:", shares.argmax(1))
