"""What every form of data gives: labels and columns at once, and the inputs only when they are asked for."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from robaudit.data.layout import Layout
from robaudit.errors import InputError
from robaudit.spec.data import DataSpec
from robaudit.spec.steps import Step

_TABLE_KEYS = ("label_column", "features", "categories", "encoding", "fill")
_KEYS_OF_SOME_FORMS = ("arrays", "labels", "color", "channels_last", *_TABLE_KEYS)
_DEFAULTS = {key: DataSpec.model_fields[key].get_default(call_default_factory=True) for key in _KEYS_OF_SOME_FORMS}


@dataclass(frozen=True)
class Source:
    size: int
    read: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
    """For row numbers: the inputs as they are stored, maybe as a view, and a mask of those that cannot be read."""
    labels: np.ndarray | None
    """As they are stored: numbers or names."""
    steps: list[Step]
    """What `read` leaves of `data.prepare`."""
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    layout: Layout | None = None
    edges: np.ndarray | None = None
    index: np.ndarray | None = None
    """If the rows were selected before they were stored: the numbers that they had."""
    admit: Callable[[np.ndarray], None] | None = None
    """Is told the selected rows before any is read."""


def check_keys(spec: DataSpec, form: str, *used: str) -> None:
    """A key that is passed over in silence would leave the user believing that it applied."""
    for key, default in _DEFAULTS.items():
        if key not in used and getattr(spec, key) != default:
            raise InputError(f"{spec.path}: is {form}, to which `{key}` does not apply; remove that key")
