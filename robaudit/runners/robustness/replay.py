"""Holds stored evidence against the pipeline and the data: the clean answers, and every witness."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from robaudit.attack.search import clear_margin
from robaudit.data.dataset import Dataset
from robaudit.execution.seeds import derive_seed
from robaudit.pipeline.decision import ABSTAINED, INVALID
from robaudit.pipeline.randomness import Generators
from robaudit.result.evidence import Columns, Evidence
from robaudit.runners.context import Context
from robaudit.runners.robustness import fit
from robaudit.runners.robustness.examples import examples
from robaudit.runners.robustness.named_columns import with_positions, witness_rows
from robaudit.runners.robustness.plan import Plan
from robaudit.runners.robustness.sampled.sampler import Sampler
from robaudit.runners.robustness.sampled.sampling import choose_sampling
from robaudit.runners.robustness.scoring import Scorer, batch_size
from robaudit.runners.robustness.shard import Shard, place_shard
from robaudit.spec.robustness import RobustnessClaim
from robaudit.stats.intervals import upper_bound
from robaudit.threat.goal import Goal
from robaudit.threat.sets import place
from robaudit.threat.transforms import Transform

_CHUNK = 256
_NAMED = 5


@dataclass
class Replay:
    witnesses: int = 0
    clean: int = 0
    """How many clean answers were computed again."""
    problems: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)


def replay(claim: RobustnessClaim, context: Context, evidence: Evidence) -> Replay:
    pipeline, data = context.pipeline, context.data
    if claim.where:
        data = data.where(claim.where)
    claim = with_positions(claim, data)
    points, stored = evidence.tables["points"], evidence.arrays["witnesses"]
    broken = points["status"] == "broken"
    if problem := _mismatch(context, data, broken, evidence):
        return Replay(problems=[problem])

    found, generators = Replay(witnesses=len(stored["index"])), Generators(pipeline.model, pipeline.device)
    with generators.seeded(derive_seed(context.spec.seed, "replay")):
        probe = torch.from_numpy(data.probe(4)).to(pipeline.device)
        scorer = Scorer(pipeline, pipeline.check_fits(probe), batch_size(pipeline, probe))
        sampling = choose_sampling(claim, pipeline, generators, scorer, probe, len(data))
        plan = Plan(claim, pipeline, scorer, 0, None, (), None)
        x, goal = place_shard(plan, Shard(0, data.in_memory(), fit.targets_of(claim, data, scorer.classes)))
        if sampling is None:
            found.clean = len(x)
            _tell(found, "the clean answer differs", data.index, *_clean_differs(scorer(x), goal, points))
        if found.witnesses:
            rows, inputs = torch.from_numpy(broken), torch.from_numpy(stored["x"])
            radii = points["broken_eps"][broken] if claim.curve else None
            outside = _outside(plan, x[rows], stored, radii)
            _tell(found, "the witness lies outside the set", stored["index"], outside, np.zeros_like(outside))
            if sampling:
                failing = _fails_by_draws(Sampler(sampling, scorer), inputs, goal[rows])
            else:
                failing = _fails(scorer(inputs), goal[rows])
            _tell(found, "the witness does not meet the goal", stored["index"], *failing)
    return found


def _mismatch(context: Context, data: Dataset, broken: np.ndarray, evidence: Evidence) -> str | None:
    points, stored, shown = evidence.tables["points"], evidence.arrays["witnesses"], evidence.arrays.get("examples")
    if context.pipeline.describe() != evidence.facts["pipeline"]:
        return "the spec's pipeline is not the one that the evidence describes"
    if not (np.array_equal(points["index"], data.index) and np.array_equal(points["label"], data.y)):
        return "the points or their labels are not those that the spec selects from the data"
    if not np.array_equal(stored["index"], data.index[broken]):
        return "the witnesses are not one for each broken point"
    if "broken_eps" in points and not np.array_equal(~np.isnan(points["broken_eps"]), broken):
        return "the points with a broken radius are not the broken ones"
    if stored["x"].dtype != np.float32 or stored["x"].shape != (len(stored["index"]), *data.x.shape[1:]):
        return "the witnesses are not float32 arrays of the inputs' shape"
    if shown and not all(np.array_equal(shown[name], column) for name, column in examples(data, stored).items()):
        return "the examples are not the first witnesses and their originals"
    if data.layout:
        written, readable = evidence.tables["witness_rows"], witness_rows(data, stored)
        if not all(np.array_equal(written[name], column) for name, column in readable.items()):
            return "the readable rows are not those of the witnesses"
    return None


def _tell(found: Replay, what: str, index: np.ndarray, failed: np.ndarray, excused: np.ndarray) -> None:
    unsure = ", but so narrowly that rounding or the draws may explain it"
    for notes, mask, why in ((found.problems, failed & ~excused, ""), (found.doubts, failed & excused, unsure)):
        if count := int(mask.sum()):
            named = ", ".join([*map(str, index[mask][:_NAMED]), *["..."] * (count > _NAMED)])
            notes.append(f"{what} at {count:,} point{'s' * (count > 1)} ({named}){why}")


def _at_boundary(scores: Tensor, goal: Goal) -> Tensor:
    return goal.gaps(scores).amin(1).abs() <= clear_margin(scores)


def _clean_differs(scores: Tensor, goal: Goal, points: Columns) -> tuple[np.ndarray, np.ndarray]:
    answers, right = goal.decision(scores).numpy(), goal.correct(scores).numpy()
    status = np.select([answers == INVALID, answers == ABSTAINED, ~right], ["error", "abstained", "misclassified"], "")
    stated = np.where(np.isin(points["status"], ("broken", "undecided", "certified")), "", points["status"])
    stated_goal = Goal(torch.from_numpy(points["prediction"]).clamp(0, scores.shape[1] - 1), decision=goal.decision)
    narrow = _at_boundary(scores, goal) | _at_boundary(scores, stated_goal)
    return (answers != points["prediction"]) | (status != stated), narrow.numpy()


def _outside(plan: Plan, x: Tensor, stored: Columns, radii: np.ndarray | None) -> np.ndarray:
    inside = torch.zeros(len(x), dtype=torch.bool)
    for start in range(0, len(x), _CHUNK):
        rows = slice(start, start + _CHUNK)
        inputs, eps = torch.from_numpy(stored["x"][rows]), None if radii is None else torch.from_numpy(radii[rows])
        for member in plan.claim.sets:
            # No stated radius may reach beyond the set itself.
            regions = [place(member, x[rows], plan.pipeline.bounds, radius) for radius in (None, eps)]
            states = inputs
            if isinstance(regions[0], Transform):
                states = torch.from_numpy(stored["parameters"][rows, : len(regions[0].ends)]).nan_to_num()
            inside[rows] |= regions[0].contains(inputs, states) & regions[1].contains(inputs, states)
    return ~inside.numpy()


def _fails(scores: Tensor, goal: Goal) -> tuple[np.ndarray, np.ndarray]:
    return ~goal.met(scores).numpy(), _at_boundary(scores, goal).numpy()


def _fails_by_draws(sampler: Sampler, inputs: Tensor, goal: Goal) -> tuple[np.ndarray, np.ndarray]:
    """The same test as in the audit, on fresh draws."""
    ruling, sampling = sampler.rule(inputs, goal, Goal.met), sampler.sampling
    if sampling.mode in ("one_draw", "best_of"):
        return ~ruling.failed, upper_bound(ruling.votes.sum(1), sampling.cap, sampling.level) > sampling.threshold
    return ~ruling.failed, ruling.unsure
