"""The strict base model and the value types that every part of a spec shares."""

import difflib
import re
from collections.abc import Callable, Iterable
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    ValidationInfo,
    model_validator,
)
from pydantic_core import ErrorDetails

_LONGEST_WORD = 200
"""Of a number or a misspelt key. Matching longer text takes time that grows with its square."""
_DECIMAL = r"[-+]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?"
NUMBER = re.compile(rf"\s*({_DECIMAL})\s*(?:/\s*({_DECIMAL})\s*)?")
UNTYPED = "(norm)"
"""The tag, in a union of sets, of the one that has no `type`."""


class Strict(BaseModel):
    """Refuses unknown keys, NaN and infinity. Schemas are built on first use, which keeps start-up short."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _note_owner(cls, data: Any, info: ValidationInfo) -> Any:
        # pydantic's error for an unknown key does not say which model refused it, and so which keys were possible.
        if isinstance(data, dict) and "owners" in (info.context or {}):
            info.context["owners"].update({(key, id(data[key])): cls for key in data if key not in cls.model_fields})  # type: ignore[index]
        return data


class Numeral(float):
    """A number that remembers how it was written, since `1.10` or `2024/10` may be meant as a name."""

    text: str


class FieldError(ValueError):
    """Raised by a model's validator to blame one key below the model, so that the message gets that key's line."""

    def __init__(self, message: str, *path: str | int) -> None:
        super().__init__(message)
        self.path = path


def parse_number(value: Any) -> Any:
    """Read `8/255` and `1e-3` as numbers. A fraction is divided exactly and rounded once."""
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    if not isinstance(value, str):
        return value
    match = NUMBER.fullmatch(value) if len(value) <= _LONGEST_WORD else None
    if match is None:
        hint = "write the decimal mark as a point" if "," in value else "write it like 0.03, 1e-3 or 8/255"
        raise ValueError(f"{value[:_LONGEST_WORD]!r} is not a finite number; {hint}")
    try:
        return float(Fraction(match[1]) / Fraction(match[2] or 1))
    except (ZeroDivisionError, OverflowError):
        raise ValueError(f"{value!r} is not a finite number") from None


def _parse_integer(value: Any) -> Any:
    if isinstance(value, str) and not NUMBER.fullmatch(value[:_LONGEST_WORD]):
        raise ValueError(f"{value[:_LONGEST_WORD]!r} is not a whole number; write it like 1000")
    return parse_number(value)


def closest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The choice that `word` most likely stands for: a misspelling, another case, or a longer or shorter form."""
    choices, word = list(choices), word[:_LONGEST_WORD].lower().replace("-", "_")
    similar = difflib.get_close_matches(word, choices, n=1, cutoff=cutoff)
    related = [choice for choice in choices if len(word) > 2 and (word.startswith(choice) or choice.startswith(word))]
    return next(iter(similar + related), None)


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown word."""
    choices = list(choices)
    match = closest(word, choices)
    return f"did you mean {match!r}?" if match else f"choose from {', '.join(choices)}"


def briefly(problem: ErrorDetails) -> str:
    """One of pydantic's errors, for a file that a program wrote: its keys, and its message."""
    return ": ".join(filter(None, [".".join(map(str, problem["loc"])), problem["msg"]]))


def _resolve(path: Path, info: ValidationInfo) -> Path:
    folder = (info.context or {}).get("folder", Path.cwd())
    try:
        resolved = (folder / path.expanduser()).resolve()
        resolved.exists()  # This raises for a name that is too long, or in a folder that is closed to us.
    except (OSError, RuntimeError) as error:  # The latter is for an unknown ~user, or a loop of links.
        raise ValueError(f"this path cannot be followed ({getattr(error, 'strerror', error)}); mend it") from None
    return resolved


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _as_text(value: Any) -> Any:
    if isinstance(value, Numeral):
        return value.text
    return str(value) if isinstance(value, int | float) and not isinstance(value, bool) else value


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def word_for(expand: Callable[[str], Any]) -> BeforeValidator:
    """Lets one word stand for a mapping."""
    return BeforeValidator(lambda value: expand(value) if isinstance(value, str) else value)


T = TypeVar("T")

Number = Annotated[float, BeforeValidator(parse_number)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Share = Annotated[Number, Field(ge=0, le=1)]
PositiveShare = Annotated[Number, Field(gt=0, le=1)]
OpenShare = Annotated[Number, Field(gt=0, lt=1)]
Integer = Annotated[int, BeforeValidator(_parse_integer)]
Index = Annotated[Integer, Field(ge=0)]
Count = Annotated[Integer, Field(ge=1)]
Flag = StrictBool
Name = Annotated[str, Field(min_length=1, max_length=200), BeforeValidator(_as_text)]
NumberOrName = Annotated[Annotated[int, Field(strict=True, ge=0)] | Name, BeforeValidator(_whole)]
"""A position from 0, or a name."""
SpecPath = Annotated[Path, BeforeValidator(_as_text), AfterValidator(_resolve)]
"""A path that is relative to the spec's file; it is absolute once validated."""
OneOrMore = Annotated[list[T], Field(min_length=1), BeforeValidator(_as_list)]
"""A list, for which a single value may stand."""


def _resolve_function(reference: str, info: ValidationInfo) -> str:
    file, _, name = reference.rpartition(":")
    is_module = all(re.fullmatch(r"[\w-]+", part) for part in file.split("."))
    if not (name.isidentifier() and (is_module or file.endswith(".py"))):
        raise ValueError(f"{reference!r} names no function; write it like nets.py:build or package.module:build")
    return f"{_resolve(Path(file), info)}:{name}" if file.endswith(".py") else reference


FunctionRef = Annotated[str, AfterValidator(_resolve_function)]
"""`file.py:function`, with the file made absolute, or `package.module:function`."""
