"""Signs that a model's gradients hide its weak points. Each test looks at a few open points, and so costs little."""

from collections.abc import Sequence

import torch
from torch import Tensor

from robaudit.attack.pairs import Pairs
from robaudit.attack.pgd import gradient_of
from robaudit.attack.random_search import search_from_scratch
from robaudit.attack.search import Search
from robaudit.attack.slopes import Softened
from robaudit.attack.stand_ins import StandIns
from robaudit.attack.surrogate import Surrogate
from robaudit.threat.balls import unit_max
from robaudit.threat.box import Box

PROBES = 10
NO_GRADIENT = "the gradient is zero or missing"
_STEP_ALONG, _STEP_ACROSS = 0.004, 0.15
_NOISE_TRIES = 4


def stand_ins_for(search: Search) -> StandIns:
    """A surrogate that has seen the model once, so that its `used` says what the model needs."""
    region = search.region[search.points[:2]]
    assert isinstance(region, Box)
    surrogate = StandIns(search.model, max(float((region.upper - region.lower).max()) / 2, 1e-20))
    with torch.enable_grad():
        surrogate(region.x.clone().requires_grad_())
    return surrogate


def signs_of_masking(search: Search, substitutions: Sequence[str]) -> list[str]:
    """Sentences on what would mislead a plain gradient attack."""
    signs = [*substitutions, *(["the softmax saturates"] if saturates(search) else [])]
    if stand_ins_for(search).used:
        signs.append("a part of the model hides its gradient")
    if fault := gradient_fault(search, Surrogate(search.model)):
        signs.append(fault)
    return list(map(sentence, signs))


def sentence(sign: str) -> str:
    return f"{sign[0].upper()}{sign[1:].rstrip('.')}."


def saturates(search: Search) -> bool:
    """The softmax is one-hot for most points even in float64, so cross-entropy has no gradient there."""
    return _most(search.clean[search.points].double().softmax(1).amax(1) == 1)


def gradient_fault(search: Search, surrogate: Softened) -> str | None:
    """What is wrong with the gradient at random inputs of the set, if anything, judged by two small steps."""
    points = search.points[:PROBES]
    region = search.region[points]
    assert isinstance(region, Box)

    @torch.enable_grad()
    def look(x: Tensor, softness: float = 0.0) -> tuple[Tensor, Tensor]:
        """The gaps, and the direction in which they fall."""
        gaps, descents = [], []
        for part, own in zip(x.detach().split(search.batch), points.split(search.batch), strict=True):
            part = part.clone().requires_grad_()
            gaps.append(search.nearest_gap(surrogate(part, softness), own))
            descents.append(gradient_of(-gaps[-1], part))
        return torch.cat(gaps).detach(), torch.cat(descents)

    x = region.render(region.sample(search.generator))
    gaps, descent = look(x)
    if _most((descent == 0).flatten(1).all(1)):
        return NO_GRADIENT

    def try_step(state: Tensor, size: float) -> tuple[Tensor, Tensor, Tensor]:
        """The fall that the gradient promises from each coordinate, the real fall, and where the step ends."""
        moved = region.domain.clip(x + size * (region.render(state) - region.x))
        return (descent * (moved - x)).flatten(1), gaps - _gaps(search, surrogate, moved, points), moved

    rounding = 10 * search.clear_margin(points)
    promised, fall, _ = try_step(region.steepest(descent), _STEP_ALONG)
    if _most((promised.sum(1) > rounding) & (fall < 0.1 * promised.sum(1))):
        return "a small step along the gradient does not bring what the gradient promises"
    if region.rugged:  # Its random inputs differ by a few large changes, which no gradient foresees.
        return None
    # Across the gradient a smooth loss hardly changes, so that jumps and ripples stand out.
    promised, fall, nearby = try_step(region.sample(search.generator), _STEP_ACROSS)
    if ((fall - promised.sum(1)).abs() > 8 * promised.norm(dim=1) + rounding).float().mean() > 0.25:
        return "the loss jumps between nearby inputs"
    here, there = (unit_max(look(inputs, softness=0.5)[1]).flatten(1) for inputs in (x, nearby))
    return "the gradients at nearby inputs disagree" if _most(torch.cosine_similarity(here, there) < 0.25) else None


@torch.no_grad()
def _gaps(search: Search, surrogate: Softened, x: Tensor, points: Tensor) -> Tensor:
    return search.nearest_gap(torch.cat([surrogate(part) for part in x.split(search.batch)]), points)


def _most(mask: Tensor) -> bool:
    return bool(mask.float().mean() > 0.5)


def noise_does_better(search: Search, pairs: Pairs) -> bool:
    """Random corners of the set come nearer to success than gradient steps have, on many points."""
    points = search.points[:PROBES]
    tries = points.repeat_interleave(_NOISE_TRIES)
    region = pairs.region[tries]
    signs = torch.randn(region.x.shape, generator=search.generator, device=region.x.device)
    gaps = _gaps(search, pairs.surrogate, region.render(region.steepest(signs)), tries)
    return _beats_gradients(gaps.reshape(-1, _NOISE_TRIES).amin(1), pairs, points)


def search_does_better(search: Search, pairs: Pairs, queries: int) -> bool:
    """The same for a gradient-free search from scratch: the test of whether a remedy has worked."""
    points = search.points[:PROBES]
    return _beats_gradients(search_from_scratch(search, points, queries, width=4), pairs, points)


def _beats_gradients(gaps: Tensor, pairs: Pairs, points: Tensor) -> bool:
    clean, lowest = pairs.clean[points].amin(1), pairs.lowest[points].amin(1)
    better = clean - gaps > 1.1 * (clean - lowest) + 10 * pairs.margin[points]
    return bool(better.float().mean() > 1 / 3)
