"""A fitted calibrator as a JSON file of plain numbers."""

from itertools import pairwise
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import Field, ValidationError, model_validator

from robaudit.errors import InputError
from robaudit.execution.hashing import hash_file
from robaudit.spec.base import Count, Index, Positive, Share, Strict, briefly
from robaudit.spec.calibration import Method
from robaudit.stats.calibration.calibrator import Calibrator


class Knots(Strict):
    x: list[Share] = Field(min_length=1)
    y: list[Share]

    @model_validator(mode="after")
    def _rises(self) -> Self:
        rising = all(a < b for a, b in pairwise(self.x)) and all(a <= b for a, b in pairwise(self.y))
        if len(self.x) != len(self.y) or not rising:
            raise ValueError("a curve needs as many x as y, with x rising and y never falling")
        return self


class FittedOn(Strict):
    """Kept so that a later audit can leave these rows out. It says nothing of what they hold."""

    file: str
    """The file's SHA-256."""
    array: str = "x"
    """The one that held the inputs, since an .npz file may hold several splits."""
    rows: list[Index]


class SavedCalibrator(Strict):
    format: Literal["robaudit calibrator 1"] = "robaudit calibrator 1"
    method: Method
    classes: Count
    temperature: Positive | None = None
    mixture: tuple[Share, Share, Share] | None = None
    curves: list[Knots] = Field(default_factory=list)
    network: dict[str, list[float] | list[list[float]]] | None = None
    """The weights of CaGCN."""
    fitted_on: FittedOn | None = None

    @model_validator(mode="after")
    def _has_its_method_s_parts(self) -> Self:
        scaled = self.method in ("temperature", "ets", "mix_n_match")
        curves = {"isotonic": self.classes, "irm": 1, "mix_n_match": 1}.get(self.method, 0)
        parts = bool(self.temperature), bool(self.mixture), len(self.curves), bool(self.network)
        if parts != (scaled, self.method == "ets", curves, self.method == "cagcn"):
            raise ValueError(f"its parts are not those of the method {self.method}")
        if self.mixture and abs(sum(self.mixture) - 1) > 1e-9:
            raise ValueError("the mixture does not sum to 1")
        return self

    @classmethod
    def of(cls, calibrator: Calibrator, method: Method, classes: int) -> Self:
        curves = [Knots(x=x.tolist(), y=y.tolist()) for x, y in calibrator.curves]
        return cls(
            method=method,
            classes=classes,
            temperature=calibrator.temperature,
            mixture=calibrator.mixture,
            curves=curves,
        )

    def calibrator(self) -> Calibrator:
        return Calibrator(self.temperature, self.mixture, tuple((np.array(c.x), np.array(c.y)) for c in self.curves))


def read_calibrator(path: Path) -> SavedCalibrator:
    hash_file(path)
    try:
        return SavedCalibrator.model_validate_json(path.read_bytes())
    except ValidationError as error:
        cause = briefly(error.errors()[0])
        raise InputError(f"{path}: is no calibrator ({cause}); use a file that a calibration claim wrote") from None
