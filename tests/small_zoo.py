"""Small models, data and specs on disk, for the tests of caching, zoos and clusters."""

import json
from pathlib import Path

import numpy as np

NETS = """
import os, signal, sys, time
from pathlib import Path
import torch

class Net(torch.nn.Sequential):
    def __init__(self, slope, fault):
        super().__init__(torch.nn.Linear(4, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2))
        self[0].weight.data, self[0].bias.data = torch.eye(4), torch.full((4,), -0.1)
        self[2].weight.data = torch.tensor([[0.0, 0, 0, 0], [1, slope, 0.1, -0.1]])
        self[2].bias.data = torch.tensor([0, -0.4 - 0.4 * slope])
        self.fault = fault

    def forward(self, x):
        if self.fault == "slow":
            x.tolist()  # No trace gets past this, so the attack has no faster replica.
        if x.requires_grad:
            upset(self.fault)
        return super().forward(x)

def upset(fault):
    '''What the test asks for in $UPSET happens once, and changes no file of the spec.'''
    note = Path(os.environ.get("UPSET", "/nonexistent"))
    if note.exists() and (note.suffix != ".later" or list(note.parent.glob("out/.cache/*.npz"))):
        note.unlink()
        fault = note.stem
    if fault == "hang":
        time.sleep(600)
    if fault == "slow":
        time.sleep(0.4)
    if fault == "raise":
        raise RuntimeError("a passing fault")
    if fault == "interrupt":
        raise KeyboardInterrupt
    if fault in ("kill", "kill_parent"):
        os.kill(os.getpid() if fault == "kill" else os.getppid(), signal.SIGKILL)

def build(slope=0.0, fault=None):
    if fault == "exit":
        os._exit(7)
    return Net(slope, fault)
"""


def pipeline(**args):
    return {"model": {"factory": "nets.py:build", "args": args}, "input": {"range": [0, 1]}}


def write_spec(folder, points=60, name="spec", claim=None, **keys):
    """The label is whether the first feature is above a half; slope 0 nearly gets that. 1,100 points are 3 shards."""
    folder.mkdir(exist_ok=True)
    if not (folder / "nets.py").exists():
        (folder / "nets.py").write_text(NETS)
    x = np.random.default_rng(0).random((points, 4), np.float32)
    np.savez(folder / f"data{points}.npz", x=x, y=(x[:, 0] > 0.5).astype(int))
    own = {"name": "c", "kind": "robustness", "perturbation": {"norm": "linf", "eps": 0.05}}
    spec = {} if "pipelines" in keys else {"pipeline": pipeline()}
    spec |= {"data": {"path": f"data{points}.npz"}, "claims": [own | {"attack": {"effort": "quick"}} | (claim or {})]}
    (folder / f"{name}.yaml").write_text(json.dumps(spec | keys))
    return folder / f"{name}.yaml"


def ledger(out):
    with np.load(Path(out) / "c" / "witnesses.npz") as witnesses:
        return (Path(out) / "c" / "points.csv").read_bytes(), witnesses["index"].tolist(), witnesses["x"].tobytes()
