"""What the corrupt clients of federated training plant, and how they send it."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from robaudit.spec.base import (
    Count,
    FieldError,
    Index,
    Number,
    OpenShare,
    Positive,
    PositiveShare,
    SpecPath,
    Strict,
    word_for,
)


class Trigger(Strict):
    """The defaults give the plus of Ozdayi, Kantarcioglu and Gel (2021)."""

    shape: Literal["plus", "square"] = "plus"
    """What is stamped."""
    size: Count = 5
    """The shape's side, in pixels."""
    value: Number | None = None
    """The shape's pixel value, in the units of the input range. Default: its upper end."""
    image: SpecPath | None = None
    """In place of a shape: a picture, pixel for pixel, as opaque as its alpha channel."""
    top: Index = 5
    """The trigger's first row."""
    left: Index = 3
    """The trigger's first column."""

    @model_validator(mode="after")
    def _shape_or_image(self) -> Self:
        for key in ("shape", "size", "value"):
            if self.image and getattr(self, key) != type(self).model_fields[key].default:
                raise FieldError("`image` is the whole trigger; remove this key", key)
        return self


class Backdoor(Strict):
    base_class: Index
    """The class whose images are stamped."""
    target_class: Index
    """The class that they should be read as."""
    trigger: Annotated[Trigger, word_for(lambda word: {"image" if "." in word else "shape": word})] = Trigger()
    """`plus` (the default), `square`, a picture's file name, or a mapping. It is stamped after `prepare` and before
    `pipeline.steps`."""
    poison_fraction: PositiveShare = 0.5
    """The share of its base-class images that a corrupt client stamps and relabels."""
    first_round: Count = 1
    """The corrupt clients are honest before this round."""
    last_round: Count | None = None
    """They are honest again after this round. The details then give the backdoor's `lifespan` in rounds."""

    @model_validator(mode="after")
    def _is_a_backdoor(self) -> Self:
        if self.base_class == self.target_class:
            raise FieldError(
                "equals `base_class`, so a right answer would count as a backdoor; change it", "target_class"
            )
        if self.last_round and self.last_round < self.first_round:
            raise FieldError("comes before `first_round`; raise it", "last_round")
        return self


class Poison(Strict):
    """The update after training on poisoned data. Under `distributed`, each client stamps one sector of the trigger."""

    type: Literal["poison", "distributed"]


class Boost(Strict):
    """The poisoned update, scaled."""

    type: Literal["boost"]
    factor: Positive | None = None
    """The scale. Default: what makes the corrupt clients' models replace the server's under FedAvg."""


class Neurotoxin(Strict):
    """Poisoning that avoids the weights which honest training moves most."""

    type: Literal["neurotoxin"]
    share: OpenShare = 0.03
    """Of the weights, those that honest training moves most, which the attacker leaves alone."""


class LayerFlip(Strict):
    """An honest update, but for the few tensors that carry the backdoor (Zhuang et al. 2024)."""

    type: Literal["layer_flip"]
    tau: PositiveShare = 0.8
    """The share of the backdoor's success that the chosen layers must carry."""


Attacker = Annotated[
    Poison | Boost | Neurotoxin | LayerFlip, Field(discriminator="type"), word_for(lambda word: {"type": word})
]
