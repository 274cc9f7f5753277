"""Random changes to a batch of images, each image with its own draw."""

import torch
import torch.nn.functional as F
from torch import Tensor

from robaudit.data.dataset import Bounds
from robaudit.errors import InputError
from robaudit.spec.recipe import Augment


def augment(x: Tensor, spec: Augment, bounds: Bounds, generator: torch.Generator | None = None) -> Tensor:
    """Changed copies of images (N, C, H, W) in the units of `bounds`, whose lower end fills what is left empty.

    The draws come from `generator`, a CPU one, or else from torch's global generator.
    """
    if x.ndim != 4:
        raise InputError(
            f"augment: needs images of shape (channels, height, width), but the inputs have shape {tuple(x.shape[1:])}"
            "; reshape the data or remove the key"
        )
    if not len(x):
        return x
    fill = bounds[0] if bounds else 0.0
    draws = torch.rand(len(x), 9, generator=generator)
    crop, affine, cutout = draws[:, 1:].to(x.device, non_blocking=True).split([2, 4, 2], dim=1)
    if spec.flip:
        flipped = (draws[:, 0] < 0.5).nonzero()[:, 0].to(x.device, non_blocking=True)
        x = x.index_copy(0, flipped, x.index_select(0, flipped).flip(3))
    if spec.crop:
        x = _crop(x, spec.crop, crop, fill)
    if spec.rotate or spec.translate or spec.shear:
        x = _warp(x - fill, spec, 2 * affine - 1) + fill
        x = x.clamp(*bounds) if bounds else x  # Interpolation may round past the ends.
    if spec.cutout:
        x = _cut_out(x, spec.cutout, cutout, fill)
    return x


def _crop(x: Tensor, padding: int, draws: Tensor, fill: float) -> Tensor:
    if padding >= min(x.shape[2:]):
        raise InputError(f"augment.crop: {padding} pixels can move the whole image out of sight; pad less")
    windows = F.pad(x, [padding] * 4, value=fill).unfold(2, x.shape[2], 1).unfold(3, x.shape[3], 1)
    top, left = (draws * (2 * padding + 1)).long().unbind(1)
    return windows[torch.arange(len(x), device=x.device), :, top, left]


def _warp(x: Tensor, spec: Augment, draws: Tensor) -> Tensor:
    """Shear and rotate about the centre, then translate, in one bilinear sampling."""
    angle, slope = torch.deg2rad(draws[:, 0] * spec.rotate), torch.deg2rad(draws[:, 1] * spec.shear).tan()
    cos, sin = angle.cos(), angle.sin()
    # The inverse map, from an output pixel to where it is read.
    linear = torch.stack([cos + slope * sin, sin - slope * cos, -sin, cos], 1).view(-1, 2, 2)
    offset = -linear @ (draws[:, 2:, None] * spec.translate)
    # The grid's unit is half the side, which differs between the axes of an image that is not square.
    half = torch.tensor([x.shape[3] / 2, x.shape[2] / 2]).to(linear, non_blocking=True)
    theta = torch.cat([linear * half, offset], 2) / half[:, None]
    return F.grid_sample(x, F.affine_grid(theta.to(x), list(x.shape), align_corners=False), align_corners=False)


def _cut_out(x: Tensor, side: int, draws: Tensor, fill: float) -> Tensor:
    covered = []
    for axis, size in enumerate(x.shape[2:]):
        from_start = torch.arange(size, device=x.device) - ((draws[:, axis, None] * size).long() - side // 2)
        covered.append((from_start >= 0) & (from_start < side))
    return x.masked_fill(covered[0][:, None, :, None] & covered[1][:, None, None, :], fill)
