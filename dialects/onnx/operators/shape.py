"""Operators that rearrange axes: Reshape and its kin, Transpose, and the pixel shuffles."""

import math

from stepwell.dialects.extents import Extent, all_of, equal, if_negative, is_open, most, negated
from stepwell.dialects.ir.tensor import Tensor, reshape
from stepwell.dialects.linalg import transpose
from stepwell.dialects.onnx.conversion.node import Node, converts
from stepwell.dialects.onnx.operators.common.computed_axes import ComputedAxes


@converts("Identity")
def identity(node: Node) -> Tensor:
    return node.input()


@converts("Reshape")
def reshape_to(node: Node) -> Tensor:
    source, wanted = node.input(), node.extents("shape", 1, least=-1) or []
    problem = f"shape {list(source.shape)} cannot be reshaped to {wanted}"
    shape = list(wanted)
    if not node.attribute("allowzero"):
        copied = dict(enumerate(source.shape))
        shape = [
            _unless_zero(node, n, copied.get(axis, -2), problem) for axis, n in enumerate(shape)
        ]
    if 0 not in shape and not all(node.known.proves(extent >= 0) for extent in shape):
        shape = _with_inferred(node, shape, source.size, problem)
    node.require(all_of(extent >= 0 for extent in shape), problem)
    node.require(equal(math.prod(shape), source.size), problem)
    return reshape(source, shape)


def _unless_zero(node: Node, extent: Extent, copied: Extent, problem: str) -> Extent:
    """A 0 copies the source's extent. An open extent that is 0 is seldom meant to."""
    if not is_open(extent):
        return extent or copied
    if extent != copied and node.known.proves(extent >= 0):
        node.assume((extent > 0) | equal(copied, 0), problem)
    elif extent != copied:
        return if_negative(most(extent, -extent) - 1, copied, extent)
    return extent


def _with_inferred(node: Node, shape: list[Extent], size: Extent, problem: str) -> list[Extent]:
    """It may be open which extent is -1, if any."""
    unsure = [axis for axis, extent in enumerate(shape) if not node.known.proves(extent >= 0)]
    node.require(all_of(shape[axis] >= -1 for axis in unsure), problem)
    node.require(sum(if_negative(shape[axis], 1, 0) for axis in unsure) <= 1, problem)
    factors = [node.shortened(most(n, -n)) if axis in unsure else n for axis, n in enumerate(shape)]
    inferred = size // math.prod(factors)
    if any(is_open(shape[axis]) for axis in unsure):
        inferred = node.shortened(inferred)
    return [
        n
        if axis not in unsure
        else inferred
        if n == -1
        else node.shortened(if_negative(n, inferred, n))
        for axis, n in enumerate(shape)
    ]


@converts("Flatten")
def flatten(node: Node) -> Tensor:
    source, axis = node.input(), node.attribute("axis", 1)
    if axis != source.rank:
        axis = node.axis(axis, source.rank)
    return reshape(source, (math.prod(source.shape[:axis]), math.prod(source.shape[axis:])))


@converts("Squeeze")
def squeeze(node: Node) -> Tensor:
    source = node.input()
    if computed := ComputedAxes.of(node, 1, source.rank):
        return computed.squeezed(source)
    listed = node.integers("axes", 1)
    units = [axis for axis, extent in enumerate(source.shape) if extent == 1]
    axes = {node.axis(axis, source.rank) for axis in listed or units}
    problem = f"axes {listed} of shape {list(source.shape)} do not all have extent 1"
    node.require(all_of(equal(source.shape[axis], 1) for axis in sorted(axes)), problem)
    for extent in () if listed else filter(is_open, source.shape):
        node.assume(negated(equal(extent, 1)), f"the rank depends on whether {extent} is 1")
    return reshape(source, [n for axis, n in enumerate(source.shape) if axis not in axes])


@converts("Unsqueeze")
def unsqueeze(node: Node) -> Tensor:
    source, given = node.input(), node.optional(1)
    if given and (computed := ComputedAxes.of(node, 1, source.rank + int(given.size))):
        return computed.unsqueezed(source)
    listed, shape = node.integers("axes", 1) or [], list(source.shape)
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
    problem = f"{channels} channels do not make blocks of {block}x{block}"
    node.require(equal(channels % block**2, 0), problem)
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
    problem = f"a {height}x{width} image does not make blocks of {block}x{block}"
    node.require_equal((height % block, width % block), (0, 0), problem)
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
