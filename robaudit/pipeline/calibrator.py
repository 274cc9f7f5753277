"""A saved calibrator as the last step of a pipeline."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from robaudit.data.calibrator_file import read_calibrator
from robaudit.errors import InputError
from robaudit.execution.hashing import hash_source, hash_values
from robaudit.pipeline.graph.ops import Unsupported
from robaudit.pipeline.node_nets import NodeTemperature
from robaudit.stats.calibration.scores import Scores

_ORDER_STEP = 1e-12  # More than the spacing of float64 at any log-probability.


class CalibratorStep:
    """From logits to calibrated logits. They are float64: float32 would tie classes that the map keeps apart."""

    def __init__(self, path: Path) -> None:
        self.path, self.saved = path, read_calibrator(path)
        self._map = self.saved.calibrator()
        self._network = self._load_network() if self.saved.network else None

    def __call__(self, logits: Tensor, edges: Tensor | None) -> Tensor:
        if logits.shape[1] != self.saved.classes:
            raise InputError(
                f"{self.path}: is for {self.saved.classes} classes, but the model has {logits.shape[1]}; "
                "fit a calibrator on this model"
            )
        if self._network:
            if edges is None:
                raise InputError(f"{self.path}: cagcn needs data with edge_index, and suits calibration claims only")
            return self._network.to(logits.device)(logits, edges)
        scaled = logits.double() / (self.saved.temperature or 1.0)
        if self.saved.method == "temperature":
            return scaled
        valid = logits.amax(1, keepdim=True).isfinite()
        calibrated = self._log_probabilities(logits.detach().where(valid, 0))
        # Invalid output stays invalid, and the gradient is that of the scaled logits.
        return torch.where(valid, calibrated + (scaled - scaled.detach()).nan_to_num(), scaled)

    def _log_probabilities(self, logits: Tensor) -> Tensor:
        probabilities = torch.from_numpy(self._map(Scores(logits.cpu().numpy(), True))).to(logits.device)
        result = probabilities.clamp(min=torch.finfo(torch.float64).tiny).log()
        if not self._map.keeps_top_class:
            return result
        # The map keeps the order, but rounding can tie classes, and a proof relies on the order itself.
        order = logits.argsort(dim=1, descending=True, stable=True)
        steps = _ORDER_STEP * torch.arange(logits.shape[1], device=logits.device, dtype=torch.float64)
        return result.scatter(1, order, result.gather(1, order).cummin(1).values - steps)

    def _load_network(self) -> NodeTemperature:
        with torch.random.fork_rng(devices=[]):
            network = NodeTemperature(self.saved.classes)
        try:
            network.load_state_dict({name: torch.tensor(value) for name, value in (self.saved.network or {}).items()})
        except (RuntimeError, ValueError):
            raise InputError(f"{self.path}: its network is not CaGCN's; use a file that a claim wrote") from None
        return network.requires_grad_(False).eval()

    def was_fitted_on(self, source: Path, array: str, rows: np.ndarray) -> np.ndarray:
        """A mask over these rows of a file. On them the calibrator looks better than it is."""
        fitted_on = self.saved.fitted_on
        same = fitted_on and fitted_on.array == array and fitted_on.file == hash_source(source)
        return np.isin(rows, fitted_on.rows if fitted_on and same else [])

    def substitutions(self) -> list[str]:
        if self.saved.method in ("temperature", "cagcn"):
            return []
        return [
            f"pipeline.calibrator ({self.saved.method}) runs as it is in the forward pass, and the backward pass "
            "treats it as a scaling of the logits (BPDA)."
        ]

    def check_provable(self, decides_on_probabilities: bool) -> None:
        """A proof about the model's logits covers the pipeline only if it decides by their order, and this keeps it."""
        if self._network or not self._map.keeps_top_class:
            raise Unsupported(f"pipeline.calibrator ({self.saved.method}) has no bound rule, and no proof passes it")
        if decides_on_probabilities:
            raise Unsupported("pipeline.calibrator changes the probabilities on which `decision` or `reject` acts")

    def describe(self) -> dict[str, str]:
        return {"method": self.saved.method, "hash": hash_values(self.saved.model_dump(exclude={"fitted_on"}))}
