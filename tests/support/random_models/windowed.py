"""Random window geometry: rank, groups, strides, dilations, pads, and awkward sizes."""

from dataclasses import dataclass

import numpy as np

from support import windows
from support.models import attributes, graph, tensor
from support.sweeps import pick

CHANNELS = [1, 1, 2, 3, 5, 8, 16, 17, 24, 33, 70]
AUTO_PADS = ["NOTSET", "NOTSET", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]


@dataclass
class Geometry:
    sizes: np.ndarray
    kernel: np.ndarray
    strides: np.ndarray
    dilations: np.ndarray
    pads: np.ndarray
    auto_pad: str

    @property
    def spans(self):
        return (self.kernel - 1) * self.dilations + 1

    @property
    def steps(self):
        return self.strides, self.dilations, self.pads, self.auto_pad

    def attributes(self, **more):
        explicit = self.auto_pad == "NOTSET" and more.get("output_shape") is None
        padding = {"pads": self.pads} if explicit else {"auto_pad": self.auto_pad}
        shared = {"kernel_shape": self.kernel, "strides": self.strides, "dilations": self.dilations}
        return attributes(**shared, **padding, **more)


def random_geometry(generator):
    rank = pick(generator, [1, 2, 2, 2, 3])
    kernel = generator.integers(1, 8 - rank, rank)
    dilations = generator.choice([1, 1, 1, 2, 3], rank)
    sizes = (kernel - 1) * dilations + generator.integers(1, [70, 24, 7][rank - 1], rank)
    pads = generator.integers(0, np.tile(kernel, 2))
    strides = generator.choice([1, 1, 2, 2, 3, 4], rank)
    return Geometry(sizes, kernel, strides, dilations, pads, pick(generator, AUTO_PADS))


def random_channels(generator):
    """Groups, and the channels and the features of one group."""
    groups = pick(generator, [1, 1, 1, 2, 3, 4, 16, 19])
    options = CHANNELS[:4] if groups > 4 else CHANNELS
    return groups, pick(generator, options), pick(generator, options)


def layer(operator, image_shape, filter_shape, settings, seed):
    """Its filters are constants for most seeds, and an input for the rest."""
    name = "w_" if seed % 5 else "filters"
    inputs = f"{tensor('x', image_shape)}, {tensor(name, filter_shape)}"
    case = graph(inputs, f"y = {operator} {settings} (x, {name})", seed=seed)
    return case, case.feeds["x"], (case.weights | case.feeds)[name]


def conv(generator, seed):
    geometry, (groups, channels, features) = random_geometry(generator), random_channels(generator)
    geometry.pads += generator.choice([0, 0, 0, 3], len(geometry.pads))
    image_shape = pick(generator, [1, 1, 2]), groups * channels, *geometry.sizes
    filter_shape = groups * features, channels, *geometry.kernel
    settings = geometry.attributes(group=groups)
    case, image, filters = layer("Conv", image_shape, filter_shape, settings, seed)
    expected = windows.convolve(image, filters, groups, *geometry.steps)
    return case, {"y": expected}


def conv_transpose(generator, seed):
    geometry, (groups, channels, features) = random_geometry(generator), random_channels(generator)
    rank = len(geometry.sizes)
    geometry.sizes = generator.integers(2, [40, 12, 5][rank - 1], rank)
    extra = generator.integers(0, geometry.strides)
    begins, sizes, output_shape = transposed_crop(generator, geometry, extra)
    settings = geometry.attributes(group=groups, output_padding=extra, output_shape=output_shape)
    image_shape = pick(generator, [1, 1, 2]), groups * channels, *geometry.sizes
    filter_shape = groups * channels, features, *geometry.kernel
    case, image, filters = layer("ConvTranspose", image_shape, filter_shape, settings, seed)
    expected = windows.convolve_transposed(
        image, filters, groups, geometry.strides, geometry.dilations, begins, sizes
    )
    return case, {"y": expected}


def transposed_crop(generator, geometry, extra):
    """What is cropped from the start of each axis, what is kept, and the output_shape, if any."""
    rank = len(geometry.sizes)
    full = (geometry.sizes - 1) * geometry.strides + geometry.spans + extra
    shaped = (
        np.maximum(1, full - generator.integers(0, 4, rank)) if generator.random() < 0.25 else None
    )
    if shaped is not None or geometry.auto_pad.startswith("SAME"):
        sizes = geometry.sizes * geometry.strides if shaped is None else shaped
        total = np.maximum(0, full - sizes)
        return (total + (geometry.auto_pad != "SAME_UPPER")) // 2, sizes, shaped
    geometry.pads = np.minimum(geometry.pads, np.tile((full - 1) // 2, 2))
    pads = geometry.pads * (geometry.auto_pad == "NOTSET")
    return pads[:rank], full - pads[:rank] - pads[rank:], None


def pools(generator, seed):
    """One pool reads the caller's layout. The other follows a Conv, and so is channels-last."""
    geometry, channels = random_geometry(generator), pick(generator, CHANNELS)
    kind, count_padding = pick(generator, [("max", None), ("average", 0), ("average", 1)])
    ceil_mode = int(geometry.auto_pad == "NOTSET" and generator.random() < 0.5)
    settings = geometry.attributes(ceil_mode=ceil_mode, count_include_pad=count_padding)
    pool, units = f"{kind.title()}Pool {settings}", [1] * len(geometry.sizes)
    case = graph(
        f"{tensor('x', [2, channels, *geometry.sizes])}, {tensor('w_', [9, channels, *units])}",
        f"y = {pool} (x)  mixed = Conv (x, w_)  z = {pool} (mixed)",
        outputs="y, z",
        seed=seed,
    )
    image = case.feeds["x"]
    mixed = windows.convolve(image, case.weights["w_"], 1, units, units, None, "VALID")
    y, z = (
        windows.pool(kind, source, geometry.kernel, *geometry.steps, ceil_mode, count_padding)
        for source in (image, mixed)
    )
    return case, {"y": y, "z": z}
