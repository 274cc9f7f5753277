"""The default attack beside AutoAttack (standard), on the same points in one run.

`python -m benchmarks.attack [reference] [unseen] [l1] [curve]`. Our time is that of a whole `robaudit.run`, loading
included; AutoAttack gets a frozen torch module and tensors.
"""

import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.harness import ROOT, SHARED, publish, timed, use_peer

# isort: split
import numpy as np
import torch

import robaudit
from benchmarks import unseen_nets
from benchmarks.reference_nets import attacked_cases, pipeline_spec, write_points
from robaudit.pipeline.load import load_pipeline
from robaudit.spec.pipeline import PipelineSpec

L1_CASES = [
    ("mnist_fast_fgsm", "mnist", 3.0),
    ("cifar10_resnet2b", "cifar10", 2.0),
    ("cifar10_cnn_a_adv", "cifar10", 4.0),
]


def ours(pipeline: dict[str, Any], data: Path, norm: str, eps: Any, effort: str = "standard", certify: str = "none"):
    """The claim's report, the broken points, and the seconds."""
    claim = {"name": "claim", "kind": "robustness", "perturbation": {"norm": norm, "eps": eps}}
    claim |= {"attack": {"effort": effort}, "certify": {"method": certify}}
    spec = {"pipeline": pipeline, "data": {"path": data}, "claims": [claim]}
    with tempfile.TemporaryDirectory() as out:
        report, seconds = timed(lambda: robaudit.run(spec, out=out))
        with np.load(Path(out) / report.claims[0].evidence["witnesses"]) as witnesses:
            broken = set(witnesses["index"].tolist())
    if effort == "standard" and certify == "none":  # Short enough that first calls and writing files would show.
        seconds = statistics.median(timed(lambda: robaudit.run(spec))[1] for _ in range(3))
    return report.claims[0], broken, seconds


def autoattack(pipeline: dict[str, Any], data: Path, norm: str, eps: float) -> tuple[int, set[int], float]:
    """The points standing, the broken ones, and the seconds."""
    from pyautoattack import AutoAttack

    loaded = load_pipeline(PipelineSpec.model_validate(pipeline))
    mean, std = 0.0, 1.0
    for step in loaded.steps:
        mean, std = (torch.tensor(values)[:, None, None] for values in (step.normalize.mean, step.normalize.std))

    def model(x: torch.Tensor) -> torch.Tensor:
        return loaded.model((x - mean) / std if loaded.steps else x)

    with np.load(data) as arrays:
        x, y = torch.from_numpy(arrays["x"] / 255).float(), torch.from_numpy(arrays["y"])
    attack = AutoAttack(model, norm=norm.capitalize(), eps=eps, version="standard", device="cpu", seed=0)
    (attacked, _), seconds = timed(lambda: attack.run_standard_evaluation(x, y, batch_size=250))
    right, standing = model(x).argmax(1) == y, model(attacked).argmax(1) == y
    return int((right & standing).sum()), set((right & ~standing).nonzero()[:, 0].tolist()), seconds


def compare(name: str, pipeline: dict, data: Path, norm: str, eps: float, *, peer_pipeline: dict | None = None) -> dict:
    standing, theirs, peer_seconds = autoattack(peer_pipeline or pipeline, data, norm, eps)
    row: dict[str, Any] = {"case": name, "eps": eps, "AutoAttack": standing, "its s": peer_seconds}
    for effort in ("standard", "thorough"):
        claim, broken, seconds = ours(pipeline, data, norm, eps, effort)
        row |= {effort: claim.metrics["attacked_accuracy"].count, f"{effort} s": seconds}
        row |= {f"{effort} ratio": peer_seconds / seconds, f"{effort} missed": len(theirs - broken)}
    print(row, file=sys.stderr, flush=True)
    return row


def reference(folder: Path) -> list[dict]:
    rows = []
    for name, case in attacked_cases().items():
        net, data = name.partition("@")[0], write_points(SHARED / case["data"], slice(case["n"]), folder / "points.npz")
        peer = pipeline_spec(net, "python")
        rows.append(compare(name, pipeline_spec(net), data, case["norm"], case["eps"], peer_pipeline=peer))
    means = {key: statistics.geometric_mean(row[key] for row in rows) for key in rows[0] if key.endswith("ratio")}
    return [*rows, {"case": "geometric mean", **means}]


def unseen(folder: Path) -> list[dict]:
    nets = ROOT / "benchmarks" / "results" / "unseen"
    return [
        compare(f"{net}, {norm}", *unseen_nets.trained(net, nets, 100), norm, eps)
        for net, norm, eps in unseen_nets.CASES
    ]


def l1(folder: Path) -> list[dict]:
    rows = []
    for net, dataset, eps in L1_CASES:
        data = write_points(SHARED / "data" / dataset / "test.npz", slice(1000, 1050), folder / "points.npz")
        rows.append(compare(net, pipeline_spec(net), data, "l1", eps, peer_pipeline=pipeline_spec(net, "python")))
    return rows


def curve(folder: Path) -> list[dict]:
    """A list of radii beside one audit for each of them."""
    rows = []
    for net, dataset, radii in (
        ("cifar10_cnn_a_adv", "cifar10", [step / 255 for step in range(1, 9)]),
        ("mnist_wong_kolter_certified", "mnist", [step / 50 for step in range(1, 11)]),
    ):
        data, pipeline = SHARED / "data" / dataset / "sdp200.npz", pipeline_spec(net)
        together, _, seconds = ours(pipeline, data, "linf", radii, certify="crown")
        apart = [ours(pipeline, data, "linf", eps, certify="crown") for eps in radii]
        row = {"net": net, "radii": len(radii), "curve s": seconds, "apart s": sum(run[2] for run in apart)}
        for metric in ("attacked_accuracy", "certified_accuracy"):
            row[f"mean {metric}, curve"] = statistics.mean(rung[metric] for rung in together.details["curve"])
            row[f"mean {metric}, apart"] = statistics.mean(run[0].metrics[metric].value for run in apart)
        rows.append(row)
    return rows


if __name__ == "__main__":
    use_peer("autoattack", "pyautoattack==0.2.0")
    parts = {part.__name__: part for part in (reference, unseen, l1, curve)}
    with tempfile.TemporaryDirectory() as scratch:
        for part in sys.argv[1:] or parts:
            publish(f"attack-{part}", parts[part](Path(scratch)))
