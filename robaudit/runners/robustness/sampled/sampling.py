"""Whether a claim needs draws at all, and if so how many, at what risk."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from scipy.special import ndtr
from torch import Tensor

from robaudit.attack.surrogate import Surrogate
from robaudit.certification.smoothing import draws_needed, l2_reach
from robaudit.errors import InputError
from robaudit.pipeline.batches import check_stands_alone
from robaudit.pipeline.draws import Draws
from robaudit.pipeline.pipeline import Pipeline
from robaudit.pipeline.randomness import Generators, Randomness, find_randomness
from robaudit.result.findings import Diagnostic
from robaudit.runners.robustness.scoring import Scorer
from robaudit.spec.perturbation import NormBall, show_number
from robaudit.spec.robustness import RobustnessClaim
from robaudit.spec.sampling import MAX_DRAWS, MODES, Mode

_DEFAULT_DRAWS = {"smoothed": 100_000, "distribution": 10_000, "one_draw": 1000, "best_of": 1000}
_DRAWS_A_TRY = 20
_CLASS_DRAWS = 5000
_CLASS_PART = 20
_CLASS_MULTIPLE = 5
"""The test of the likeliest class runs at a far lower risk than a certificate, so it may need more draws than one."""
_CLEAR_LEAD = 7.0
"""In standard errors: a lead that the test of the likeliest class all but always sees."""
_EXTRA_TURNS = 2


@dataclass(frozen=True)
class Sampling:
    mode: Mode | Literal["smoothed"]
    draws: Draws
    cap: int
    alpha: float
    """The risk of each certificate, and that of all other decisions together."""
    level: float
    """The risk of one of those other decisions."""
    tries: int
    threshold: float
    """A random pipeline fails at an input where a draw fails with a higher probability than this."""
    certify: Literal["sequential", "fixed"] | None
    class_cap: int
    """Under smoothing, the most draws for finding the likeliest class."""
    turns: int
    """The most radii at which a point is attacked and tested."""
    notes: tuple[Diagnostic, ...]

    def facts(self) -> dict[str, Any]:
        names = "mode", "cap", "alpha", "tries", "threshold", "certify", "class_cap"
        return {name: getattr(self, name) for name in names} | {"shared": self.draws.shared}

    @property
    def proof_limit(self) -> str:
        if self.mode != "smoothed":
            return "a random pipeline has no proofs"
        return "" if self.certify else "the spec sets certify.method to none"


def choose_sampling(
    claim: RobustnessClaim, pipeline: Pipeline, generators: Generators, scorer: Scorer, probe: Tensor, points: int
) -> Sampling | None:
    """None for a pipeline whose answer is a function of its input."""
    found = find_randomness(scorer, generators, probe, in_torch=not pipeline.opaque)
    mode: Any = "smoothed" if pipeline.smoothing else claim.success.mode
    if found and not mode:
        raise _needs_mode(claim, found.sign)
    if found and found.shared and pipeline.smoothing:
        raise InputError(
            f"pipeline.smoothing: the model {found.sign}, perhaps once for a whole batch, so its votes need not be "
            "independent; turn its random layers off, or let torch draw for each input"
        )
    check_stands_alone(scorer, generators, probe, found)
    if pipeline.smoothing:  # What it scores are noisy inputs, whose range differs from one to the next.
        noise = torch.randn(probe.shape, generator=torch.Generator().manual_seed(0)).to(probe)
        check_stands_alone(scorer, generators, probe + pipeline.smoothing.sigma * noise, found)
    if not mode:
        return None

    alpha, tries = claim.monte_carlo.alpha, claim.success.tries or 1
    cap = claim.monte_carlo.draws or max(_DEFAULT_DRAWS[mode], _DRAWS_A_TRY * tries)
    rungs = len(claim.suffixes)
    turns = rungs if mode in ("one_draw", "best_of") else min(rungs, rungs.bit_length() + _EXTRA_TURNS)
    sigma = pipeline.smoothing.sigma if pipeline.smoothing else None
    # Where a claim names a mode for a model that showed no randomness, nothing is known of how it draws.
    shared = found.shared if found else not sigma
    sampling = Sampling(
        mode,
        Draws(generators, scorer.batch, sigma, shared),
        cap,
        alpha,
        level=alpha / (points * (1 + len(claim.sets) * turns)),
        tries=tries,
        threshold=claim.success.threshold or 1 - 0.5 ** (1 / tries),
        certify=None,
        class_cap=cap,
        turns=turns,
        notes=_notes(found, mode),
    )
    return _for_smoothing(claim, sampling, sigma, probe[0].numel()) if sigma else sampling


def _seeded(scorer: Scorer, generators: Generators, x: Tensor) -> Tensor:
    with generators.seeded(0):
        return scorer(x)


def _for_smoothing(claim: RobustnessClaim, sampling: Sampling, sigma: float, dimensions: int) -> Sampling:
    cap = sampling.cap
    class_cap = max(_CLASS_DRAWS, cap // _CLASS_PART)
    if claim.certify.method == "none":
        return replace(sampling, class_cap=min(_CLASS_MULTIPLE * cap, class_cap))
    balls = [member for member in claim.sets if isinstance(member, NormBall)]
    for ball in balls:
        _check_reachable(claim, ball, sampling, sigma, dimensions)
    # A point that can be certified leads by so much, and must not be lost to an abstention first.
    lead = 2 * ndtr(max(l2_reach(ball.norm, ball.eps[0], dimensions) for ball in balls) / sigma) - 1
    class_cap = min(_CLASS_MULTIPLE * cap, max(class_cap, math.ceil((_CLEAR_LEAD / max(lead, 1e-6)) ** 2)))
    if claim.certify.test == "fixed" or claim.curve or claim.certify.bound == "two_bound":
        return replace(sampling, certify="fixed", class_cap=max(cap, class_cap))
    return replace(sampling, certify="sequential", class_cap=class_cap)


def _check_reachable(claim: RobustnessClaim, ball: NormBall, sampling: Sampling, sigma: float, dimensions: int) -> None:
    reach = l2_reach(ball.norm, ball.eps[-1], dimensions)
    needed = draws_needed(reach, sigma, sampling.alpha / (2 if claim.certify.bound == "two_bound" else 1))
    if needed <= sampling.cap:
        return
    if needed <= MAX_DRAWS:
        fix = f"set monte_carlo.draws to {needed} or more"
    else:
        amount = f"{needed:.2g}" if needed < math.inf else "over 1e+300"
        fix = f"that takes {amount}, past the limit of {MAX_DRAWS:,}, so use a larger sigma or a smaller eps"
    as_l2 = f" (an L2 radius of {reach:.4g})" if ball.norm == "linf" else ""
    raise InputError(
        f"claim {claim.name!r}, perturbation: {sampling.cap:,} draws can never certify eps "
        f"{show_number(ball.eps[-1])}{as_l2} at sigma {sigma:g} and alpha {sampling.alpha:g}; {fix}; or set "
        "certify.method to none and only attack"
    )


def _notes(found: Randomness | None, mode: str) -> tuple[Diagnostic, ...]:
    if found and not found.seedable:
        message = "The model's random numbers cannot be seeded, so another run may give another ledger."
        return (Diagnostic(code="not_reproducible", message=message),)
    if not found and mode != "smoothed":
        message = "The model showed no randomness. Without success.mode its audit is faster, and may have proofs."
        return (Diagnostic(code="no_randomness_seen", level="info", message=message),)
    return ()


def _needs_mode(claim: RobustnessClaim, sign: str) -> InputError:
    return InputError(f"claim {claim.name!r}, success: the model {sign}, so the pipeline is random; {MODES}")


def refusing_draws(claim: RobustnessClaim, generators: Generators, scorer: Scorer) -> Scorer:
    """For a pipeline that seemed deterministic: it may yet draw random numbers on some inputs only."""

    def model(x: Tensor) -> Tensor:
        before, scores = generators.state(), scorer.model(x)
        if generators.state() != before:
            raise _needs_mode(claim, "draws random numbers on some inputs")
        return scores

    return replace(scorer, model=model)


def faster(scorer: Scorer, sampling: Sampling, x: Tensor) -> Scorer:
    """The same scores through channels-last convolutions, if the model takes those."""
    quick = replace(scorer, model=Surrogate(scorer.model))
    scores, expected = (_seeded(each, sampling.draws.generators, x[:4]) for each in (quick, scorer))
    return quick if torch.allclose(scores, expected, rtol=1e-4, atol=1e-5) else scorer
