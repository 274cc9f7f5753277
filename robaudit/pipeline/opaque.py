"""A model that runs outside torch. It gives scores, but no gradient and no graph to prove anything of."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from robaudit.data.layout import Layout
from robaudit.errors import InputError
from robaudit.pipeline.outputs import Head

_ROUNDING = 1e-3


class Opaque(nn.Module):
    def __init__(self, where: str, structure_hash: str, head: Head | None = None) -> None:
        """`where` completes the sentence "The model runs ..."."""
        super().__init__()
        self.where, self.structure_hash = where, structure_hash
        self.head = head
        """If it is not known, the first answers decide it, and all later ones have to agree."""
        self.layout: Layout | None = None
        """Set once the data is known to be a table, for a model that takes its columns by name."""
        self.column_names: list[str] = []
        """The columns that it takes, if its own files say so."""
        self.takes_names = False
        """It has been given columns as the table spells them, so no encoding of ours reaches it."""
        self.after_steps = False
        self._guessed = head is None

    @abstractmethod
    def scores(self, x: Tensor) -> np.ndarray:
        """One row for each input. `x` is on the CPU."""

    def forward(self, x: Tensor) -> Tensor:
        values = np.array(self.scores(x.detach().cpu())).reshape(len(x), -1)
        if self._guessed and values.dtype.kind == "f":
            self._check_head(values[np.isfinite(values).all(1)])
        return torch.from_numpy(values).to(x.device)

    def _check_head(self, rows: np.ndarray) -> None:
        if not len(rows):
            return
        in_range = rows.min() >= -_ROUNDING and rows.max() <= 1 + _ROUNDING
        fits = in_range and (rows.shape[1] == 1 or np.abs(rows.sum(1) - 1).max() <= 10 * _ROUNDING)
        self.head = self.head or ("probabilities" if fits else "logits")
        if self.head == "probabilities" and not fits:
            raise InputError(
                "pipeline.model: its first outputs looked like probabilities, but later ones do not; "
                "write `output: logits` in the pipeline"
            )

    def declare(self, head: Head) -> None:
        self.head, self._guessed = head, False

    def columns(self, x: Tensor, names: Sequence[str] = ()) -> dict[str, np.ndarray]:
        """The rows as the table spells them: the named columns, or else all."""
        if self.layout is None:
            raise InputError("pipeline.model: takes named columns; give a CSV or Parquet table as data.path")
        if self.after_steps:
            raise InputError("pipeline.steps: the model takes the table's columns as they are; remove the steps")
        found = {name: self.layout.find(name) for name in names or self.layout.names}
        if missing := [name for name, column in found.items() if column is None]:
            raise InputError(
                f"pipeline.model: takes the column {missing[0]!r}, but the data's features are "
                f"{', '.join(self.layout.names[:30])}; rename the column, or add it to data.features"
            )
        self.takes_names, rows = True, x.numpy()
        return {name: column.values(rows) for name, column in found.items() if column}

    def is_whole(self, name: str) -> bool:
        column = self.layout and self.layout.find(name)
        return bool(column and column.whole and not column.categories)


def as_type(values: np.ndarray, dtype: np.dtype[np.generic], name: str) -> np.ndarray:
    """A column in the type that the model declares for it."""
    if dtype.kind in "OU":
        is_text = values.dtype.kind == "U"
        return np.array(values.tolist() if is_text else [f"{value:.9g}" for value in values.tolist()], object)
    try:
        numbers = values.astype(np.float64)
    except ValueError:
        raise InputError(f"pipeline.model: takes numbers for {name!r}, which holds text; check the column") from None
    return (numbers if dtype.kind == "f" else numbers.round()).astype(dtype)
