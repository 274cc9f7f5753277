"""The steps between an input and the model. The forward pass is always the real step."""

import io
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from robaudit.data.dataset import Bounds
from robaudit.errors import InputError
from robaudit.spec.steps import BitDepth, CenterCrop, Clamp, Jpeg, Normalize, Resize, Step

Transform = Callable[[Tensor], Tensor]

_PREPARE_ELEMENTS = 1 << 22


class Steps:
    """A list of steps as one differentiable function. `place` names the list in messages."""

    def __init__(self, steps: Sequence[Step], bounds: Bounds, place: str, keep_in_range: bool = False) -> None:
        self._named = []
        for position, step in enumerate(steps):
            name = f"{place}[{position}] ({step.name})"
            if is_stepwise(step) and bounds is None:
                raise InputError(f"{name}: its levels are spread over pipeline.input.range; declare a finite range")
            transform = _transform(step, bounds or (0.0, 1.0))
            if keep_in_range and step.resize and bounds:
                transform = partial(_kept_in_range, transform, bounds)
            self._named.append((name, transform))

    def __call__(self, x: Tensor) -> Tensor:
        for name, transform in self._named:
            try:
                x = transform(x)
            except _Misfit as misfit:
                raise InputError(f"{name}: inputs have shape {tuple(x.shape[1:])} here, but {misfit}") from None
        return x


def prepare(steps: Sequence[Step], x: NDArray[np.float32], bounds: Bounds) -> NDArray[np.float32]:
    """Apply `data.prepare` to data in the units of the input range."""
    if not steps:
        return x
    apply = Steps(steps, bounds, "data.prepare", keep_in_range=True)
    size = max(1, _PREPARE_ELEMENTS // max(1, x[:1].size))
    starts = range(0, max(1, len(x)), size)
    return torch.cat([apply(torch.tensor(x[start : start + size], dtype=torch.float32)) for start in starts]).numpy()


def is_stepwise(step: Step) -> bool:
    """Whether the step is piecewise constant, so that its backward pass has to be a stand-in."""
    return isinstance(step.operation, BitDepth | Jpeg)


def substitutions(steps: Sequence[Step]) -> list[str]:
    return [
        f"pipeline.steps[{position}] ({step.name}) has no useful gradient: the forward pass runs the real step, "
        "and the backward pass treats it as the identity (BPDA)."
        for position, step in enumerate(steps)
        if is_stepwise(step)
    ]


class _Misfit(Exception):
    """The shape of the input does not suit the step."""


def _transform(step: Step, bounds: tuple[float, float]) -> Transform:
    match step.operation:
        case Normalize(mean=mean, std=std):
            return partial(_normalize, *torch.broadcast_tensors(torch.tensor(mean), torch.tensor(std)))
        case Resize() as resize:
            return partial(_resize, resize)
        case CenterCrop() as crop:
            return partial(_center_crop, crop)
        case Clamp() as clamp:
            return partial(torch.clamp, min=clamp.min, max=clamp.max)
        case BitDepth(bits=bits):
            return partial(_straight_through, partial(_round_to_levels, 2**bits - 1, bounds))
        case Jpeg(quality=quality):
            return partial(_straight_through, partial(_jpeg, quality, bounds))


def _normalize(mean: Tensor, std: Tensor, x: Tensor) -> Tensor:
    if len(mean) not in (1, x.shape[1]):
        raise _Misfit(f"mean and std have {len(mean)} values; give one, or {x.shape[1]} (data is channels first)")
    shape = (-1,) + (1,) * (x.ndim - 2)
    return (x - mean.to(x, non_blocking=True).reshape(shape)) / std.to(x, non_blocking=True).reshape(shape)


def _image_size(x: Tensor) -> tuple[int, int]:
    if x.ndim != 4:
        raise _Misfit("the step needs images of shape (channels, height, width); reshape the data or drop the step")
    return x.shape[2], x.shape[3]


def _resize(resize: Resize, x: Tensor) -> Tensor:
    before = _image_size(x)
    size = resize.applied_to(*before)
    if size == before:
        return x
    # Both choices follow Pillow, with which most image models were trained.
    if resize.interpolation == "nearest":
        return F.interpolate(x, size, mode="nearest-exact")
    return F.interpolate(x, size, mode=resize.interpolation, antialias=True)


def _kept_in_range(resize: Transform, bounds: tuple[float, float], x: Tensor) -> Tensor:
    """Rounding and bicubic overshoot must not push a valid image out of the range. An invalid one stays as it is."""
    resized, valid = resize(x), (x == x.clamp(*bounds)).flatten(1).all(1)
    return torch.where(valid[:, None, None, None], resized.clamp(*bounds), resized)


def _center_crop(crop: CenterCrop, x: Tensor) -> Tensor:
    (rows, columns), height, width = _image_size(x), crop.size[0], crop.size[-1]
    if height > rows or width > columns:
        raise _Misfit(f"the crop is {height} x {width}; crop less, or resize first")
    top, left = crop.corner(rows, columns)
    return x[:, :, top : top + height, left : left + width]


def _straight_through(real: Transform, x: Tensor) -> Tensor:
    value = real(x.detach())
    return value + (x - x.detach()) if x.requires_grad else value


def _levels(top: int, bounds: tuple[float, float], x: Tensor) -> Tensor:
    low, high = bounds
    return ((x - low) * (top / (high - low))).round().clamp(0, top)


def _from_levels(top: int, bounds: tuple[float, float], levels: Tensor) -> Tensor:
    low, high = bounds
    # CUDA divides by a plain number through its reciprocal, and a model may floor the last bit into a whole level.
    return levels / levels.new_full((), top) * (high - low) + low


def _round_to_levels(top: int, bounds: tuple[float, float], x: Tensor) -> Tensor:
    return _from_levels(top, bounds, _levels(top, bounds, x))


def _jpeg(quality: int, bounds: tuple[float, float], x: Tensor) -> Tensor:
    _image_size(x)
    if x.shape[1] not in (1, 3):
        raise _Misfit("JPEG needs 1 or 3 channels, channels first")
    images = _levels(255, bounds, x).to("cpu", torch.uint8).permute(0, 2, 3, 1).contiguous().numpy()
    for image in images:
        file = io.BytesIO()
        Image.fromarray(image[:, :, 0] if x.shape[1] == 1 else image).save(file, "JPEG", quality=quality)
        image[:] = np.asarray(Image.open(file, formats=["JPEG"])).reshape(image.shape)
    return _from_levels(255, bounds, torch.empty_like(x).copy_(torch.from_numpy(images).permute(0, 3, 1, 2)))
