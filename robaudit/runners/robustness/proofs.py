"""The proving side of a shard: enumeration of small sets, and bound propagation."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

from torch import Tensor

from robaudit.certification.prove import Method, is_linear, multiplications, prove, work
from robaudit.pipeline.graph.ops import Graph, Unsupported
from robaudit.pipeline.pipeline import Pipeline
from robaudit.result.findings import Diagnostic
from robaudit.runners.robustness.plan import Case
from robaudit.runners.robustness.refinement import REFINEMENTS, refine_rung
from robaudit.spec.robustness import Certify
from robaudit.threat.box import Box
from robaudit.threat.transforms import Transform

MEMBERS_ALLOWED = {"quick": 2_000, "standard": 50_000, "thorough": 2_000_000}
WORK_ALLOWED = {"quick": 300, "standard": 20_000, "thorough": 1_000_000}
"""The most that `auto` spends on bounds for one point, in forward passes."""
_TRIAL_MULTIPLICATIONS = 1e11
_LEAST_TRIAL = 8
_BATCHES_CHECKED = 4


def choose_bounds(
    certify: Certify, pipeline: Pipeline, shape: tuple[int, ...]
) -> tuple[Graph | None, tuple[str, ...], str]:
    """The graph, the methods to run on it, and why there are none or not the best."""
    if certify.method == "none":
        return None, (), "the spec sets certify.method to none"
    try:
        graph = pipeline.graph(shape, checked=False)
        needed = work(graph, "crown") if certify.method == "auto" and not is_linear(graph) else 0
        if needed <= WORK_ALLOWED[certify.effort]:  # A larger net is checked only if some point reaches a proof.
            pipeline.graph(shape)
    except Unsupported as error:
        return None, (), str(error)
    if certify.method in ("auto", "linear") and is_linear(graph):
        return graph, ("linear",), ""
    if certify.method == "linear":
        return None, (), "the model is not linear; use certify.method crown or auto"
    if certify.method != "auto":
        return graph, ("crown", certify.method) if certify.method in REFINEMENTS else (certify.method,), ""
    if needed > WORK_ALLOWED[certify.effort]:
        reason = f"CROWN would cost about {needed:,.0f} forward passes a point, so only IBP ran; name crown to run it"
        return graph, ("ibp",), reason
    return graph, ("crown", "branch_and_bound"), ""


def prove_points(case: Case) -> None:
    """The cheap proofs, which spare the attack its work."""
    _bisect(case, _prove_rung)


def refine_points(case: Case) -> None:
    """The dear proofs, on what the attack has left."""
    if any(method in REFINEMENTS for method in case.plan.bounds_methods):
        _bisect(case, refine_rung)


def _bisect(case: Case, prove_rung: Callable[[Case, Tensor, int], None]) -> None:
    """Find each undecided point's highest provable rung."""
    ledger = case.ledger
    hopeless_from = ledger.broken.clone()
    while (waiting := ledger.alive & (ledger.proved < hopeless_from.minimum(ledger.broken))).any():
        middle = (ledger.proved + hopeless_from.minimum(ledger.broken)) // 2
        for rung in middle[waiting].unique().tolist():
            tried = waiting & (middle == rung)
            prove_rung(case, tried, rung)
            hopeless_from[tried & (ledger.proved <= rung)] = rung


def _prove_rung(case: Case, tried: Tensor, rung: int) -> None:
    def remaining() -> Tensor:
        return (tried & (case.ledger.proved <= rung) & (case.ledger.broken > rung)).nonzero()[:, 0]

    for method in case.plan.bounds_methods:
        if method not in REFINEMENTS:
            _bound_while_it_pays(case, remaining(), rung, cast(Method, method))
    if case.plan.claim.certify.method == "auto":
        _enumerate(case, remaining(), rung)


def _bound_while_it_pays(case: Case, points: Tensor, rung: int, method: Method) -> None:
    """Under `auto`, CROWN on a dear net is first tried on the widest margins, and dropped if it proves none of them."""
    plan, size = case.plan, case.plan.points_at_once
    assert plan.graph
    trial = max(_LEAST_TRIAL, int(_TRIAL_MULTIPLICATIONS / multiplications(plan.graph, method)))
    if plan.claim.certify.method != "auto" or method != "crown" or plan.claim.certify.effort == "thorough":
        trial = len(points)
    if trial < len(points):
        points = points[case.goal[points].gaps(case.clean[points]).amin(1).argsort(descending=True, stable=True)]
    for part in points[:trial].split(size):
        _bound(case, part, rung, method)
    if trial < len(points) and not (case.ledger.proved[points] > rung).any():
        message = "CROWN proved none of the points with the widest margins, and skipped the rest; name crown to run it."
        case.ledger.notes.append(Diagnostic(code="proof_limited", level="info", message=message))
        method = "ibp"
    for part in points[trial:].split(size):
        _bound(case, part, rung, method)


def _bound(case: Case, points: Tensor, rung: int, method: Method) -> None:
    if not len(points):
        return
    plan, goal = case.plan, case.goal[points]
    try:
        graph = plan.pipeline.graph(case.x.shape[1:])
    except Unsupported as error:
        case.ledger.notes.append(Diagnostic(code="proof_limited", level="info", message=f"No proof ran: {error}."))
        return
    search = case.search(rung, case.ledger.alive, method)
    region = search.region[points]
    proofs = prove(
        graph,
        region.hull(),
        goal.margin_rows(plan.scorer.classes),
        lambda margins, rows: goal[rows].excluded_by(margins),
        method,
        give_up=plan.claim.certify.method == "auto",
    )
    case.ledger.mark_proved(points[proofs.certified], rung, method)
    case.ledger.slack[points[proofs.certified]] = proofs.slack[proofs.certified]
    if isinstance(region, Box) and case.plan.proofs_may_break:
        # At a certified point too: a witness there would expose a fault in the bounds.
        search.propose(points, region.steepest(-proofs.candidates.float()), method)


def _enumerate(case: Case, points: Tensor, rung: int) -> None:
    scorer, limit = replace(case.plan.scorer, one_by_one=False), MEMBERS_ALLOWED[case.plan.claim.certify.effort]
    search = case.search(rung, case.ledger.alive, "enumeration")
    unchecked = _BATCHES_CHECKED
    for point in points[:, None]:
        region = search.region[point]
        if (members := region.members(limit, scorer.batch)) is None:
            continue
        for states in members:
            copies = point.expand(len(states))
            inputs = search.region[copies].render(states) if isinstance(region, Transform) else states
            goal, scores = case.goal[copies], scorer(inputs)
            met = goal.met(scores)
            if (unchecked := unchecked - 1) >= 0:
                scorer.check_own(inputs, scores, goal, ~met)
            successes = met.nonzero()[:1, 0]
            if len(successes):
                if case.plan.proofs_may_break:
                    search.propose(point, states[successes], "enumeration", inputs[successes])
                break
        else:
            case.ledger.mark_proved(point, rung, "enumeration")
