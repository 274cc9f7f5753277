"""What a VNN-LIB claim would cost, from its budgets and one batch through the model."""

import time
from contextlib import suppress

import torch

from robaudit.attack.unsafe_outputs import STEPS
from robaudit.certification.prove import multiplications, pass_cost
from robaudit.pipeline.graph.ops import Unsupported
from robaudit.runners.context import Context
from robaudit.runners.robustness.estimate import GRADIENT_PASSES
from robaudit.runners.robustness.scoring import batch_size
from robaudit.runners.robustness.vnnlib.problem import place_property
from robaudit.runners.robustness.vnnlib.rounds import PROOF_WORK, ROUNDS, attack_runs, pass_work
from robaudit.spec.vnnlib import VnnlibClaim

_LEAST_SECONDS = 4e-6
"""On a tiny net, the work around each pass of the budget takes about this long on a CPU."""


@torch.no_grad()
def estimate(claim: VnnlibClaim, context: Context, boxes: int) -> tuple[tuple[float, float], float]:
    """The passes if the opening round decides each property and if each takes every budget, and the seconds of one."""
    problem, graph = place_property(claim.properties[0], claim, context), None
    if claim.certify.method != "none":
        with suppress(Unsupported):
            graph = problem.pipeline.graph(problem.shape, checked=False)
    x = problem.region.x[:1]
    x = x.repeat_interleave(batch_size(problem.pipeline.outputs, x), 0)
    start = time.perf_counter()
    problem.pipeline.outputs(x).cpu()
    seconds = max(_LEAST_SECONDS, (time.perf_counter() - start) / len(x))

    attacked, proved = (ROUNDS[: 1 + ROUNDS.index(side.effort)] for side in (claim.attack, claim.certify))
    attacks = [len(claim.properties) * GRADIENT_PASSES * STEPS * attack_runs(name, graph) for name in attacked]
    if graph is None:
        return (attacks[0], sum(attacks)), seconds
    bounds = boxes * min(multiplications(graph, "crown"), PROOF_WORK[claim.certify.effort]) / pass_cost(graph)
    branching = sum(PROOF_WORK[name] for name in proved[1:]) * (claim.certify.method == "auto") / pass_work(graph)
    return (attacks[0] + bounds, sum(attacks) + bounds + len(claim.properties) * branching), seconds
