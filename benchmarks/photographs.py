"""Crops of the photographs that scikit-image ships, as ImageNet classifiers take them."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import skimage
from PIL import Image

PHOTOGRAPHS = [
    *("astronaut.png", "brick.png", "camera.png", "chelsea.png", "clock_motion.png", "coffee.png"),
    *("coins.png", "grass.png", "gravel.png", "motorcycle_left.png", "rocket.jpg"),
]
SIDE = 224
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def crops(count: int, seed: int) -> Iterator[np.ndarray]:
    """Squares of 40% to 100% of the shorter side, from each photograph in turn, half mirrored."""
    folder, generator = Path(skimage.__file__).parent / "data", np.random.default_rng(seed)
    photos = [Image.open(folder / name).convert("RGB") for name in PHOTOGRAPHS]
    for number in range(count):
        photo = photos[number % len(photos)]
        side = generator.uniform(0.4, 1) * min(photo.size)
        left, top = (generator.uniform(0, extent - side) for extent in photo.size)
        box = left, top, left + side, top + side
        pixels = np.asarray(photo.resize((SIDE, SIDE), Image.Resampling.BICUBIC, box))
        pixels = (pixels[:, :: generator.choice([1, -1])] / 255 - MEAN) / DEVIATION
        yield np.ascontiguousarray(pixels.transpose(2, 0, 1)[np.newaxis], np.float32)
