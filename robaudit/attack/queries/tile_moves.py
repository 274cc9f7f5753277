"""Square's moves on Linf and L2. Windows come from tilings, coarse to fine, so that no query repeats another."""

import itertools
import math
from collections.abc import Generator, Iterator

import torch
from torch import Tensor

from robaudit.attack.queries.walk import Walk
from robaudit.threat.balls import L2, Ball
from robaudit.threat.region import Region, per_row
from robaudit.threat.windows import as_images, tiling, uniform

Mover = Iterator[None]
"""Spends queries on the walking points between two yields. The caller sheds them, and stops once none is left."""

_STALLED = 0.95
_LEAST_WIDTH, _MOST_WIDTH = 8, 24
_PROBES, _PROBE_LENGTH = 48, 0.15
"""Lengths are in radii."""
_STEP_LENGTHS = (0.8, 0.4, 0.2, 0.1)
_SHORTEST_JUMP = 0.25
_LEAST_JUMPS, _MOST_JUMPS = 3, 192
_JUMP_WORTH = 5
"""Jumps get more queries while they gain a fifth of what slopes do: their gains come late, and all at once."""
_SHARE_OF_SWAPS, _SHARE_OF_FAR_SWAPS = 0.3, 0.3
_RESTART_PERIOD = 800


def flips(walk: Walk, side: int) -> Mover:
    """Send each tile to the end of the box that it is further from. A point that a sweep hardly helps restarts."""
    for sweep in itertools.count():
        walk.notes = walk.ways.amin(1)
        for tiles in _sweep(walk, side, shifted=sweep > 0):
            while len(tiles):
                width = _width(walk)
                now, lower, upper = _windows(walk, tiles[:width])
                lean = (now - lower).sub_(upper - now).sum(2, keepdim=True)
                _edit(walk, tiles[:width], upper.where(lean < 0, lower), now)
                tiles = tiles[width:]
                yield
        stalled = walk.ways.amin(1) > _STALLED * walk.notes
        walk.forget(stalled)
        # From inside the box, since a model of few features may be wrong there and right at every corner.
        walk.step_some(stalled, lambda rows: walk.region[rows].sample(walk.search.generator))
        yield


def bumps(walk: Walk, side: int) -> Mover:
    """Measure some tiles' slopes and step along them all at once; then jump, for what no slope shows."""
    sweeps = (_sweep(walk, side, shifted=sweep > 0) for sweep in itertools.count())
    probes, jumps = min(_PROBES, max(1, walk.left // 4)), _PROBES // 4
    gaps, review = _by_point(walk, walk.nearest), _RESTART_PERIOD
    for tiles in itertools.chain.from_iterable(sweeps):
        for group in tiles.tensor_split(math.ceil(len(tiles) / probes)):
            by_slopes = yield from _rated(walk, _slope_steps(walk, group))
            by_jumps = yield from _rated(walk, _jumps(walk, min(jumps, 2 * walk.states[0].numel())))
            worthwhile = _JUMP_WORTH * by_jumps > by_slopes
            jumps = min(_MOST_JUMPS, 2 * jumps) if worthwhile else max(_LEAST_JUMPS, jumps // 2)
            if walk.queries >= review:
                _restart_stalled(walk, gaps[walk.points])
                gaps, review = _by_point(walk, walk.ways.amin(1)), walk.queries + _RESTART_PERIOD
                yield


def _restart_stalled(walk: Walk, gaps_before: Tensor) -> None:
    gaps, periods = walk.ways.amin(1), walk.search.meter.left[walk.points] / _RESTART_PERIOD
    gained = gaps_before - gaps
    stalled = (gained >= 0) & (gained * periods < gaps) & (periods > 1)
    walk.forget(stalled)
    walk.step_some(stalled, lambda rows: walk.region.x[rows])


def _rated(walk: Walk, mover: Mover) -> Generator[None, None, Tensor]:
    """Runs the mover, and returns the share of their gaps that it closed for the points, per query."""
    before, queries = _by_point(walk, walk.nearest), walk.queries
    yield from mover
    closed = (1 - walk.nearest / before[walk.points]).nan_to_num(0, 0, 0).clamp(min=0)
    return closed.sum().double() / (walk.queries - queries)


def _by_point(walk: Walk, values: Tensor) -> Tensor:
    """Values of the walking points, in a form that outlasts the shedding of some."""
    return values.new_zeros(len(walk.search.open)).index_copy_(0, walk.points, values)


def _slope_steps(walk: Walk, tiles: Tensor) -> Mover:
    walk.notes = torch.zeros_like(walk.states).flatten(1)
    while len(tiles):
        width = min(walk.left, max(1, 2 * walk.search.batch // len(walk.points)))
        part, tiles = tiles[:width], tiles[width:]
        _, bumped, heights = _bumped(walk, part, _PROBE_LENGTH)
        gains = walk.probe(walk.region.domain.snap(_edited(walk, part, bumped)))
        slopes = heights * gains.clamp(-1e15, 1e15)[:, :, None]
        walk.notes[:, part.flatten()] = slopes.expand_as(bumped).flatten(1)
        yield
    region = walk.region
    assert isinstance(region, L2)
    slopes = region.unblocked(walk.notes.reshape(walk.states.shape), walk.states)
    slopes *= per_row(region.eps.float() / slopes.flatten(1).norm(dim=1).clamp(min=1), slopes)
    walk.step(torch.stack([walk.states.add(slopes, alpha=size) for size in _STEP_LENGTHS[: walk.left]], 1), _stretch)
    yield


def _jumps(walk: Walk, count: int) -> Mover:
    """Large moves of single coordinates, which get past the thresholds that adversarially trained nets learn."""
    while count > 0:
        width = min(count, _width(walk))
        kind, length = torch.rand(2, generator=walk.search.host_generator).tolist()
        if kind < _SHARE_OF_SWAPS:
            walk.step(_swapped(walk, width), _stretch)
        else:
            columns = (uniform(walk.states, walk.search.generator, width, 1) * walk.states[0].numel()).long()
            now, bumped, _ = _bumped(walk, columns, _SHORTEST_JUMP + length / 2)
            _edit(walk, columns, bumped, now)
        count -= width
        yield


def _swapped(walk: Walk, width: int) -> Tensor:
    """Tries in which a coordinate, likelier a large one, gives its part of the norm to another, likelier a near one."""
    region, states = walk.region, walk.states.flatten(1)
    assert isinstance(region, Ball)
    x, lower, upper = (whole.flatten(1) for whole in (region.x, region.lower, region.upper))
    squares, size, row = (states - x).square_(), x.shape[1], as_images(walk.states).shape[3]
    source, down, across, anywhere, far, way = uniform(x, walk.search.generator, 6, len(x), width)
    shares = squares.cumsum(1)
    sources = torch.searchsorted(shares, source * shares[:, -1:]).clamp_(max=size - 1)
    near = (sources + (5 * down - 2).floor().long() * row + (5 * across - 2).floor().long()) % size
    targets = near.where(far > _SHARE_OF_FAR_SWAPS, (anywhere * size).long())
    start, low, high = (whole.gather(1, targets) for whole in (x, lower, upper))
    length = (squares.gather(1, sources) + squares.gather(1, targets)).sqrt()
    tries = states[:, None].repeat(1, width, 1)
    tries.scatter_(2, sources[:, :, None], x.gather(1, sources)[:, :, None])
    tries.scatter_(2, targets[:, :, None], (start + length.copysign(low.lerp(high, way) - start))[:, :, None])
    return tries.unflatten(2, walk.states.shape[1:])


def _bumped(walk: Walk, tiles: Tensor, length: float) -> tuple[Tensor, Tensor, Tensor]:
    """The windows before and after a move of this length, which is likelier to go where there is room; and the move."""
    assert isinstance(walk.region, Ball)
    now, lower, upper = _windows(walk, tiles)
    above, extent = (upper - now).sum(2, keepdim=True), (upper - lower).sum(2, keepdim=True)
    size = walk.region.eps.float()[:, None, None] * (length / math.sqrt(tiles.shape[1]))
    heights = size.copysign(above - extent * (0.25 + 0.5 * uniform(above, walk.search.generator)))
    return now, (now + heights).clamp_(lower, upper), heights


def _sweep(walk: Walk, side: int, *, shifted: bool) -> Iterator[Tensor]:
    for level in range(side.bit_length()):
        yield tiling(walk.states, side >> level, walk.search.host_generator, shifted=shifted)


def _width(walk: Walk) -> int:
    """Tries from one state are worth a little less than tries in turn, so they only serve to fill a small batch."""
    fill = 2 * walk.search.batch // len(walk.points)
    return min(walk.left, fill, _MOST_WIDTH) if fill >= _LEAST_WIDTH else 1


def _windows(walk: Walk, tiles: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The states and both ends of the box, on each tile: (points, tiles, coordinates)."""
    assert isinstance(walk.region, Ball)
    wholes = walk.states, walk.region.lower, walk.region.upper
    now, lower, upper = (whole.flatten(1)[:, tiles] for whole in wholes)
    return now, lower, upper


def _edited(walk: Walk, tiles: Tensor, values: Tensor) -> Tensor:
    """One try for each tile: the state, with these values on it."""
    tries = walk.states.flatten(1)[:, None].repeat(1, len(tiles), 1)
    return tries.scatter_(2, tiles.expand_as(values), values).unflatten(2, walk.states.shape[1:])


def _edit(walk: Walk, tiles: Tensor, values: Tensor, now: Tensor) -> None:
    """Try each tile's new values; where several are gains, try those together too."""
    mend = _stretch if isinstance(walk.region, L2) else None
    before = walk.states.flatten(1).clone() if len(tiles) > 1 else None
    rungs = walk.search.broken[walk.points]
    gains = walk.step(_edited(walk, tiles, values), mend) > 0
    if before is None:
        return

    def together(rows: Tensor) -> Tensor:
        states = before[rows]
        states[:, tiles.flatten()] = values[rows].where(gains[rows, :, None], now[rows]).flatten(1)
        return states.unflatten(1, walk.states.shape[1:])

    # A point that has just moved down a curve has left this set.
    walk.step_some((gains.sum(1) > 1) & (rungs == walk.search.broken[walk.points]), together, mend)


def _stretch(region: Region, x: Tensor) -> Tensor:
    assert isinstance(region, L2)
    return region.stretch(x)
