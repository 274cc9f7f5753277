"""Where a table's columns lie in the rows of numbers that are audited."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from robaudit.data.table import by_key, column_key
from robaudit.errors import InputError
from robaudit.spec.manifest import TableRecord
from robaudit.withholding import of_record


@dataclass(frozen=True)
class Column:
    name: str
    positions: tuple[int, ...]
    categories: tuple[str, ...] = ()
    one_hot: bool = False
    whole: bool = False
    """Every value in the table is a whole number."""
    guessed: bool = field(default=False, compare=False)
    """Its categories are whichever the table happens to hold."""

    def values(self, x: np.ndarray) -> np.ndarray:
        """This column of encoded rows, as the table would hold it. A blend of categories gives the nearest."""
        block = x[:, self.positions]
        if not self.categories:
            return block[:, 0]
        codes = block.argmax(1) if self.one_hot else block[:, 0].round().clip(0, len(self.categories) - 1)
        return np.array(self.categories)[codes.astype(np.int64)]

    def is_blend(self, x: np.ndarray) -> np.ndarray:
        """A norm ball can leave a row between categories."""
        block = x[:, self.positions]
        if self.one_hot:
            return ~np.isin(block, (0, 1)).all(1) | (block.sum(1) != 1)
        return ~np.isin(block[:, 0], range(len(self.categories))) & bool(self.categories)


@dataclass(frozen=True)
class Layout:
    columns: tuple[Column, ...]

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def width(self) -> int:
        return self.columns[-1].positions[-1] + 1

    @property
    def record(self) -> TableRecord:
        """The keys of `data` that give this layout, whatever a table holds."""
        categorical = [column for column in self.columns if column.categories]
        return TableRecord(
            features=self.names,
            categories={column.name: list(column.categories) for column in categorical},
            encoding="one_hot" if all(column.one_hot for column in categorical) else "ordinal",
        )

    def check_listed(self, source: Path) -> None:
        """For a model that takes the encoded row: one category more or less in the table would shift the codes."""
        if found := {column.name: column.categories for column in self.columns if column.guessed}:
            raise InputError(
                f"{source}: the model takes numbers, and nothing says which stands for which category of "
                f"{', '.join(map(repr, found))}; list them in data.categories, in the order that it was trained with. "
                f"This table's, sorted: {of_record(json.dumps(found, ensure_ascii=False))}"
            )

    def is_reordered_in(self, other: "Layout") -> bool:
        ours, theirs = (list(map(column_key, layout.names)) for layout in (self, other))
        return ours != theirs and sorted(ours) == sorted(theirs)

    @cached_property
    def _by_name(self) -> tuple[dict[str, Column], dict[str, list[str]]]:
        return {column.name: column for column in self.columns}, by_key(self.names)

    def find(self, name: str) -> Column | None:
        exact, alike = self._by_name
        return exact.get(name) or exact.get(alike.get(column_key(name), [""])[0])
