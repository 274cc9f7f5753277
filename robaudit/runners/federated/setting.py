"""What all runs of a claim share: the checked data and the trigger."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from robaudit.data.dataset import Dataset, check_alike
from robaudit.data.row_keys import row_keys
from robaudit.errors import InputError
from robaudit.execution.functions import hash_function
from robaudit.execution.hashing import hash_values
from robaudit.pipeline.memory import stored
from robaudit.runners.context import Context
from robaudit.runners.federated.trigger import Stamp, make_stamp
from robaudit.spec.federated import FederatedClaim
from robaudit.spec.pipeline import PipelineSpec

_CHANCE_REPEATS = 0.01
"""Public data sets repeat a few training images in their test set."""


@dataclass(frozen=True)
class Setting:
    claim: FederatedClaim
    pipeline: PipelineSpec
    seed: int
    train: Dataset
    x: Tensor
    """On the host, as y is, if it would crowd the GPU."""
    y: Tensor
    test_x: Tensor
    test_y: Tensor
    classes: int
    stamp: Stamp
    stamped: Tensor
    """Every base-class test image, with the trigger."""
    training_key: str
    """Of all that decides the weights after a round, apart from the seed's start and the rounds' plans."""
    test_key: str


def load_setting(claim: FederatedClaim, context: Context) -> Setting:
    pipeline, device, backdoor = context.spec.pipeline, context.device, claim.backdoor
    assert pipeline
    test, train = context.data.loaded(), context.load_data(claim.train_data)
    classes = context.pipeline.check_fits(test.x)
    _check_data(claim, train, test, classes)
    bounds = pipeline.input.bounds or (float(train.x.min()), float(train.x.max()))
    stamp = make_stamp(backdoor.trigger, train.x.shape[1:], bounds, device)
    test_x, test_y = (torch.from_numpy(array).to(device) for array in (test.x, test.y))
    base = test_x[test_y == backdoor.base_class]
    if torch.equal(stamped := stamp(base), base):
        raise InputError("backdoor.trigger: changes no base-class test image; move it, or give it another `value`")
    training_key = hash_values(
        [torch.__version__, np.__version__, device, context.spec.seed],
        [context.pipeline.fingerprint, pipeline.model.factory and hash_function(pipeline.model.factory)],
        [train.x, train.y, claim.clients, claim.training.local()],
        [backdoor.base_class, backdoor.target_class, backdoor.poison_fraction],
        [stamp.pattern.cpu().numpy(), stamp.opacity.cpu().numpy()],
    )
    tensors = *stored(train.x, train.y, device), test_x, test_y
    keys = training_key, hash_values(test.x, test.y)
    return Setting(claim, pipeline, context.spec.seed, train, *tensors, classes, stamp, stamped, *keys)


def _check_data(claim: FederatedClaim, train: Dataset, test: Dataset, classes: int) -> None:
    if train.x.ndim != 4:
        raise InputError(
            f"{train.source}: its points have shape {train.x.shape[1:]}, but a trigger is stamped on images; "
            "save x as (points, channels, height, width)"
        )
    check_alike(train, test)
    if (seen := np.isin(row_keys(test.x, test.y), row_keys(train.x, train.y))).mean() > _CHANCE_REPEATS:
        raise InputError(
            f"{test.source}: {seen.sum()} of its {len(test)} images, such as row {test.index[seen][0]}, are also in "
            "`train_data`, which would flatter validation accuracy; give `data` images that no client trains on"
        )
    for key in ("base_class", "target_class"):
        if (label := getattr(claim.backdoor, key)) >= classes:
            raise InputError(f"backdoor.{key}: there is no class {label}; the model has the classes 0 to {classes - 1}")
    for data, need in ((test, "to measure the backdoor on"), (train, "to poison")):
        if not (data.y == claim.backdoor.base_class).any():
            raise InputError(
                f"backdoor.base_class: the points taken from {data.source} hold no image of class "
                f"{claim.backdoor.base_class} {need}; choose another class, or take more points"
            )
