"""All the work on a robustness claim: choose the population, cut it into shards, and gather their evidence."""

import math
from dataclasses import replace

import numpy as np
import torch

from robaudit.execution.cost import do_not_keep
from robaudit.execution.executor import single_threaded
from robaudit.execution.functions import load_function
from robaudit.execution.seeds import derive_seed
from robaudit.execution.stopping import seconds_left
from robaudit.pipeline.randomness import Generators
from robaudit.result.evidence import Columns, Evidence, joined
from robaudit.runners.context import Context
from robaudit.runners.robustness import fit
from robaudit.runners.robustness.attacker import equip_attacker
from robaudit.runners.robustness.carried_over import witnesses_for
from robaudit.runners.robustness.examples import examples
from robaudit.runners.robustness.named_columns import with_positions, witness_rows
from robaudit.runners.robustness.plan import Plan
from robaudit.runners.robustness.proofs import choose_bounds
from robaudit.runners.robustness.sampled.sampling import choose_sampling, refusing_draws
from robaudit.runners.robustness.scoring import Scorer, batch_size, table_scorer
from robaudit.runners.robustness.shard import Shard, ShardResult
from robaudit.runners.robustness.shards import ShardWork, run_shards
from robaudit.runners.robustness.side_effects import side_facts
from robaudit.spec.data import DataSpec
from robaudit.spec.perturbation import TabularSet
from robaudit.spec.robustness import RobustnessClaim

_SKIPPED = "--gate skipped them, since no check needs them"
_DOUBTED_SHARE, _LEAST_DOUBTED = 0.02, 2
"""Proofs find witnesses too. They are skipped only if the verdict would survive the loss of so many of the points."""
_MAX_SHARD = 512
_SHARD_ELEMENTS = 1 << 21


def measure(claim: RobustnessClaim, context: Context) -> Evidence:
    gate = context.gate
    evidence = _measure(set_up(claim, context, gate is not None and not gate.needs_proofs))
    if gate and evidence.facts["proof_limit"] == _SKIPPED:
        do_not_keep()
        # A narrow verdict needs the proofs after all, and so does one that is open since no attack can be trusted.
        may_help = gate.settled(evidence) or evidence.tables["points"]["unresolved"].any()
        if may_help and not evidence.facts["cut_short"] and not gate.settled(_doubted(evidence)):
            return _measure(set_up(claim, context, False))
    return evidence


def _doubted(evidence: Evidence) -> Evidence:
    """Without proofs: the same, with some more of the points that stand at the most radii counting both ways."""
    if evidence.facts["proof_limit"] != _SKIPPED:
        return evidence
    points = evidence.tables["points"]
    trusted = np.flatnonzero(np.isin(points["status"], ("broken", "undecided")) & (points["unresolved"] == 0))
    firmness = points["broken_eps"] if "broken_eps" in points else points["status"] == "undecided"
    count = max(_LEAST_DOUBTED, math.ceil(_DOUBTED_SHARE * len(points["status"])))
    unresolved = points["unresolved"].copy()
    unresolved[trusted[np.argsort(firmness[trusted], kind="stable")[-count:]]] = 1
    return replace(evidence, tables={"points": points | {"unresolved": unresolved}})


def set_up(claim: RobustnessClaim, context: Context, skip_proofs: bool) -> ShardWork:
    # Even a probe of a random model would move the caller's generators.
    generators = Generators(context.pipeline.model, context.pipeline.device)
    with single_threaded(), generators.seeded(context.spec.seed):
        return _set_up(claim, context, skip_proofs, generators)


def _set_up(claim: RobustnessClaim, context: Context, skip_proofs: bool, generators: Generators) -> ShardWork:
    pipeline, data = context.pipeline, context.data
    if claim.where:
        data = data.where(claim.where)
    asked, claim = claim, with_positions(claim, data)
    probe = torch.from_numpy(data.probe(2 if data.has_large_inputs else 4)).to(pipeline.device)
    classes, on_table = pipeline.check_fits(probe), all(isinstance(one, TabularSet) for one in claim.sets)
    scorer = (
        table_scorer(pipeline, classes, probe) if on_table else Scorer(pipeline, classes, batch_size(pipeline, probe))
    )
    fit.check_sets(claim, data, pipeline.bounds)
    targets = fit.targets_of(claim, data, scorer.classes)
    sampling = choose_sampling(claim, pipeline, generators, scorer, probe, len(data))

    graph, methods, proof_limit = (
        (None, (), sampling.proof_limit) if sampling else choose_bounds(claim.certify, pipeline, data.x.shape[1:])
    )
    if skip_proofs and methods not in ((), ("linear",)):  # The exact method is also the best attack.
        graph, methods, proof_limit = None, (), _SKIPPED
    own_attack = load_function(claim.attack.function) if claim.attack.function else None
    judging = replace(scorer, counts_draws=True) if sampling else refusing_draws(claim, generators, scorer)
    judging = replace(judging, one_by_one=claim.access.level != "white_box" and not sampling)
    seed, attacker = derive_seed(context.spec.seed, claim.name), equip_attacker(claim, context, scorer, probe)
    plan = Plan(claim, pipeline, judging, seed, graph, methods, own_attack, attacker)
    size = max(8, min(_MAX_SHARD, _SHARD_ELEMENTS // probe[0].numel()))
    cuts = [slice(start, start + size) for start in range(0, len(data), size)]
    shards = [Shard(number, data[cut], None if targets is None else targets[cut]) for number, cut in enumerate(cuts)]
    known = context.tried_first.get(claim.name)
    shards = [replace(shard, tried_first=witnesses_for(claim, known, shard.data.index, data.x)) for shard in shards]

    facts = {
        "pipeline": pipeline.describe(),
        "shape": list(data.x.shape[1:]),
        "classes": scorer.classes,
        "data": data.source.name,
        "selection": context.spec.data and _selection(context.spec.data),
        "bounds_methods": list(methods),
        "proof_limit": proof_limit,
        "sampling": sampling and sampling.facts(),
        "attacker": attacker and attacker.facts(),
        **side_facts(pipeline, scorer, data),
    }
    notes = [*pipeline.card.notes, *fit.range_warning(data, pipeline.bounds), *fit.eps_warning(claim, pipeline.bounds)]
    notes += sampling.notes if sampling else ()
    recipe = set_up, (asked, context, skip_proofs)
    return ShardWork(context, plan, sampling, generators, data, shards, facts, notes, recipe)


def _selection(spec: DataSpec) -> dict[str, object]:
    return spec.model_dump(include={"limit", "sample", "stratify"}) | {"indices": spec.indices and spec.indices.name}


def _measure(work: ShardWork) -> Evidence:
    gate = work.context.gate
    is_enough = (lambda so_far: gate.settled(_doubted(_evidence(work, so_far, {})))) if gate else None
    with work.generators.seeded(work.context.spec.seed):
        results = run_shards(work, is_enough)
    arrays = {"witnesses": joined([result.witnesses for result in results])}
    if work.context.spec.data and work.context.spec.data.public:
        arrays["examples"] = examples(work.data, arrays["witnesses"])
    evidence, data = _evidence(work, results, arrays), work.data
    if data.layout:
        evidence.tables["witness_rows"] = witness_rows(data, arrays["witnesses"])
    if data.source.is_dir():  # Apart from the points, which are shared even where the data is private.
        evidence.tables["files"] = {"index": data.index, "file": data.columns["file"]}
    return evidence


def _evidence(work: ShardWork, results: list[ShardResult], arrays: dict[str, Columns]) -> Evidence:
    notes = work.notes + [note for result in results for note in result.notes]
    cause = "by the time limit" if seconds_left() == 0 else "by --gate, since the verdict could no longer change"
    facts = work.facts | {
        "cut_short": None if all(result.finished for result in results) else cause,
        "notes": list({note.message: note.model_dump() for note in notes}.values()),
    }
    return Evidence(tables={"points": joined([result.points for result in results])}, arrays=arrays, facts=facts)
