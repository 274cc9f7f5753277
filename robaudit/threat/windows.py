"""Random parts of an input, for searches without gradients."""

import math

import torch
from torch import Generator, Tensor

from robaudit.pipeline.device import send

_TILES_A_CHANNEL = 64


def uniform(like: Tensor, generator: Generator, *shape: int) -> Tensor:
    return torch.rand(shape or like.shape, generator=generator, device=like.device)


def window_mask(top: Tensor, left: Tensor, size: tuple[Tensor | int, ...], like: Tensor) -> Tensor:
    """(points, 1, height, width): true in each image's rectangle."""
    rows = torch.arange(like.shape[2], device=like.device) - top[:, None]
    columns = torch.arange(like.shape[3], device=like.device) - left[:, None]
    return ((rows >= 0) & (rows < size[0]))[:, None, :, None] & ((columns >= 0) & (columns < size[1]))[:, None, None]


def random_signs(x: Tensor, share: Tensor | float, generator: Generator) -> Tensor:
    """±1 on about `share` of each input, 0 elsewhere: a square with one sign a channel, or scattered features."""
    if x.ndim != 4:
        draws = uniform(x, generator).flatten(1)
        chosen = draws <= draws.amin(1, keepdim=True).clamp(min=share)
        return (uniform(x, generator) - 0.5).sign() * chosen.reshape(x.shape)
    points, channels, height, width = x.shape
    size = tuple(_side(share * height * width, most) for most in (height, width))
    draws = uniform(x, generator, points, 2 + channels)
    top, left = (draws[:, 0] * (height - size[0] + 1)).long(), (draws[:, 1] * (width - size[1] + 1)).long()
    return (draws[:, 2:, None, None] - 0.5).sign() * window_mask(top, left, size, x)


def _side(area: Tensor | float, most: int) -> Tensor | int:
    return area.sqrt().round().clamp(1, most) if isinstance(area, Tensor) else min(max(1, round(math.sqrt(area))), most)


def as_images(x: Tensor) -> Tensor:
    """(points, channels, height, width): any other input is one row of pixels."""
    return x if x.ndim == 4 else x.reshape(len(x), 1, 1, math.prod(x.shape[1:]))


def coarsest_side(x: Tensor, queries: float = math.inf) -> int:
    """The least power of two that cuts a channel into few tiles; with few queries, into fewer still."""
    channels, height, width = as_images(x).shape[1:]
    side, most = 1, min(_TILES_A_CHANNEL, max(1, queries / (2 * channels)))
    while math.ceil(height / side) * math.ceil(width / side) > most:
        side *= 2
    return side


def tiling(x: Tensor, side: int, generator: Generator, *, shifted: bool) -> Tensor:
    """Squares that cover each channel once, in a random order, each as a row of flat coordinates.

    With `shifted` their grid starts at a random place. A square that an edge cuts repeats its last coordinates.
    The generator is the host's.
    """
    channels, height, width = as_images(x).shape[1:]
    lines = []
    for size, draw in zip((height, width), torch.rand(2, generator=generator).tolist(), strict=True):
        length = min(side, size)
        firsts = torch.arange(-int(draw * length) * shifted, size, length)
        lines.append((firsts[:, None] + torch.arange(length)).clamp(0, size - 1))
    squares = (lines[0][:, None, :, None] * width + lines[1][:, None]).flatten(2)
    tiles = (torch.arange(channels)[:, None, None, None] * height * width + squares).flatten(0, 2)
    return send(tiles[torch.randperm(len(tiles), generator=generator)], x.device)


def tile_signs(x: Tensor, count: int, side: int, generator: Generator) -> Tensor:
    """`count` arrays in the shape of one input, with a random sign on each tile of each channel."""
    channels, height, width = as_images(x).shape[1:]
    signs = (uniform(x, generator, count, channels, math.ceil(height / side), math.ceil(width / side)) - 0.5).sign()
    rows, columns = (torch.arange(size, device=x.device) // side for size in (height, width))
    return signs.index_select(2, rows).index_select(3, columns).reshape(count, *x.shape[1:])
