"""The work on one property, in rounds of growing cost: an attack, and then a proof of what it leaves."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch

from robaudit.attack.unsafe_outputs import STEPS, OutputAttack, Targets
from robaudit.certification.branch import Listener, branch
from robaudit.certification.prove import Method, multiplications, pass_cost
from robaudit.execution.seeds import derive_seed
from robaudit.pipeline.graph.ops import Graph, Unsupported
from robaudit.runners.robustness.vnnlib.judge import Judge
from robaudit.runners.robustness.vnnlib.problem import Problem
from robaudit.runners.robustness.vnnlib.proofs import Obligations, bound_each_box, obligations
from robaudit.spec.vnnlib import VnnlibClaim

ROUNDS = ("opening", "quick", "standard", "thorough")
PROOF_WORK = {"quick": 2e10, "standard": 3e11, "thorough": 1e13}
"""In multiplications, as is the attack's."""
_ATTACK_WORK = {"opening": 2e8, "quick": 4e9, "standard": 4e10, "thorough": 4e11}
_LEAST_RUNS = {"opening": 9, "quick": 16, "standard": 64, "thorough": 512}
_LEAST_PASS = 5e4
"""What a pass of the smallest net takes as long as."""


@dataclass(frozen=True)
class Outcome:
    status: str = "undecided"
    by: str = ""
    reason: str = ""
    """Why no proof, or not the best, can run."""
    proved: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    """For each of the obligations, once there are any."""
    allowance: float = float("nan")
    x: np.ndarray | None = None
    y: np.ndarray | None = None


def rounds_of(claim: VnnlibClaim) -> tuple[str, ...]:
    efforts = claim.attack.effort, *[claim.certify.effort] * (claim.certify.method == "auto")
    return ROUNDS[: 1 + max(map(ROUNDS.index, efforts))]


def pass_work(graph: Graph) -> float:
    return max(_LEAST_PASS, pass_cost(graph))


def attack_runs(name: str, graph: Graph | None) -> int:
    return max(_LEAST_RUNS[name], int(_ATTACK_WORK[name] / (2 * STEPS * pass_work(graph))) if graph else 0)


def play_round(
    name: str, claim: VnnlibClaim, problem: Problem, before: Outcome, known: np.ndarray | None, seed: int, batch: int
) -> Outcome:
    """`known` is an earlier audit's counterexample."""
    device, count = problem.pipeline.device, len(problem.clauses)
    owed, reason = _obligations(claim, problem, torch.Generator(device).manual_seed(seed), batch)
    reason = reason or before.reason
    proved = torch.zeros(len(owed.clauses) if owed else count, dtype=torch.bool, device=device)
    proved[: len(before.proved)] = torch.from_numpy(before.proved)
    judge = Judge(problem, batch)

    def outcome(method: str) -> Outcome:
        judge.check_against(proved)
        if judge.witness:
            return Outcome("violated", method, x=judge.witness[0].cpu().numpy(), y=judge.witness[1].cpu().numpy())
        so_far = Outcome(reason=reason, proved=proved.cpu().numpy(), allowance=owed.allowance if owed else np.nan)
        return replace(so_far, status="holds", by=method, reason="") if proved.all() else so_far

    def too_large() -> None:
        nonlocal reason
        reason = "branch and bound on this net would pass its cap on memory"

    if known is not None and known.shape == problem.shape:
        boxes = torch.arange(len(problem.region), device=device)
        if judge(boxes, torch.from_numpy(known).to(device).expand_as(problem.region.x)).any():
            return outcome("baseline")
    if ROUNDS.index(name) <= ROUNDS.index(claim.attack.effort) and len(left := problem.clauses[~proved[:count]]):
        generator = torch.Generator(device).manual_seed(derive_seed(seed, name))
        targets = Targets(left.point, left.rows, left.offsets)
        attack = OutputAttack(problem.pipeline.outputs, problem.region, targets, judge, generator)
        attack.run(attack_runs(name, owed.graph if owed else None), batch)
    if judge.witness or owed is None:
        return outcome("pgd")

    too_dear = multiplications(owed.graph, "crown") > PROOF_WORK[claim.certify.effort]
    method: Method = "ibp" if too_dear and claim.certify.method == "auto" else "crown"
    if method == "ibp":
        reason = "CROWN alone would cost more than certify.effort allows, so only IBP ran"
    if name == "opening":
        bound_each_box(problem, owed, method, proved, judge)
        return outcome(method)
    if claim.certify.method == "auto" and not too_dear and ROUNDS.index(name) <= ROUNDS.index(claim.certify.effort):
        listener = Listener(too_large=too_large)
        proved[~proved] = branch(owed.graph, problem.hull, owed.clauses[~proved], PROOF_WORK[name], judge, listener)
    return outcome("branch_and_bound")


def _obligations(
    claim: VnnlibClaim, problem: Problem, generator: torch.Generator, batch: int
) -> tuple[Obligations | None, str]:
    if claim.certify.method == "none":
        return None, "the spec sets certify.method to none"
    try:
        return obligations(problem, generator, batch), ""
    except Unsupported as error:
        return None, str(error)
