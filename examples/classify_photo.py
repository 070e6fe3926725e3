"""Classify a photograph with ResNet-18, compiled by Stepwell.

The weights are timm's resnet18.a1_in1k and the class names are those of microsoft/resnet-50, both
from huggingface.co. The default photograph is scikit-image's "Chelsea the cat" (CC0, by Stefan
van der Walt). Install the extra `examples` first.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import skimage.data
from huggingface_hub import hf_hub_download
from networks import resnet18
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import stepwell

# How the weights were evaluated: the middle 95%, bicubic, with ImageNet's channel statistics.
SIDE, CROPPED_SHARE = 224, 0.95
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def as_input(photo: Image.Image) -> np.ndarray:
    margin = round(SIDE * (1 / CROPPED_SHARE - 1) / 2)
    upright = ImageOps.exif_transpose(photo).convert("RGB")
    square = ImageOps.fit(upright, (SIDE + 2 * margin,) * 2, Image.Resampling.BICUBIC)
    pixels = (np.asarray(ImageOps.crop(square, margin)) / 255 - MEAN) / DEVIATION
    return pixels.astype(np.float32).transpose(2, 0, 1)[np.newaxis]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photo", nargs="?", type=Path, help="default: a cat")
    path = parser.parse_args().photo
    try:
        image = as_input(Image.open(path) if path else Image.fromarray(skimage.data.chelsea()))
        weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
        config = Path(hf_hub_download("microsoft/resnet-50", "config.json"))
    except OSError as error:
        parser.exit(2, f"cannot get the photograph or the weights: {error}\n")
    names = json.loads(config.read_text("utf-8"))["id2label"]

    model = stepwell.compile(resnet18(weights))
    started = time.perf_counter()
    logits = model.run({"image": image})["output"][0]
    seconds = time.perf_counter() - started

    odds = np.exp(logits - logits.max())
    for number in np.argsort(-logits)[:5]:
        print(f"{odds[number] / odds.sum():6.1%}  {names[str(number)]}")
    print(f"classified in {seconds * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
