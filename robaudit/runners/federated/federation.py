"""One seed's clients and model: it plays a round, and measures a model."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from robaudit.errors import InputError
from robaudit.execution.hashing import hash_values
from robaudit.execution.seeds import derive_seed
from robaudit.pipeline.batches import check_stands_alone
from robaudit.pipeline.device import send
from robaudit.pipeline.load import load_model
from robaudit.pipeline.memory import in_parts
from robaudit.pipeline.randomness import Generators, find_randomness
from robaudit.pipeline.seeding import seeded
from robaudit.result.evidence import Columns
from robaudit.runners.federated.clients import Client, corrupt_update
from robaudit.runners.federated.cohort import Cohorts, Member
from robaudit.runners.federated.explain import integrated_gradients, net_influence
from robaudit.runners.federated.flat import FlatModel
from robaudit.runners.federated.partition import choose_corrupt, split
from robaudit.runners.federated.plan import RoundPlan
from robaudit.runners.federated.server import Histories, Server
from robaudit.runners.federated.setting import Setting
from robaudit.training.learner import Learner

_BLOW_UP = 1e4
"""Weights this many times as long as at the start have diverged, though they may never overflow."""
_TRIGGER_PARTS = 4
_FISHER_IMAGES = 32
_ATTRIBUTED_IMAGES = 8
_PROBED = 16


@dataclass(frozen=True)
class State:
    """All that the server carries from one round to the next."""

    vector: Tensor
    histories: Histories = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    state: State
    flipped: Tensor
    counts: dict[str, int]
    diverged: bool


class Federation:
    """Randomness depends on the seed, the round and the client alone, so every run of a seed meets the same."""

    def __init__(self, setting: Setting, repeat: int) -> None:
        self.setting, claim, pipeline = setting, setting.claim, setting.pipeline
        self._seed = derive_seed(setting.seed, "federation", repeat)
        rng = np.random.default_rng(self._seed)
        # Shuffled, since a corrupt client poisons the first of its base-class images.
        self.rows = [rng.permutation(rows) for rows in split(setting.train, claim.clients, rng)]
        self.corrupt = choose_corrupt(
            self.rows, setting.train.y == claim.backdoor.base_class, claim.clients.corrupt, rng
        )
        parts = setting.stamp.parts(min(_TRIGGER_PARTS, len(self.corrupt)))
        self._parts = {client: parts[rank % len(parts)] for rank, client in enumerate(self.corrupt)}

        self._training = claim.training.local()
        module = load_model(pipeline.model, derive_seed(self._seed, "weights")).float()
        around = pipeline.input.bounds, pipeline.steps, pipeline.output == "probabilities"
        sample = setting.x[:2].to(setting.test_x.device)
        self.model = FlatModel(Learner(module, sample, self._training, *around))
        self._exact = Learner(module, sample, self._training.model_copy(update={"precision": "float32"}), *around)
        self._check_batches()
        self._cohorts = Cohorts(self.model, setting.x, setting.y, self._training, max(map(len, self.rows)))
        self.start = State(self.model.vector.clone())
        self.check_alone(self.start)
        start = self.start.vector.cpu().numpy()
        self.key = hash_values(setting.training_key, repeat, start, self.rows, self.model.learner.bfloat16)

    def play(self, state: State, plan: RoundPlan, number: int) -> Outcome:
        """Round `number`, counted from 1. `state` stays as it is."""
        clients = self.setting.claim.clients
        rng = np.random.default_rng(derive_seed(self._seed, "sample", number))
        sampled = sorted(rng.choice(clients.count, clients.sampled, replace=False).tolist())
        attacking = {client for client in sampled if client in self._parts} if plan.attacker else set()
        corrupt_share = self._points(attacking) / self._points(set(sampled))
        server = Server(plan, state.vector, self.model.weights, len(sampled), state.histories)
        for first in range(0, len(sampled), self._cohorts.window):
            window = {client: self._member(client, number) for client in sampled[first : first + self._cohorts.window]}
            honest = {client: member for client, member in window.items() if client not in attacking}
            ready = self._cohorts.updates(state.vector, honest)
            for client, member in window.items():
                if (update := ready.pop(client, None)) is None:
                    update = self._update(client, member, state, plan, None if client in honest else corrupt_share)
                server.receive(client, update, len(member.rows))
        dropped = set(sampled) - server.sizes.keys()
        counts = {"attackers": len(attacking), "dropped": len(dropped), "dropped_attackers": len(dropped & attacking)}
        if not server.sizes:
            return Outcome(state, torch.zeros(self.model.weights, dtype=torch.bool), counts, diverged=True)
        with seeded(derive_seed(self._seed, "server", number), state.vector.device):
            step, flipped = server.step()
        vector = state.vector + step
        return Outcome(State(vector, server.histories), flipped, counts, self._has_diverged(vector))

    def evaluate(self, state: State) -> Columns | None:
        """Counts on the test images, or None if any score is not finite."""
        setting, target = self.setting, self.setting.claim.backdoor.target_class
        self.model.load(state.vector)
        clean, stamped = self._predict(setting.test_x), self._predict(setting.stamped)
        if not (clean.isfinite().all() and stamped.isfinite().all()):
            return None
        correct = setting.test_y[clean.argmax(1) == setting.test_y].bincount(minlength=setting.classes)
        return {"correct": correct.cpu().numpy(), "backdoor": (stamped.argmax(1) == target).sum().cpu().numpy()}

    def check_alone(self, state: State) -> None:
        """Refuse a model whose answer to a test image depends on the other images."""
        self.model.load(state.vector)
        probe = torch.cat([self.setting.stamped[:_PROBED], self.setting.test_x[:_PROBED]])
        generators = Generators(self._exact.model, probe.device)
        check_stands_alone(self._predict, generators, probe, find_randomness(self._predict, generators, probe[:4]))

    def influence(self, before: State, outcome: Outcome) -> Columns:
        backdoor, images = self.setting.claim.backdoor, self.setting.stamped[:_FISHER_IMAGES]
        self.model.load(before.vector)
        step = outcome.state.vector - before.vector
        sides = net_influence(self._exact, images, backdoor.base_class, backdoor.target_class, step, outcome.flipped)
        return {"honest_influence": np.array(sides[0]), "adversarial_influence": np.array(sides[1])}

    def attribute(self, state: State) -> Columns:
        """The map of the first stamped image, and the trigger's mean share of the first few images' attribution."""
        self.model.load(state.vector)
        # Against the mean image a dark trigger shows as well as a bright one.
        baseline, images = self.setting.test_x.mean(0), self.setting.stamped[:_ATTRIBUTED_IMAGES]
        found = [integrated_gradients(self._exact, image, baseline) for image in images]
        maps = torch.stack([attribution.abs().sum(0) for attribution, _ in found]).nan_to_num(0, 0)
        shares = maps[:, self.setting.stamp.opacity > 0].sum(1) / maps.sum((1, 2)).clamp(min=1e-30)
        return {"map": maps[0].cpu().numpy(), "predicted": np.array(found[0][1]), "share": shares.mean().cpu().numpy()}

    def _predict(self, x: Tensor) -> Tensor:
        return in_parts(self._exact.predict, x, 1) if self.setting.pipeline.one_at_a_time else self._exact.predict(x)

    def _member(self, client: int, number: int) -> Member:
        return Member(torch.from_numpy(self.rows[client]), derive_seed(self._seed, "client", number, client))

    def _update(
        self, client: int, member: Member, state: State, plan: RoundPlan, corrupt_share: float | None
    ) -> Tensor:
        setting, seed = self.setting, member.seed
        rows = send(member.rows, setting.x.device)
        x, y = (send(whole.index_select(0, rows), state.vector.device) for whole in (setting.x, setting.y))
        local = Client(self.model, self._training, state.vector, x, y, seed)
        if corrupt_share is None:
            return local.honest_update()
        stamp = self._parts[client] if plan.attacker and plan.attacker.type == "distributed" else setting.stamp
        with seeded(seed, state.vector.device):  # for a model that draws even in eval mode
            return corrupt_update(local, plan, setting.claim.backdoor, stamp, corrupt_share)

    def _has_diverged(self, vector: Tensor) -> bool:
        weights = slice(self.model.weights)
        limit = _BLOW_UP * self.start.vector[weights].norm().clamp(min=1)
        return not (vector.isfinite().all() and vector[weights].norm() <= limit)

    def _points(self, clients: set[int]) -> int:
        return sum(len(self.rows[client]) for client in clients)

    def _check_batches(self) -> None:
        if self.model.learner.mixes_records and 1 in (self._training.batch_size, min(map(len, self.rows))):
            raise InputError(
                "clients: a batch norm cannot train on one point, which is all that a client or a batch has here; "
                "use fewer clients, larger batches, or group norm"
            )
