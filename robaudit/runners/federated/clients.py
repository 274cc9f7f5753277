"""The clients' side of one round: what an honest client sends, and what each attacker sends."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from robaudit.runners.federated.flat import FlatModel
from robaudit.runners.federated.plan import RoundPlan
from robaudit.runners.federated.trigger import Stamp
from robaudit.spec.backdoor import Backdoor, Boost, LayerFlip, Neurotoxin
from robaudit.spec.recipe import Training
from robaudit.training.loop import Diverged, fit
from robaudit.training.rule import Rule


@dataclass(frozen=True)
class Client:
    """One client in one round, starting from the server's model `start`."""

    model: FlatModel
    training: Training
    start: Tensor
    x: Tensor
    y: Tensor
    seed: int

    def honest_update(self) -> Tensor:
        return self.update(Rule(self.model.learner, self.x, self.y, self.training))

    def update(self, rule: Rule) -> Tensor:
        """NaN if the client's training diverges."""
        self.model.load(self.start)
        try:
            fit(rule, self.seed)
        except Diverged:
            return torch.full_like(self.start, math.nan)
        return self.model.vector - self.start


def corrupt_update(client: Client, plan: RoundPlan, backdoor: Backdoor, stamp: Stamp, corrupt_share: float) -> Tensor:
    """`corrupt_share` is the part of this round's training points that corrupt clients hold."""
    attacker, model = plan.attacker, client.model
    base = torch.nonzero(client.y == backdoor.base_class)[:, 0]
    if not len(base):
        return client.honest_update()
    poisoned = base[: math.ceil(backdoor.poison_fraction * len(base) - 1e-9) or 1]
    x, y = client.x.clone(), client.y.clone()
    x[poisoned], y[poisoned] = stamp(x[poisoned]), backdoor.target_class

    if isinstance(attacker, Neurotoxin):
        benign = client.honest_update()[: model.weights]
        free = torch.ones_like(benign).index_fill_(0, benign.abs().topk(int(attacker.share * len(benign))).indices, 0)
        return client.update(_MaskedRule(model, x, y, client.training, free))
    update = client.update(Rule(model.learner, x, y, client.training))
    if isinstance(attacker, Boost):
        # The sign aggregator's rate is a step size, not a share of the update.
        server_lr = 1.0 if plan.aggregate.type == "sign" else plan.server_lr
        update[: model.weights] *= attacker.factor or 1 / (server_lr * corrupt_share)
    if isinstance(attacker, LayerFlip):
        benign = client.honest_update()
        for layer in critical_layers(
            client, benign, update, stamp(client.x[base]), backdoor.target_class, attacker.tau
        ):
            # The robust rate reverses what it disputes. Against any other server the layers are sent as they are.
            benign[layer] = -update[layer] if plan.threshold else update[layer]
        return benign if update.isfinite().all() else update
    return update


def critical_layers(
    client: Client, benign: Tensor, backdoored: Tensor, stamped: Tensor, target: int, tau: float
) -> list[slice]:
    """The fewest tensors, by their importance, that carry the backdoor into the benign model (Zhuang et al. 2024)."""

    def success(update: Tensor, donor: Tensor, layers: list[slice]) -> float:
        client.model.load(client.start + update)
        for layer in layers:
            client.model.vector[layer] = client.start[layer] + donor[layer]
        return (client.model.learner.predict(stamped).argmax(1) == target).float().mean().item()

    # Ties, as before the backdoor is learnt, go to the later tensor: the first layers rarely hold it.
    ranked = sorted(client.model.layers, key=lambda layer: (success(backdoored, benign, [layer]), -layer.start))
    wanted = tau * success(backdoored, benign, [])
    enough = (count for count in range(1, len(ranked)) if success(benign, backdoored, ranked[:count]) >= wanted)
    return ranked[: next(enough, len(ranked))]


class _MaskedRule(Rule):
    """Only the weights where `free` is 1 get a gradient (Neurotoxin; Zhang et al. 2022)."""

    def __init__(self, model: FlatModel, x: Tensor, y: Tensor, training: Training, free: Tensor) -> None:
        super().__init__(model.learner, x, y, training)
        self._masks = [free[layer] for layer in model.layers]

    def gradient(self, x: Tensor, y: Tensor) -> Tensor | None:
        loss = super().gradient(x, y)
        for parameter, mask in zip(self.learner.parameters, self._masks, strict=True):
            if parameter.grad is not None:
                parameter.grad *= mask.view(parameter.shape)
        return loss
