"""Claims about random and smoothed pipelines: how much is drawn, at what risk, and what cannot be claimed of them."""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from robaudit.spec.base import Count, FieldError, Number, Strict
from robaudit.spec.perturbation import NormBall
from robaudit.spec.pipeline import PipelineSpec

if TYPE_CHECKING:
    from robaudit.spec.robustness import RobustnessClaim

MAX_DRAWS = 100_000_000
MAX_TRIES = 1_000_000
Mode = Literal["one_draw", "distribution", "best_of"]
MODES = (
    "say what success means with `success.mode`: one_draw (the mean accuracy of a single answer), distribution (a "
    "point is broken if most answers are wrong) or best_of (with `tries`: one wrong answer in so many is enough). "
    "If it should not be random, look for an F.dropout without `training=self.training`"
)


class MonteCarlo(Strict):
    alpha: Annotated[Number, Field(ge=1e-12, lt=0.5)] = 0.001
    """The risk that the draws mislead."""
    draws: Annotated[Count, Field(le=MAX_DRAWS)] | None = None
    """For each input and test: the number of draws, or a sequential test's cap. The default depends on the mode."""


def check_sampling(claim: "RobustnessClaim", pipeline: PipelineSpec) -> None:
    for position, surrogate in enumerate(claim.access.surrogates):
        if surrogate.smoothing:
            raise FieldError("a surrogate cannot be smoothed; remove it", "access", "surrogates", position, "smoothing")
    if pipeline.smoothing:
        _check_smoothed(claim)
    elif claim.certify.method == "smoothing":
        raise FieldError("needs a smoothed pipeline; add, say, `smoothing: {sigma: 0.5}` to it", "certify", "method")
    elif claim.certify.test != "auto" or claim.certify.bound != "one_sided":
        raise FieldError("`test` and `bound` belong to smoothing; remove them, or add pipeline.smoothing", "certify")
    elif claim.success.mode:
        _check_random(claim)
    else:
        if claim.monte_carlo != MonteCarlo():
            raise FieldError("nothing is drawn without success.mode or pipeline.smoothing; remove it", "monte_carlo")
        return
    _check_attacker(claim, "a smoothed pipeline" if pipeline.smoothing else "a random pipeline")


def _check_smoothed(claim: "RobustnessClaim") -> None:
    certify = claim.certify
    if certify.method not in ("auto", "none", "smoothing"):
        problem = f"{certify.method} would prove the model without its smoothing; use smoothing"
        raise FieldError(problem, "certify", "method")
    if claim.success.mode:
        raise FieldError("a smoothed classifier has one answer, its likeliest; remove the mode", "success", "mode")
    if claim.success.top_k > 1:
        raise FieldError("smoothing certifies the likeliest class, not the top k; remove it", "success", "top_k")
    if certify.test == "sequential" and (claim.curve or certify.bound == "two_bound"):
        raise FieldError("a sequential test decides one radius with one bound; use fixed", "certify", "test")


def _check_random(claim: "RobustnessClaim") -> None:
    if claim.certify.method not in ("auto", "none"):
        raise FieldError(f"{claim.certify.method} proves nothing of a random pipeline; remove it", "certify", "method")
    tries, draws = claim.success.tries, claim.monte_carlo.draws
    if tries and draws and draws < tries:
        raise FieldError(f"are fewer than the {tries} tries; use several times as many", "monte_carlo", "draws")


def _check_attacker(claim: "RobustnessClaim", subject: str) -> None:
    if claim.access.level != "white_box":
        problem = f"{claim.access.level} access is not supported on {subject}; use white_box, which covers it"
        raise FieldError(problem, "access", "level")
    for method in claim.attack.method:
        if method not in ("auto", "none", "fgsm", "pgd"):
            raise FieldError(f"{method} would follow single draws of {subject}; use auto", "attack", "method")
    for member in claim.sets:
        if (name := member.norm if isinstance(member, NormBall) else member.type) not in ("linf", "l2", "l1"):
            raise FieldError(f"{name} sets are not supported on {subject}; use linf, l2 or l1", "perturbation")
