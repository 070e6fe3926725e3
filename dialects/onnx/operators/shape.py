"""Operators that rearrange axes: Reshape and its kin, Transpose, and the pixel shuffles."""

import math

from stepwell.dialects.ir.tensor import Tensor, reshape
from stepwell.dialects.linalg import transpose
from stepwell.dialects.onnx.conversion.node import Node, converts


@converts("Identity")
def identity(node: Node) -> Tensor:
    return node.input()


@converts("Reshape")
def reshape_to(node: Node) -> Tensor:
    source, wanted = node.input(), node.integers("shape", 1) or []
    shape = list(wanted)
    if not node.attribute("allowzero"):
        copied = dict(enumerate(source.shape))
        shape = [extent or copied.get(axis, -2) for axis, extent in enumerate(shape)]
    if shape.count(-1) == 1 and 0 not in shape:
        shape[shape.index(-1)] = source.size // -math.prod(shape)
    if min(shape, default=0) < 0 or math.prod(shape) != source.size:
        node.invalid(f"shape {list(source.shape)} cannot be reshaped to {wanted}")
    return reshape(source, shape)


@converts("Flatten")
def flatten(node: Node) -> Tensor:
    source, axis = node.input(), node.attribute("axis", 1)
    if axis != source.rank:
        axis = node.axis(axis, source.rank)
    return reshape(source, (math.prod(source.shape[:axis]), math.prod(source.shape[axis:])))


@converts("Squeeze")
def squeeze(node: Node) -> Tensor:
    source, listed = node.input(), node.integers("axes", 1)
    units = [axis for axis, extent in enumerate(source.shape) if extent == 1]
    axes = {node.axis(axis, source.rank) for axis in listed or units}
    if not axes.issubset(units):
        node.invalid(f"axes {listed} of shape {list(source.shape)} do not all have extent 1")
    return reshape(source, [n for axis, n in enumerate(source.shape) if axis not in axes])


@converts("Unsqueeze")
def unsqueeze(node: Node) -> Tensor:
    source, listed = node.input(), node.integers("axes", 1) or []
    shape = list(source.shape)
    for axis in sorted(node.axes(listed, source.rank + len(listed))):
        shape.insert(axis, 1)
    return reshape(source, shape)


@converts("Transpose")
def permute(node: Node) -> Tensor:
    source = node.input()
    permutation = node.attribute("perm") or list(reversed(range(source.rank)))
    if sorted(permutation) != list(range(source.rank)):
        node.invalid(f"perm {permutation} is not a permutation of {source.rank} axes")
    return transpose(source, permutation)


@converts("DepthToSpace")
def depth_to_space(node: Node) -> Tensor:
    image, block = _image_and_block(node)
    batch, channels, height, width = image.shape
    if channels % block**2:
        node.invalid(f"{channels} channels do not make blocks of {block}x{block}")
    depth = channels // block**2
    if node.choice("mode", ["DCR", "CRD"]) == "DCR":
        split, order = (block, block, depth), (0, 3, 4, 1, 5, 2)
    else:
        split, order = (depth, block, block), (0, 1, 4, 2, 5, 3)
    blocks = transpose(reshape(image, (batch, *split, height, width)), order)
    return reshape(blocks, (batch, depth, height * block, width * block))


@converts("SpaceToDepth")
def space_to_depth(node: Node) -> Tensor:
    image, block = _image_and_block(node)
    batch, channels, height, width = image.shape
    if height % block or width % block:
        node.invalid(f"a {height}x{width} image does not make blocks of {block}x{block}")
    rows, columns = height // block, width // block
    order = (
        (0, 3, 5, 1, 2, 4) if node.choice("mode", ["DCR", "CRD"]) == "DCR" else (0, 1, 3, 5, 2, 4)
    )
    blocks = transpose(reshape(image, (batch, channels, rows, block, columns, block)), order)
    return reshape(blocks, (batch, channels * block**2, rows, columns))


def _image_and_block(node: Node) -> tuple[Tensor, int]:
    image, block = node.input(), node.attribute("blocksize")
    if image.rank != 4 or block < 1:
        node.invalid(f"needs 4 dimensions and a positive blocksize, not {image.rank} and {block}")
    return image, block
