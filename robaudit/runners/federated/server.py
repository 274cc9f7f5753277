"""The server's side of one round: it takes updates one at a time, and gives one step."""

import torch
from torch import Tensor

from robaudit.runners.federated import aggregators
from robaudit.runners.federated.plan import RoundPlan
from robaudit.spec.defenses import Krum, OwnAggregator, TrimmedMean

STREAMING = ("fedavg", "sign")
"""These keep a weighted sum and a vote, whatever the number of clients; so do clipping and the robust rate."""

Histories = dict[int, Tensor]
"""For FoolsGold: the sum of each client's updates so far."""


class Server:
    """Of an update, the first `weights` numbers are defended. The rest are statistics, which are only averaged."""

    def __init__(self, plan: RoundPlan, model: Tensor, weights: int, clients: int, histories: Histories) -> None:
        self._plan, self._weights = plan, weights
        self.histories = dict(histories)
        self.sizes: dict[int, int] = {}
        """Of the clients whose update was accepted."""
        self._sum, self._votes = torch.zeros_like(model), model.new_zeros(weights)
        self._rows = model.new_empty(0 if plan.aggregate.type in STREAMING else clients, weights)

    def receive(self, client: int, update: Tensor, size: int) -> bool:
        """Takes the update over. Returns False, and ignores it, if it is not finite."""
        if not all(end.isfinite() for end in update.aminmax()):
            return False
        plan, moves = self._plan, update[: self._weights]
        if plan.clip:
            moves.mul_((plan.clip.norm / torch.linalg.vector_norm(moves, dtype=torch.float64)).clamp(max=1))
        if plan.threshold or plan.aggregate.type == "sign":
            self._votes += moves.sign()
        if len(self._rows):
            self._rows[len(self.sizes)] = moves
        if plan.aggregate.type == "foolsgold":
            self.histories[client] = moves + self.histories.get(client, 0)
        self._sum.add_(update, alpha=size)
        self.sizes[client] = size
        return True

    def step(self) -> tuple[Tensor, Tensor]:
        """What to add to the model, and which weights were flipped. Noise comes from torch's global generator."""
        plan, step = self._plan, self._sum / sum(self.sizes.values())
        moves = self._aggregate(step[: self._weights])
        if plan.clip and plan.clip.noise:
            moves = moves + torch.randn_like(moves) * (plan.clip.noise * plan.clip.norm)
        flipped = self._votes.abs() < plan.threshold
        step[: self._weights] = moves * (1 - 2 * flipped.to(moves)) * plan.server_lr
        return step, flipped

    def _aggregate(self, mean: Tensor) -> Tensor:
        aggregator, updates = self._plan.aggregate, self._rows[: len(self.sizes)]
        sizes = mean.new_tensor(list(self.sizes.values()))
        if isinstance(aggregator, TrimmedMean):
            return aggregators.trimmed_mean(updates, aggregator.share)
        if isinstance(aggregator, Krum):
            return aggregators.krum(updates, sizes, aggregator.corrupt or 0, aggregator.select)
        if isinstance(aggregator, OwnAggregator):
            return aggregators.own_aggregate(aggregator.function, updates, sizes)
        if aggregator.type == "median":
            return aggregators.median(updates)
        if aggregator.type == "foolsgold":
            rates = aggregators.foolsgold_rates(torch.stack([self.histories[client] for client in self.sizes]))
            return aggregators.weighted_mean(updates, rates)
        return self._votes.sign() if aggregator.type == "sign" else mean
