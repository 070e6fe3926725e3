"""Loads and stores, with their bounds and alignment checked, and asynchronous copies."""

from dataclasses import dataclass

import numpy as np

from simulator import require
from simulator.shared_memory import BASE


@dataclass
class Buffer:
    elements: np.ndarray
    """Flat in global memory. In shared memory, a row for each block."""
    address: int

    @property
    def is_shared(self):
        return self.elements.ndim == 2


@dataclass
class TensorMap:
    elements: np.ndarray
    """The whole tensor, from its outermost axis in, as are the box and the steps."""
    box: tuple
    steps: tuple


def locate(warp, buffer, first, width, alignment=1, active=None):
    """An index into the elements, with a last axis of `width`. Idle lanes get element 0."""
    active = warp.active if active is None else active
    first = np.where(active, first, 0)
    size, length = buffer.elements.itemsize, buffer.elements.shape[-1]
    require(((first >= 0) & (first + width <= length) | ~active).all(), "out of bounds")
    require(
        (((buffer.address + first * size) % alignment == 0) | ~active).all(), "a misaligned access"
    )
    require(
        buffer.is_shared or not warp.too_early, "global memory is used before griddepcontrol.wait"
    )
    index = np.minimum(first[..., None] + np.arange(width), length - 1)
    return (warp.rows[..., None], index) if buffer.is_shared else (index,)


def shared_bytes(warp, buffer, index):
    """What the first block's active lanes touch."""
    size, (elements, active) = (
        buffer.elements.itemsize,
        np.broadcast_arrays(index[-1][0], warp.active[0, :, None]),
    )
    return (buffer.address - BASE + elements[active][:, None] * size + np.arange(size)).ravel()


def read(warp, buffer, first, width, alignment=1):
    index = locate(warp, buffer, first, width, alignment)
    if buffer.is_shared:
        warp.shared.read(warp.number, shared_bytes(warp, buffer, index))
    return buffer.elements[index]


def _assign(buffer, index, values, active):
    *index, values, active = np.broadcast_arrays(*index, values, active[..., None])
    buffer.elements[tuple(each[active] for each in index)] = values[active]


def _store(warp, op, values, buffer, first):
    values = values if op.name == "vector.store" else values[..., None]
    index = locate(warp, buffer, first, values.shape[-1], op.attributes.get("alignment", 1))
    if buffer.is_shared:
        warp.shared.write(warp.number, shared_bytes(warp, buffer, index))
    _assign(buffer, index, values, warp.active)


def _gather(warp, op, buffer, first, offsets, _mask, _unused):
    lanes = [read(warp, buffer, first + offsets[..., n], 1) for n in range(op.shape[0])]
    return np.concatenate(lanes, 2)


def _get_global(warp, op):
    if op.attributes["content"] is None:
        return Buffer(warp.shared.bytes, BASE)
    return Buffer(
        np.broadcast_to(np.asarray(op.attributes["content"], op.dtype), op.shape), op.dtype.itemsize
    )


def _view(warp, op, memory, offset):
    start, size = offset.item(), op.shape[0] * op.dtype.itemsize
    require(start + size <= warp.shared.size, "a view is out of bounds in shared memory")
    return Buffer(memory.elements[:, start : start + size].view(op.dtype), BASE + start)


def _async_copy(warp, op, destination, target, source, first, count=None):
    """The data arrive only when the copy is waited for."""
    width = op.attributes["dstElements"]
    size = width * source.elements.itemsize
    require(
        size == 16 or (size in (4, 8) and "bypassL1" not in op.attributes), "a copy of a bad size"
    )
    values = read(warp, source, first, width, size)
    values = values if count is None else np.where(np.arange(width) < count[..., None], values, 0)
    index = locate(warp, destination, target, width, size)
    places, active = shared_bytes(warp, destination, index), warp.active
    warp.shared.write(warp.number, places, pending=True)

    def arrive():
        _assign(destination, index, values, active)
        warp.shared.finish_write(warp.number, places)

    warp.copies.add(arrive)


def swizzled(addresses):
    """The 128-byte swizzle: bits 4 to 6 of an address are XORed with bits 7 to 9."""
    return addresses ^ (addresses >> 7 & 7) << 4


def _tensor_copy(warp, op, destination, tensor, *rest):
    *corner, mbarrier = (warp.of_one_lane(value) for value in rest)
    start = warp.uniform(warp.of_one_lane(destination))
    require(start % 1024 == 0, "a swizzled tile is not aligned to 1024 bytes")
    require(len(corner) == tensor.elements.ndim, "the coordinates do not suit the tensor map")
    require(not warp.too_early, "global memory is used before griddepcontrol.wait")
    grid = np.ix_(
        *(np.arange(0, n, step) for n, step in zip(tensor.box, tensor.steps, strict=True))
    )
    at = [
        first.reshape(-1, *[1] * len(grid)) + n for first, n in zip(corner[::-1], grid, strict=True)
    ]
    clipped, inside = [], True
    for positions, size in zip(at, tensor.elements.shape, strict=True):
        clipped.append(np.clip(positions, 0, size - 1))
        inside = inside & (positions == clipped[-1])
    box = np.where(inside, tensor.elements[tuple(clipped)], 0)
    content = np.ascontiguousarray(box).reshape(len(box), -1).view(np.uint8)
    places = swizzled(start + np.arange(content.shape[1])) - BASE
    signal = warp.shared.mbarrier(warp.number, warp.uniform(mbarrier) - BASE)
    warp.shared.write_through(signal, warp.number, places)
    warp.shared.bytes[:, places] = content


def _init_mbarrier(warp, op, address, arrivals):
    place, count = (warp.uniform(warp.of_one_lane(value)) for value in (address, arrivals))
    warp.shared.new_mbarrier(warp.number, place - BASE, count)


def _arrive_expecting(warp, op, address, size):
    place, count = (warp.uniform(warp.of_one_lane(value)) for value in (address, size))
    warp.shared.mbarrier(warp.number, place - BASE).count(arrivals=1, expected_bytes=count)


MEMORY_OPS = {
    "memref.load": lambda warp, op, buffer, first: read(warp, buffer, first, 1)[..., 0],
    "vector.load": lambda warp, op, buffer, first: read(
        warp, buffer, first, op.shape[0], op.attributes["alignment"]
    ),
    "memref.store": _store,
    "vector.store": _store,
    "vector.gather": _gather,
    "memref.get_global": _get_global,
    "memref.view": _view,
    "memref.extract_aligned_pointer_as_index": lambda warp, op, buffer: np.full(
        (1, 1), buffer.address
    ),
    "nvgpu.device_async_copy": _async_copy,
    "nvvm.cp.async.commit.group": lambda warp, op: warp.copies.commit(),
    "nvvm.cp.async.wait.group": lambda warp, op: warp.copies.wait(op.attributes["n"]),
    "nvvm.cp.async.bulk.tensor.shared.cluster.global": _tensor_copy,
    "nvvm.mbarrier.init": _init_mbarrier,
    "nvvm.mbarrier.arrive.expect_tx": _arrive_expecting,
    "nvvm.fence.mbarrier.init": lambda warp, op: None,
}
