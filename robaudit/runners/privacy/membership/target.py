"""Asks the audited pipeline, and its reference models, about the records."""

from functools import partial
from typing import Any

import numpy as np
import torch

from robaudit.data.dataset import Dataset, check_alike
from robaudit.data.row_keys import row_keys
from robaudit.errors import InputError
from robaudit.execution.seeds import derive_seed
from robaudit.pipeline.decision import INVALID, Decision
from robaudit.pipeline.memory import in_parts, keep_freed_blocks
from robaudit.pipeline.seeding import seeded
from robaudit.result.evidence import Columns, joined
from robaudit.runners.context import Context
from robaudit.runners.points import check_any_batch
from robaudit.runners.privacy.membership.hurry import Hurry, choose_hurry, hurried
from robaudit.runners.privacy.membership.observations import Observations, describe_outputs
from robaudit.runners.privacy.membership.queries import Queries
from robaudit.runners.privacy.membership.records import Pool, make_pool
from robaudit.runners.privacy.membership.references import ask_references
from robaudit.runners.privacy.membership.shadows import recorded_training, shadow_plan, train_shadows
from robaudit.spec.membership import MembershipClaim
from robaudit.spec.recipe import Augment, Training
from robaudit.stats.membership import margin

_NOISE_LEVELS = np.geomspace(0.05, 1.5, 32)
"""In standard deviations of each feature."""


def observe_pipeline(claim: MembershipClaim, context: Context) -> Observations:
    pipeline, seed = context.pipeline, context.spec.seed
    pool, data = _load(claim, context)
    classes = pipeline.check_fits(data.x)
    check_any_batch(pipeline, data)
    plan = shadow_plan(claim, context, data, classes)
    changes, origin = _changes(claim, plan.training if plan else recorded_training(context), data)
    queries = Queries(data, pipeline.bounds, changes, claim.copies, seed, context.device)
    spread = data.x[:: 1 + len(data) // 2000].std(0) if claim.names("label_only") else None
    # An attacker who is limited to labels gets the real ones.
    hurry = None if claim.names("label_only") else choose_hurry(pipeline, queries)

    outputs = joined(context.executor.map(partial(_ask, context, queries, spread, hurry), queries.shards, "queries"))
    if (invalid := np.flatnonzero(outputs.pop("invalid"))).size:
        side = claim.members if pool.member[invalid[0]] else claim.non_members
        raise InputError(
            f"{side.path}: the model returns NaN or infinity for row {data.index[invalid[0]]} or a copy of it "
            f"({len(invalid)} records in all); mend the model or its steps"
        )
    margins = outputs.pop("margins")
    correct: Columns = {name: outputs.pop(name) for name in list(outputs) if name.startswith("label_")}
    facts: dict[str, Any] = {"saved": False, "identified": True, "classes": [str(label) for label in range(classes)]}
    if changes:
        facts["augmentation"] = {"from": origin, "copies": claim.copies, **changes.model_dump(exclude_defaults=True)}
        facts["augmentation"] |= {"convolutions": hurry} if hurry == "bfloat16" else {}
    observed = Observations(pool, data.index, data.y, data.x, outputs, margins, correct, facts=facts)

    models = ask_references(claim, context, queries, classes)
    if plan:
        shadows, facts["failed_shadows"] = train_shadows(plan, context, queries)
        models += shadows
    if models:
        observed.references = np.stack([model["margins"] for model in models], 1)
        observed.seen = np.stack([model["seen"] for model in models], 1)
    return observed


def _load(claim: MembershipClaim, context: Context) -> tuple[Pool, Dataset]:
    sides = [context.load_data(claim.members), context.load_data(claim.non_members)]
    if graph := next((side.source for side in sides if side.edges is not None), None):
        raise InputError(
            f"{graph}: a node cannot be queried without its graph; audit the model's saved outputs instead"
        )
    check_alike(*sides)
    keys = np.concatenate([row_keys(side.x, side.y) for side in sides])
    pool = make_pool(claim, keys, len(sides[0]), context.spec.seed)
    y, index = (np.concatenate([getattr(side, name) for side in sides])[pool.rows] for name in ("y", "index"))
    x, members = np.empty((len(y), *sides[0].x.shape[1:]), np.float32), pool.member.sum()
    # Each side is let go once it is copied, and memory is taken only as it is filled. The default mode would buffer.
    others = pool.rows[members:] - len(sides[0])
    sides.pop(0).x.take(pool.rows[:members], 0, x[:members], "clip")
    sides.pop(0).x.take(others, 0, x[members:], "clip")
    return pool, Dataset(claim.members.path, x, y, index)


def _changes(claim: MembershipClaim, training: Training | None, data: Dataset) -> tuple[Augment | None, str]:
    """How copies are made, and how the attacker came by that."""
    if claim.attacks and set(claim.attacks) <= {"threshold", "learned"}:
        return None, ""
    known, origin = (claim.augment, "the spec") if claim.augment else (training and training.augment, "training")
    if known and known != Augment():
        return known, origin
    if claim.names("augmentation") or (claim.names("label_only") and data.x.ndim == 4):
        if data.x.ndim != 4:
            raise InputError(f"{claim.name}.attacks: `augmentation` needs images (channels, height, width); remove it")
        return Augment(flip=True, crop=min(data.x.shape[2:]) // 8), "a guess"
    return None, ""


@torch.no_grad()
def _ask(context: Context, queries: Queries, spread: np.ndarray | None, hurry: Hurry | None, shard: slice) -> Columns:
    keep_freed_blocks()
    with seeded(derive_seed(queries.seed, "answers", shard.start), context.pipeline.device):  # It may draw at random.
        return _answers(context, queries, spread, hurry, shard)


def _answers(
    context: Context, queries: Queries, spread: np.ndarray | None, hurry: Hurry | None, shard: slice
) -> Columns:
    pipeline = context.pipeline
    labels, decide = queries.data.y[shard], Decision(pipeline.decision, pipeline.reject)
    for_copies, versions = hurried(pipeline, hurry), enumerate(queries.versions(shard))
    scores = torch.stack([in_parts(for_copies if copy else pipeline, x, len(x)) for copy, x in versions], 1).cpu()
    answers = decide(scores.flatten(0, 1)).view(len(labels), -1).numpy()
    invalid, right = (answers == INVALID).any(1), answers == labels[:, None]
    logits = np.where(invalid[:, None, None], 0, scores.numpy())
    columns = describe_outputs(logits[:, 0], labels)
    columns |= {
        "margins": margin(logits, labels[:, None]),
        "invalid": invalid,
        "label_only": right.mean(1) + right[:, 0],
    }
    if queries.changes:  # Copies mislead where training had no such changes.
        columns["label_correct"] = 1.0 * right[:, 0]
    if spread is not None:
        # How much noise the label withstands stands for the distance to the boundary (Choquette-Choo et al. 2021).
        rng, x = np.random.default_rng(derive_seed(queries.seed, "noise", shard.start)), queries.data.x[shard]
        columns["label_noise"] = 1.0 * right[:, 0]
        for level in _NOISE_LEVELS.tolist():
            noisy = torch.from_numpy(x + level * spread * rng.standard_normal(x.shape, np.float32)).to(queries.device)
            noisy = noisy.clamp(*queries.bounds) if queries.bounds else noisy
            stands = decide(in_parts(pipeline, noisy, len(x))).cpu().numpy() == labels
            columns["label_noise"] += stands / len(_NOISE_LEVELS)
    return columns
