"""The mark that the backdoor answers to."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from robaudit.errors import InputError
from robaudit.execution.hashing import hash_file
from robaudit.spec.backdoor import Trigger


@dataclass(frozen=True)
class Stamp:
    pattern: Tensor
    """(channels, height, width), in the units of the input range."""
    opacity: Tensor
    """(height, width); 0 outside the trigger."""

    def __call__(self, x: Tensor) -> Tensor:
        return torch.lerp(x, self.pattern, self.opacity)

    def parts(self, count: int) -> list["Stamp"]:
        """Up to `count` sectors around the centre, with equally many pixels. Four sectors of a plus are its arms."""
        pixels = self.opacity.nonzero()
        offsets = pixels - pixels.float().mean(0)
        order = torch.atan2(offsets[:, 0], offsets[:, 1]).argsort(stable=True)
        stamps = []
        for part in pixels[order].tensor_split(min(count, len(pixels))):
            opacity = torch.zeros_like(self.opacity)
            opacity[part[:, 0], part[:, 1]] = self.opacity[part[:, 0], part[:, 1]]
            stamps.append(replace(self, opacity=opacity))
        return stamps


def make_stamp(trigger: Trigger, shape: tuple[int, ...], bounds: tuple[float, float], device: str = "cpu") -> Stamp:
    if trigger.image:
        levels, mask = _read_image(trigger, trigger.image, shape)
        values = bounds[0] + (bounds[1] - bounds[0]) * levels
    else:
        _check_inside(trigger, trigger.size, trigger.size, shape)
        mask = np.full((trigger.size, trigger.size), float(trigger.shape == "square"))
        mask[trigger.size // 2] = mask[:, trigger.size // 2] = 1
        values = np.array(bounds[1] if trigger.value is None else trigger.value)
    pattern, opacity = np.zeros(shape, np.float32), np.zeros(shape[1:], np.float32)
    rows, columns = slice(trigger.top, trigger.top + len(mask)), slice(trigger.left, trigger.left + mask.shape[1])
    pattern[:, rows, columns], opacity[rows, columns] = values, mask
    return Stamp(torch.from_numpy(pattern).to(device), torch.from_numpy(opacity).to(device))


def _check_inside(trigger: Trigger, height: int, width: int, shape: tuple[int, ...]) -> None:
    if trigger.top + height > shape[1] or trigger.left + width > shape[2]:
        raise InputError(
            f"backdoor.trigger: {height} x {width} pixels from row {trigger.top} and column {trigger.left} reach "
            f"outside the images of {shape[1]} x {shape[2]}; set `top` and `left`, or make it smaller"
        )


def _read_image(trigger: Trigger, path: Path, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Its channels and its opacity, from 0 to 1."""
    hash_file(path)
    if shape[0] not in (1, 3):
        raise InputError(f"{path}: a picture suits data of 1 or 3 channels, not {shape[0]}; use a plus or a square")
    try:
        with Image.open(path, formats=["PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP"]) as file:
            if file.mode.startswith(("I", "F")):
                raise InputError(f"{path}: has more than 8 bits a channel; save it as an 8-bit PNG")
            if max(file.size) > max(shape[1:]):  # before any pixel is decoded
                _check_inside(trigger, file.height, file.width, shape)
            picture = ImageOps.exif_transpose(file).convert("RGBA")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        raise InputError(f"{path}: is damaged, far too large or not a picture; save the trigger as a PNG") from None
    _check_inside(trigger, picture.height, picture.width, shape)
    channels = np.asarray(picture.convert("LA") if shape[0] == 1 else picture).transpose(2, 0, 1) / 255
    return channels[:-1], channels[-1]
