"""A pipeline's scores on its data, in the form of saved predictions."""

from functools import partial

import numpy as np
import torch

from robaudit.data.dataset import Dataset
from robaudit.data.predictions import Predictions
from robaudit.errors import InputError
from robaudit.execution.seeds import derive_seed
from robaudit.pipeline.decision import Decision
from robaudit.pipeline.memory import in_parts
from robaudit.pipeline.seeding import seeded
from robaudit.runners.context import Context
from robaudit.runners.points import check_any_batch
from robaudit.spec.data import DataSpec
from robaudit.spec.pipeline import DecisionSpec
from robaudit.stats.calibration.scores import Scores, softmax

_SHARD, _BATCH, _BATCH_VALUES = 1024, 128, 1 << 22


def predict(context: Context, spec: DataSpec) -> tuple[Predictions, np.ndarray]:
    """The predictions, and the inputs that they are for."""
    data = context.load_data(spec)
    check_any_batch(context.pipeline, data)
    size = _SHARD if data.edges is None else len(data)
    shards = context.executor.map(partial(_scores, context, data, size), range(0, len(data), size), "scores")
    logits = np.concatenate(shards)
    if (invalid := np.flatnonzero(~np.isfinite(logits.max(axis=1)))).size:
        raise InputError(
            f"{data.source}: on row {data.index[invalid[0]]} the pipeline gives NaN or infinity ({invalid.size:,} such "
            "rows), which is no probability; mend the model"
        )
    scores = Scores(softmax(logits), False) if np.isinf(logits.min()) else Scores(logits, True)
    classes = [str(number) for number in range(scores.classes)]
    return Predictions(data.source, scores, data.y, classes, data.index, data.columns, data.edges, data.array), data.x


def answers(decision: DecisionSpec, probabilities: np.ndarray) -> np.ndarray:
    return Decision(decision)(torch.from_numpy(probabilities).log()).numpy()


def _scores(context: Context, data: Dataset, size: int, start: int) -> np.ndarray:
    pipeline, x = context.pipeline, torch.from_numpy(data.x[start : start + size])
    seed = derive_seed(context.spec.seed, "scores", start)  # A model may have random layers.
    with torch.no_grad(), seeded(seed, pipeline.device):
        if data.edges is not None:
            return pipeline(x.to(pipeline.device), torch.as_tensor(data.edges, device=pipeline.device)).cpu().numpy()
        batch = min(_BATCH, _BATCH_VALUES // x[0].numel())
        return in_parts(lambda part: pipeline(part.to(pipeline.device, non_blocking=True)), x, batch).cpu().numpy()
