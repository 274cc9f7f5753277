"""The one place where a point becomes broken."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robaudit.pipeline.decision import INVALID, confidence
from robaudit.runners.robustness.ledger import Ledger
from robaudit.runners.robustness.scoring import Scorer
from robaudit.threat.balls import Ball
from robaudit.threat.goal import Goal
from robaudit.threat.region import Region
from robaudit.threat.transforms import Transform


@dataclass(frozen=True)
class Judge:
    scorer: Scorer
    region: Region
    goal: Goal
    ledger: Ledger
    radii: Tensor
    """The radius of each rung, if the set is a ball."""

    def __call__(self, points: Tensor, inputs: Tensor, states: Tensor, method: str) -> Tensor:
        """Accept each float32 input, as it will be stored, that is in the set and beats the real pipeline."""
        region, goal = self.region[points], self.goal[points]
        if isinstance(region, Transform) and not inputs.is_cpu:
            inputs = region.render_on_host(states)
        inputs = region.settle(inputs.detach().float()).contiguous()
        allowed = region.contains(inputs, states)
        scores = self.scorer(inputs)
        answers, accepted = goal.decision(scores), allowed & goal.met(scores)
        if (invalid := accepted & (answers == INVALID)).any():
            accepted[invalid] = goal.decision(self.scorer(inputs[invalid])) == INVALID  # It has to happen again.

        rungs = torch.searchsorted(self.radii, region.distance(inputs)) if isinstance(region, Ball) else 0 * points
        ledger = self.ledger
        smaller = accepted & (rungs < ledger.broken[points])
        kept = points[smaller]
        if len(kept):
            self.scorer.check_own(inputs, scores, goal, smaller)
        ledger.witnesses[kept] = inputs[smaller]
        ledger.witness_prediction[kept] = answers[smaller]
        ledger.witness_confidence[kept] = confidence(scores[smaller])
        if isinstance(region, Transform):
            ledger.parameters[kept, : states.shape[1]] = states[smaller]
        ledger.mark_broken(kept, rungs[smaller], method)
        return accepted
