"""How audits are run. The options are those of `robaudit run`."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from robaudit.errors import InputError

Location = str | os.PathLike[str]
_UNITS = {"h": 3600, "m": 60, "s": 1, "": 1}
_AMOUNT = r"(\d+(?:\.\d+)?)"


@dataclass(frozen=True)
class Options:
    workers: int = 1
    scheduler: str | None = None
    device: str = "cpu"
    cache: Location | None = None
    resume: bool = False
    gate: bool = False
    time_limit: float | str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", str(self.device))  # Python's callers may give a torch.device.
        if self.workers < 1:
            raise InputError(f"--workers {self.workers}: needs at least 1")
        if self.scheduler is not None and not self.scheduler.strip():
            raise InputError("--scheduler: is empty; give an address like tcp://HOST:8786")
        if self.scheduler and self.workers > 1:
            raise InputError("--workers starts a cluster and --scheduler joins one; give one of the two")
        if self.seconds is not None and not 0 < self.seconds < float("inf"):
            raise InputError(f"--time-limit {self.time_limit}: write a time above zero, like 90s, 5m or 1h30m")

    @property
    def seconds(self) -> float | None:
        if not isinstance(self.time_limit, str):
            return self.time_limit
        text = self.time_limit.replace(" ", "").lower()
        if not re.fullmatch(rf"{_AMOUNT}|({_AMOUNT}[hms])+", text):
            return 0
        return sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(rf"{_AMOUNT}([hms]?)", text))

    def cache_folder(self, out: Path | None) -> Path | None:
        folder = Path(self.cache) if self.cache is not None else out and out / ".cache"
        return folder and folder.absolute()
