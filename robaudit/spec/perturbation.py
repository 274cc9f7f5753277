"""The perturbation sets that a robustness claim may name."""

from fractions import Fraction
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, field_serializer, field_validator, model_validator

from robaudit.spec.base import (
    UNTYPED,
    Count,
    FieldError,
    Flag,
    Index,
    NonNegative,
    Number,
    NumberOrName,
    OneOrMore,
    Positive,
    Strict,
)

MAX_RADII = 1000
Radius = Annotated[NonNegative, Field(lt=1e30)]


def show_number(value: float) -> str:
    """One spelling for each number: a short decimal if there is one, else a fraction such as 8/255."""
    if float(f"{value:.6g}") == value:
        return f"{value:.6g}"
    if round(value * 255) / 255 == value:
        return f"{round(value * 255)}/255"
    fraction = Fraction(value).limit_denominator(1000)
    return str(fraction) if float(fraction) == value else repr(value)


class ImageSet(Strict):
    quantize: Literal["8bit"] | None = None
    """Only real 8-bit images are allowed."""


class NormBall(ImageSet):
    """A ball, cut by `input.range`."""

    norm: Literal["linf", "l2", "l1", "l0"]
    """The ball's norm."""
    eps: Annotated[OneOrMore[Radius], Field(max_length=MAX_RADII)]
    """In the units of `input.range`; for l0, a number of pixels, or of features on other inputs. A list gives a
    curve."""

    @field_validator("norm", mode="before")
    @classmethod
    def _any_case(cls, norm: Any) -> Any:
        return norm.lower() if isinstance(norm, str) else norm

    @field_validator("eps")
    @classmethod
    def _ascending(cls, eps: list[float]) -> list[float]:
        return sorted(set(eps))

    @field_serializer("eps")
    def _single_stays_single(self, eps: list[float]) -> float | list[float]:
        return eps if len(eps) > 1 else eps[0]

    @model_validator(mode="after")
    def _whole_l0(self) -> Self:
        if self.norm == "l0" and any(eps != int(eps) for eps in self.eps):
            raise FieldError("an l0 eps counts the pixels or features that may change; give a whole number", "eps")
        return self


def _square(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value, value)


class PatchSet(ImageSet):
    """Any content in one rectangle, chosen for each input."""

    type: Literal["patch"]
    size: Annotated[tuple[Count, Count], BeforeValidator(_square)]
    """Height and width, or one number for a square."""
    position: tuple[Index, Index] | None = None
    """Row and column of the top left corner. Default: anywhere inside the image."""


class Axis(Strict):
    """One parameter, from -max to max; with `step`, only its multiples."""

    max: Radius
    """The parameter runs from minus this to this. A number alone may stand for `{max: ...}`."""
    step: Positive | None = None
    """Only its multiples are allowed. Default: the whole range."""

    @model_validator(mode="after")
    def _allows_a_change(self) -> Self:
        if self.step and self.step > self.max > 0:
            raise FieldError("is larger than `max`, so nothing may change; make it smaller", "step")
        return self


def _as_axis(value: Any) -> Any:
    return value if isinstance(value, dict | Axis) else {"max": value}


AxisOrMax = Annotated[Axis, BeforeValidator(_as_axis)]


class GeometricSet(ImageSet):
    """A rotation about the image's centre, then a translation, sampled bilinearly."""

    type: Literal["geometric"]
    translate: AxisOrMax | None = None
    """Pixels, along each axis."""
    rotate: AxisOrMax | None = None
    """Degrees."""
    fill: Number | None = None
    """What comes in from outside the image. Default: the lower end of `input.range`."""

    @model_validator(mode="after")
    def _moves(self) -> Self:
        if not (self.translate or self.rotate):
            raise ValueError("allows no change; give `translate`, `rotate` or both")
        return self


class PhotometricSet(ImageSet):
    """`clip((1 + contrast) * (x - pivot) + pivot + brightness)`."""

    type: Literal["photometric"]
    brightness: AxisOrMax | None = None
    """In the units of `input.range`."""
    contrast: AxisOrMax | None = None
    """At most 1."""
    pivot: Number | None = None
    """The value that contrast leaves alone. Default: the middle of `input.range`."""

    @model_validator(mode="after")
    def _changes(self) -> Self:
        if not (self.brightness or self.contrast):
            raise ValueError("allows no change; give `brightness`, `contrast` or both")
        if self.contrast and self.contrast.max > 1:
            raise FieldError("scales by 1 ± this value, so more than 1 would invert the image; use less", "contrast")
        return self


class Feature(Strict):
    """What may happen to some columns. Without a budget, a column with a `range` may take any value in it."""

    columns: OneOrMore[NumberOrName]
    """The names of a table's columns, or positions from 0."""
    eps: Radius | None = None
    """A budget, in the column's own units."""
    relative: Radius | None = None
    """A budget of this share of the clean value's size."""
    direction: Literal["both", "up", "down"] = "both"
    """Which way the value may move."""
    range: tuple[Number, Number] | None = None
    """The least and the greatest value. Without a budget, any value in it is allowed."""
    integer: Flag = False
    """Only whole numbers are allowed."""
    one_hot: Flag = False
    """The columns encode one category, which may become any other."""
    any_category: Flag = False
    """Each of these categorical columns of a table may take any of its categories."""
    immutable: Flag = False
    """The columns stay as they are."""

    @property
    def positions(self) -> list[int]:
        """Once a runner has replaced the names."""
        return [int(column) for column in self.columns]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        budgets = [key for key in ("eps", "relative") if getattr(self, key) is not None]
        if len(budgets) > 1:
            raise FieldError("give either `eps` or `relative`", "relative")
        if (self.immutable or self.one_hot) and (budgets or self.direction != "both"):
            raise ValueError(f"{'immutable' if self.immutable else 'one-hot'} columns take no budget or direction")
        limits = budgets or self.range or self.immutable or self.one_hot
        if self.any_category and (limits or self.integer or self.direction != "both"):
            raise FieldError("stands alone with `columns`; remove the other keys", "any_category")
        if not (limits or self.any_category):
            raise ValueError("does not say how these columns move; give `eps`, `relative`, `range` or `any_category`")
        if self.range and self.range[0] > self.range[1]:
            raise FieldError("the lower end comes first; swap them", "range")
        if self.integer and self.eps and self.eps < 1:
            raise FieldError("is below 1, so an integer column cannot change; raise it, or use `immutable`", "eps")
        if self.one_hot and len(self.columns) < 2:
            raise FieldError("a one-hot group needs two or more columns; for one flag use `integer`", "columns")
        return self


class TabularSet(Strict):
    """Each column moves within its own budget. Columns that are not listed stay as they are."""

    type: Literal["tabular"]
    features: list[Feature] = Field(min_length=1)
    """What may happen to which columns."""

    @model_validator(mode="after")
    def _each_column_once(self) -> Self:
        seen: set[int | str] = set()
        for position, feature in enumerate(self.features):
            for column in feature.columns:
                if column in seen:
                    raise FieldError(f"column {column} is listed twice; keep one", "features", position, "columns")
                seen.add(column)
        if all(feature.immutable for feature in self.features):
            raise FieldError("every column is immutable, so nothing may change; give one a budget", "features")
        return self


def _set_type(value: Any) -> str:
    given = value.get("type") if isinstance(value, dict) else getattr(value, "type", None)
    return UNTYPED if given is None else str(given)


_Single = (
    Annotated[NormBall, Tag(UNTYPED)]
    | Annotated[PatchSet, Tag("patch")]
    | Annotated[GeometricSet, Tag("geometric")]
    | Annotated[PhotometricSet, Tag("photometric")]
    | Annotated[TabularSet, Tag("tabular")]
)
SingleSet = Annotated[_Single, Discriminator(_set_type)]


class UnionSet(Strict):
    """The attacker picks any one of the sets for each input; they are not composed."""

    type: Literal["union"]
    sets: list[SingleSet] = Field(min_length=1)
    """Any sets but unions, each with one eps."""

    @model_validator(mode="after")
    def _single_radii(self) -> Self:
        for position, member in enumerate(self.sets):
            if isinstance(member, NormBall) and len(member.eps) > 1:
                raise FieldError("a member of a union has one eps, not a list", "sets", position, "eps")
        return self


Perturbation = Annotated[_Single | Annotated[UnionSet, Tag("union")], Discriminator(_set_type)]
