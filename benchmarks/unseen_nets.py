"""Other kinds of net than the reference ones: deep, GELU, attention, and 100 classes.

The attack was developed with the first 100 test points of these, so the benchmark takes later ones.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import robaudit
from benchmarks.fashion_mnist import read_split

_IMAGE = {"input_shape": [1, 28, 28], "classes": 10}
_ATTENTION = {"factory": "benchmarks.unseen_nets:Attention"}
# name: (model, the Linf radius of its adversarial training, epochs over 20,000 images)
NETS: dict[str, tuple[dict[str, Any], float | None, int]] = {
    "deep": ({"architecture": {"type": "resnet", "channels": [8, 16, 16], "blocks": 4, **_IMAGE}}, None, 1),
    "gelu": ({"architecture": {"type": "cnn", "activation": "gelu", **_IMAGE}}, 0.1, 4),
    "attention": (_ATTENTION, 0.05, 2),
    "classes100": ({"architecture": {"type": "cnn", "input_shape": [1, 28, 56], "classes": 100}}, 0.05, 4),
}
CASES = [
    ("gelu", "linf", 0.12),
    ("gelu", "l2", 1.2),
    ("attention", "linf", 0.08),
    ("attention", "l2", 1.0),
    ("classes100", "linf", 0.06),
    ("classes100", "l2", 1.0),
    ("deep", "linf", 0.035),
    ("deep", "l2", 0.7),
]


class Attention(nn.Module):
    """A two-layer vision transformer on 7 x 7 patches."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, width, 7, 7)
        self.places = nn.Parameter(torch.randn(16, width) * 0.1)
        layer = nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, "gelu", batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = nn.Linear(width, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.encoder(self.patches(x).flatten(2).transpose(1, 2) + self.places).mean(1))


def trained(name: str, folder: Path, test_points: int) -> tuple[dict[str, Any], Path]:
    """The `pipeline` of a spec for this net, and a file of test points. A net in `folder` is not trained again."""
    model, eps, epochs = NETS[name]
    folder = folder / name
    folder.mkdir(parents=True, exist_ok=True)
    for split, rows in (("train", slice(20_000)), ("test", slice(6000, 6000 + test_points))):
        x, y = read_split(split)
        if name == "classes100":  # Two garments side by side.
            x, y = np.concatenate([x, x[::-1]], 3), 10 * y + y[::-1]
        np.savez(folder / f"{split}.npz", x=x[rows], y=y[rows])
    if not (folder / "manifest.json").exists():
        adversarial = eps and {"perturbation": {"norm": "linf", "eps": eps}, "steps": 2, "warmup_epochs": 1}
        training = {
            "epochs": epochs,
            "batch_size": 64,
            "lr": 0.005,
            "schedule": "one_cycle",
            "adversarial": adversarial,
        }
        pipeline = {"model": model, "input": {"range": [0, 1]}}
        robaudit.train({"pipeline": pipeline, "data": {"path": folder / "train.npz"}, "training": training}, out=folder)
    factory = {"factory": model["factory"]} if "factory" in model else {}
    return {"model": {"path": str(folder / "manifest.json"), **factory}}, folder / "test.npz"
