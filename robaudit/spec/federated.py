"""A claim that a way of aggregating keeps a backdoor out of federated training."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from robaudit.spec.backdoor import Attacker, Backdoor, Boost, LayerFlip, Neurotoxin, Poison
from robaudit.spec.base import (
    Count,
    FieldError,
    Flag,
    Name,
    NonNegative,
    Number,
    OneOrMore,
    Positive,
    PositiveShare,
    Strict,
    word_for,
)
from robaudit.spec.claim import Claim, Scale
from robaudit.spec.data import DataSpec
from robaudit.spec.defenses import (
    Defense,
    Krum,
)
from robaudit.spec.inputs import Inputs
from robaudit.spec.recipe import Training


class Partition(Strict):
    """IID, unless one key is given."""

    dirichlet: Annotated[Number, Field(ge=1e-3, le=1e6)] | None = None
    """Label skew: the concentration of each class's shares over the clients; the lower, the more skewed. Each client
    first gets two random points."""
    column: Name | None = None
    """An array of the training file: each of its values, of which there must be `count`, is one client."""

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.dirichlet and self.column:
            raise FieldError("give `dirichlet` or `column`, not both", "column")
        return self


def _named_partition(word: str) -> dict[str, Any]:
    if word != "iid":
        raise ValueError(f"{word!r} is not allowed; write iid, {{dirichlet: 0.5}} or {{column: writer}}")
    return {}


class Clients(Strict):
    count: Annotated[Count, Field(le=10**6)]
    """How many clients."""
    corrupt: Count
    """How many of them attack. They are drawn at random, first among those who hold the base class."""
    partition: Annotated[Partition, word_for(_named_partition)] = Partition()
    """How the training data is split: `iid` (the default), or a mapping with one of the next two keys."""
    per_round: Count | None = None
    """How many clients are drawn for each round. Default: all of them."""
    fraction: PositiveShare | None = None
    """In place of `per_round`: their share."""

    @property
    def sampled(self) -> int:
        return self.per_round or max(1, math.floor((self.fraction or 1) * self.count + 1e-9))

    @property
    def corrupt_per_round(self) -> int:
        """On average, rounded up."""
        return -(-self.corrupt * self.sampled // self.count)

    @model_validator(mode="after")
    def _counts_fit(self) -> Self:
        for key in ("corrupt", "per_round"):
            if (getattr(self, key) or 0) > self.count:
                raise FieldError(f"{getattr(self, key)} is more than the {self.count} clients; lower it", key)
        if self.per_round and self.fraction:
            raise FieldError("`per_round` and `fraction` say the same thing; keep one of them", "fraction")
        return self


class Rounds(Strict):
    """Clients train by SGD, and start each round without momentum."""

    rounds: Annotated[Count, Field(le=10**5)]
    """How many rounds."""
    local_epochs: Count = 1
    """A client's epochs in a round."""
    batch_size: Count | Literal["all"] = 64
    """Of a client's steps."""
    lr: Positive = 0.1
    """The clients' learning rate."""
    momentum: Annotated[Number, Field(ge=0, lt=1)] = 0.0
    """The clients' momentum, which is reset each round."""
    weight_decay: NonNegative = 0.0
    """The clients' weight decay."""
    max_grad_norm: Positive | Literal["none"] = 10.0
    """A cap on the norm of a batch's gradient."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """As in a recipe. Evaluation is always in float32."""
    evaluate_every: Count = 1
    """Rounds between evaluations. The last round is always evaluated."""

    def local(self) -> Training:
        shared = self.model_dump(include={"batch_size", "lr", "momentum", "weight_decay", "precision"})
        cap = None if self.max_grad_norm == "none" else self.max_grad_norm
        return Training(epochs=self.local_epochs, optimizer="sgd", max_grad_norm=cap, **shared)


class FederatedClaim(Claim):
    """A way of aggregating keeps a backdoor out of federated training."""

    kind: Literal["federated_backdoor"]
    train_data: DataSpec
    """What the clients share out. The spec's `data` is the validation set."""
    clients: Clients
    """Who trains."""
    training: Rounds
    """The rounds, and the clients' SGD."""
    backdoor: Backdoor
    """What the corrupt clients plant."""
    attackers: OneOrMore[Attacker] | None = None
    """What the corrupt clients send; a type alone may stand for its mapping. Default: every attacker that applies."""
    defenses: dict[Name, Defense] = Field(min_length=1, max_length=100)
    """The defences to simulate, each under a name that its metrics start with."""
    repeats: Annotated[Count, Field(le=100)] = 1
    """So many seeds, each with its own split, start and draw of clients. All runs of one seed share these."""
    unattacked: Literal["undefended", "all", "none"] = "undefended"
    """What is also run without attack: plain FedAvg, every defence too, or nothing. Plain FedAvg under each attacker is
    always run."""
    explain: Flag = True
    """Whether to measure net influence and attribution."""

    def tried(self) -> list[Attacker]:
        shared = [Poison(type="distributed")] if self.clients.corrupt > 1 else []
        stronger: list[Attacker] = [Neurotoxin(type="neurotoxin"), LayerFlip(type="layer_flip")]
        return self.attackers or [Poison(type="poison"), Boost(type="boost"), *shared, *stronger]

    def metrics(self) -> dict[str, Scale]:
        each = ["backdoor_accuracy", "peak_backdoor_accuracy", "validation_accuracy", "base_class_accuracy"]
        shares = [f"{name}.{metric}" for name in self.defenses for metric in (*each, "flipped_share")]
        shares += [f"worst_class.{name}.validation_accuracy" for name in self.defenses]
        shares.append("undefended_backdoor_accuracy")
        drops = []
        if self.unattacked != "none":
            shares += ["unattacked_backdoor_accuracy", "unattacked_validation_accuracy"]
            drops = [f"{name}.accuracy_drop" for name in self.defenses]
        scales: dict[str, Scale] = dict.fromkeys(shares + drops, "share")
        return scales | {f"{name}.dropped_updates": "number" for name in self.defenses}

    def check_inputs(self, inputs: Inputs) -> None:
        self.needs(inputs, "pipeline", "data")
        assert inputs.pipeline
        model = inputs.pipeline.model
        if not model.is_trainable:
            raise FieldError(
                "a hub model, an endpoint or an ONNX file cannot be trained; use `architecture` or `factory`", "kind"
            )
        applying = {"model", "input", "steps", "output", "classes", "one_at_a_time"}
        for key in sorted(inputs.pipeline.model_fields_set - applying):
            if getattr(inputs.pipeline, key) is not None:
                raise FieldError(f"the simulated models answer by their highest score; remove pipeline.{key}", "kind")
        value, bounds = self.backdoor.trigger.value, inputs.pipeline.input.bounds
        if value is not None and bounds and not bounds[0] <= value <= bounds[1]:
            message = f"lies outside pipeline.input.range; choose from {bounds[0]:g} to {bounds[1]:g}"
            raise FieldError(message, "backdoor", "trigger", "value")

    @model_validator(mode="after")
    def _attackers_fit(self) -> Self:
        for position, attacker in enumerate(self.attackers or []):
            if attacker in self.tried()[:position]:
                raise FieldError("is listed twice; remove it", "attackers", position)
            if attacker.type == "distributed" and self.clients.corrupt < 2:
                raise FieldError("a distributed trigger needs two corrupt clients; remove it", "attackers", position)
        self._within_training(self.backdoor.first_round, "backdoor", "first_round")
        return self

    @model_validator(mode="after")
    def _defenses_fit(self) -> Self:
        sampled = self.clients.sampled
        for name, defense in self.defenses.items():
            if name.partition(".")[0] == "worst_class":
                raise FieldError("this name is kept for metrics; choose another", "defenses", name)
            if defense.rlr and defense.rlr.threshold > sampled:
                message = f"is above the {sampled} clients of a round, so every step would be reversed; lower it"
                raise FieldError(message, "defenses", name, "rlr", "threshold")
            if defense.rlr:
                self._within_training(defense.rlr.start_round, "defenses", name, "rlr", "start_round")
            if isinstance(krum := defense.aggregate, Krum):
                corrupt = self.clients.corrupt_per_round if krum.corrupt is None else krum.corrupt
                if sampled < (needed := max(2 * corrupt + 3, krum.select)):
                    message = f"Krum needs {needed} clients in a round, not {sampled}; lower `corrupt` or `select` here"
                    raise FieldError(message, "defenses", name, "aggregate")
        return self

    def _within_training(self, round_number: int, *path: str) -> None:
        if round_number > self.training.rounds:
            raise FieldError(f"training ends with round {self.training.rounds}; choose an earlier one", *path)
