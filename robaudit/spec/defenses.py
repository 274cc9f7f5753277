"""How the server of federated training turns the clients' updates into its step."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from robaudit.spec.base import (
    Count,
    FunctionRef,
    Index,
    NonNegative,
    Number,
    OpenShare,
    Positive,
    Strict,
    word_for,
)


class PlainAggregator(Strict):
    """The aggregators without settings."""

    type: Literal["fedavg", "median", "sign", "foolsgold"]


class TrimmedMean(Strict):
    """For each weight, the mean without the extremes."""

    type: Literal["trimmed_mean"]
    share: Annotated[Number, Field(ge=0, lt=0.5)] = 0.2
    """The share of the clients that is cut from each end."""


class Krum(Strict):
    """The update nearest to its neighbours."""

    type: Literal["krum"]
    corrupt: Index | None = None
    """How many corrupt clients the server reckons with. Default: the mean number in a round, rounded up."""
    select: Count = 1
    """How many of the best updates are averaged. Above 1, this is Multi-Krum."""


class OwnAggregator(Strict):
    """Your own aggregator. `aggregate: file.py:function` is short for it."""

    type: Literal["function"]
    function: FunctionRef
    """Takes the updates (clients, weights) and the clients' sizes, and returns one update."""


Aggregator = Annotated[
    PlainAggregator | TrimmedMean | Krum | OwnAggregator,
    Field(discriminator="type"),
    word_for(lambda word: {"type": "function", "function": word} if ":" in word else {"type": word}),
]


class Clip(Strict):
    norm: Positive
    """The L2 norm to which the server shortens each update."""
    noise: NonNegative = 0.0
    """Gaussian noise of this times `norm` is added to the aggregate."""


class Plateau(Strict):
    """So many evaluations in a row have not beaten the best validation accuracy before them by `gain`."""

    patience: Count = 3
    """So many evaluations in a row must fail to gain."""
    gain: OpenShare = 0.005
    """By how much an evaluation must beat the best validation accuracy before it."""


class RobustRate(Strict):
    """Where the clients' signs sum to less than `threshold`, the server steps the other way."""

    threshold: Index
    """Where the clients' signs sum to less than this in absolute value, the step is reversed."""
    start_round: Count = 1
    """The first round in which it may be on."""
    plateau: Annotated[
        Plateau | None, BeforeValidator(lambda value: {} if value is True else None if value is False else value)
    ] = None
    """Start only once validation accuracy has levelled off; `true` takes the defaults."""


class Defense(Strict):
    aggregate: Aggregator = PlainAggregator(type="fedavg")
    """The server's step; a type alone may stand for its mapping. Default: `fedavg`."""
    clip: Clip | None = None
    """Clip each update before aggregating."""
    rlr: RobustRate | None = None
    """The robust learning rate."""
    server_lr: Positive | None = None
    """Scales the server's step. Default: 1, or 0.001 for sign."""
