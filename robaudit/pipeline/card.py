"""What a model's own files say of it, beside its weights."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from robaudit.result.findings import Diagnostic
from robaudit.spec.steps import Normalize, Step


@dataclass(frozen=True)
class Card:
    classes: tuple[str, ...] = ()
    """The names of its classes, in order."""
    prepare: tuple[Step, ...] = ()
    """How its library brings an image to size."""
    normalize: Normalize | None = None
    """Of pixels in [0, 1]."""
    unknown_preprocessing: str = ""
    """Why the last two are not given, although the model has them."""
    origin: dict[str, Any] = field(default_factory=dict)
    notes: tuple[Diagnostic, ...] = ()
    features: tuple[str, ...] = ()
    """The names of the columns in the row that it takes."""


def card_of(model: nn.Module) -> Card:
    card = getattr(model, "robaudit_card", None)
    return card if isinstance(card, Card) else Card()


def with_card(model: nn.Module, card: Card) -> nn.Module:
    vars(model)["robaudit_card"] = card
    return model
