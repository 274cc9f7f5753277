"""One image file to 8-bit pixels, upright, and resized by Pillow as the model's own library would."""

import itertools
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from robaudit.errors import InputError
from robaudit.spec.steps import Step
from robaudit.withholding import of_record

MAX_PIXELS, MAX_SIDE = 100_000_000, 65_535
MAX_POINT_PIXELS = 4096 * 4096
"""After the steps that Pillow runs. An audit keeps many copies of a point, at 12 bytes a pixel."""
_STRIP_PIXELS = 1 << 20
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
"""Pillow hands some other formats, such as EPS, to outside programs."""


def geometric_start(steps: Sequence[Step]) -> list[Step]:
    """The first steps, which give images of mixed sizes one size."""
    return list(itertools.takewhile(lambda step: step.resize or step.center_crop, steps))


def check_pixels(path: Path, color: str, steps: Sequence[Step], small: int) -> np.ndarray | None:
    """Reads only the header. But an image of up to `small` pixels is returned, so that it need not be opened again."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            _check_size(path, *image.size, steps)
            is_small = image.width * image.height <= small and not steps
            return _channels_first(_decoded(image, color), color) if is_small else None
    except Image.DecompressionBombError:
        raise _too_large(path) from None
    except InputError:
        raise
    except Exception:  # It will be found unreadable.
        return None


def _too_large(path: Path) -> InputError:
    return InputError(
        f"{of_record(path)}: has more than the limit of {MAX_PIXELS:,} pixels, or of {MAX_SIDE:,} a side; scale it down"
    )


def _check_size(path: Path, width: int, height: int, steps: Sequence[Step]) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise _too_large(path)
    for step in steps:
        if step.resize:
            height, width = step.resize.applied_to(height, width)
        elif step.center_crop:
            height, width = step.center_crop.size[0], step.center_crop.size[-1]
    if width * height > MAX_POINT_PIXELS:
        raise InputError(
            f"{of_record(path)}: would be audited with more than the limit of {MAX_POINT_PIXELS:,} pixels; start "
            "data.prepare with steps that give the model's size, like [resize: 256, center_crop: 224]"
        )


def read_image(path: Path, color: str, steps: Sequence[Step]) -> np.ndarray | None:
    """(channels, height, width), or None if the file is missing, cut short or no image."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as file:
            image = _decoded(file, color)
    except MemoryError:
        raise
    except Exception:  # A decoder can raise nearly anything.
        return None
    return _channels_first(reshaped(image, steps, of_record(path)), color)


def _decoded(file: Image.Image, color: str) -> Image.Image:
    ImageOps.exif_transpose(file, in_place=True)  # It loads the pixels. Each copy may take 400 MB.
    image, mode = _eight_bit(file), "L" if color == "grey" else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _channels_first(image: Image.Image, color: str) -> np.ndarray:
    pixels = np.asarray(image)
    return pixels[None] if color == "grey" else pixels.transpose(2, 0, 1)[:: -1 if color == "bgr" else 1]


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip deeper pixels at 255, and so turn the image white."""
    if image.mode not in ("I", "F") and not image.mode.startswith("I;16"):
        return image
    pixels, rows = np.empty((image.height, image.width), np.uint8), max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        values = np.asarray(strip, np.float64) / (1 if image.mode == "F" else 65535)
        if not 0 <= values.min() <= values.max() <= 1:
            raise ValueError("its pixels have no known scale")
        pixels[top : top + rows] = (255 * values).round()
    return Image.fromarray(pixels)


def reshaped(image: Image.Image, steps: Sequence[Step], name: str) -> Image.Image:
    for step in steps:
        if step.resize:
            height, width = step.resize.applied_to(image.height, image.width)
            if max(height, image.height) * width > MAX_PIXELS:  # Pillow sets the width first.
                raise InputError(f"{name}: resizing would give it more than {MAX_PIXELS:,} pixels; crop the file")
            image = image.resize((width, height), Image.Resampling[step.resize.interpolation.upper()])
        elif crop := step.center_crop:
            top, left = crop.corner(image.height, image.width)
            if crop.size[0] > image.height or crop.size[-1] > image.width:
                size = of_record(f"{image.height} x {image.width}")
                raise InputError(f"{name}: is {size}, smaller than the crop; resize first in data.prepare")
            image = image.crop((left, top, left + crop.size[-1], top + crop.size[0]))
    return image
