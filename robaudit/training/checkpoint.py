"""The state of a run after an epoch, in one file that is either whole or absent."""

import io
import math
import time
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from robaudit.errors import AuditError, InputError
from robaudit.execution.files import write_atomically
from robaudit.training.optimizer import Optimizer


@dataclass
class Progress:
    epochs: int = 0
    steps: int = 0
    steps_lost: int = 0
    """An upper bound on the steps that were taken after a checkpoint, and lost to an interruption. Unless the rule is
    private, a process that is killed may lose a second's worth more."""
    losses: list[float] = field(default_factory=list)
    """Each epoch's mean. A private rule has none."""

    @property
    def steps_charged(self) -> int:
        return self.steps + self.steps_lost


class Checkpoints:
    """No generator's state is kept: each epoch seeds itself. A spec can name the file as a model's `weights`.

    Writing can cost more than a short epoch, so a state may wait in memory for up to `patience` seconds.
    """

    def __init__(self, path: Path, model: nn.Module, optimizer: Optimizer, patience: float) -> None:
        self._path, self._model, self._optimizer, self._patience = path, model, optimizer, patience
        self._due = -math.inf
        self._waiting: dict[str, Any] | None = None

    def keep(self, progress: Progress) -> None:
        weights, moments = self._model.state_dict(), self._optimizer.state
        if early := time.monotonic() < self._due:
            weights.update({name: value.clone() for name, value in weights.items()})
            moments = {key: [part.clone() for part in parts] for key, parts in moments.items()}
        counts = vars(progress) | {"losses": progress.losses.copy()}
        state = {"model": weights, "optimizer": moments, "progress": counts}
        if early:
            self._waiting = state
        else:
            self._write(state)

    def flush(self) -> None:
        if self._waiting:
            self._write(self._waiting)

    def _write(self, state: dict[str, Any]) -> None:
        self._waiting, content = None, io.BytesIO()
        torch.save(state, content)
        try:
            write_atomically(self._path, content.getvalue())
        except OSError as error:
            advice = "mend that, and run again to resume"
            raise AuditError(f"{self._path}: cannot be written ({error.strerror}); {advice}") from None
        self._due = time.monotonic() + self._patience


def restore_checkpoint(path: Path, model: nn.Module, optimizer: Optimizer) -> Progress:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not look at the checksums.
                raise zipfile.BadZipFile
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error):
        raise InputError(f"{path}: this checkpoint is damaged; delete it to train from the start") from None
    state = torch.load(path, map_location="cpu", weights_only=True)
    model.load_state_dict(state["model"])
    optimizer.restore(state["optimizer"])
    return Progress(**state["progress"])
