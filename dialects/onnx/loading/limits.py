"""How large a model may be. Each limit is far above real models, and is checked before it costs."""

import math
from collections.abc import Iterable

import onnx
from mlir import ir

from stepwell.dialects.builtin import Shape, operations
from stepwell.dialects.ir.sizes import static_parts
from stepwell.dialects.onnx.loading.library import Library, subgraphs
from stepwell.runtime.errors import ModelError, UnsupportedError

MOST_NODES = 200_000
DEEPEST_NESTING = 30  # protobuf reads no deeper subgraphs
HIGHEST_RANK = 32  # half of NumPy's, since an operator may have two loops for each axis
MOST_ELEMENTS = 1 << 40  # far enough below 2**63 that address arithmetic cannot overflow
LARGEST_TABLE = 1 << 27  # entries that a converter works out from shapes and attributes
LONGEST_LIST = 1 << 16  # extents, axes or parts that one operand may give


def require_addressable(shape: Shape, label: str) -> None:
    if len(shape) > HIGHEST_RANK:
        raise UnsupportedError(
            f"{label} has {len(shape)} dimensions, over the limit of {HIGHEST_RANK}. "
            "Check the model's shapes."
        )
    _require_few_elements(shape, label)


def _require_few_elements(shape: Shape, label: str) -> None:
    """Open extents are checked in each call."""
    if math.prod(max(extent, 1) for extent in static_parts(shape)) > MOST_ELEMENTS:
        raise UnsupportedError(
            f"{label} has shape {list(shape)}, over the limit of 2**40 elements. "
            "Check the model's shapes."
        )


def require_addressable_ops(block: ir.Block) -> None:
    """A converter's own tensors, such as a padded image, may be far larger than its result."""
    for op in operations(block):
        if op.name in ("tensor.empty", "tensor.pad", "tensor.concat"):
            _require_few_elements(op.results[0].type.shape, f"a tensor at {op.location}")
        elif op.name.startswith("scf."):
            for region in op.regions:
                require_addressable_ops(region.blocks[0])


def require_few_nodes(count: int) -> None:
    if count > MOST_NODES:
        raise UnsupportedError(
            f"the model is over the limit of {MOST_NODES:,} nodes, once its functions are inlined "
            "and its loops of changing shapes are unrolled. Split it, or use loops of fixed shapes."
        )


def require_moderate_graph(model: onnx.ModelProto) -> None:
    """Each function is measured once, however many calls multiply it."""
    library, measured = Library.of(model), dict[int, tuple[int, int]]()

    def measure(nodes: Iterable[onnx.NodeProto], depth: int) -> tuple[int, int]:
        """How many nodes they come to, and how many levels lie below them."""
        _require_shallow(depth)
        count = height = 0
        for node in nodes:
            bodies = [measure(graph.node, depth + 1) for graph in subgraphs(node)]
            if function := library.local_function(node):
                if id(function) not in measured:
                    measured[id(function)] = measure(function.node, depth + 1)
                bodies.append(measured[id(function)])
            count += 1 + sum(size for size, _ in bodies)
            height = max([height, *(below + 1 for _, below in bodies)])
        _require_shallow(depth + height)
        return count, height

    require_few_nodes(measure(model.graph.node, 0)[0])


def _require_shallow(depth: int) -> None:
    if depth > DEEPEST_NESTING:
        raise ModelError(
            f"subgraphs nest, or functions call each other, more than {DEEPEST_NESTING} deep. "
            "Flatten the model, and check that no function calls itself."
        )
