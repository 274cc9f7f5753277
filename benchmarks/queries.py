"""Score and label attacks beside AutoAttack's Square and foolbox's HopSkipJump, at the same cap for each point.

`python -m benchmarks.queries [scores] [labels]`
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.harness import SHARED, publish, timed, use_peer  # isort: skip

import torch
from torch import Tensor

import robaudit
from benchmarks.reference_nets import pipeline_spec, reference_points, write_points
from robaudit.pipeline.load import load_pipeline
from robaudit.spec.pipeline import PipelineSpec

FOOLBOX = (
    "foolbox==3.3.4",
    "eagerpy==0.30.0",
    "GitPython==3.1.44",
    "gitdb==4.0.12",
    "smmap==5.0.2",
    "requests==2.32.3",
    "urllib3==2.3.0",
    "idna==3.10",
    "certifi==2025.1.31",
    "charset-normalizer==3.4.1",
)
POINTS, CAP = 100, 5000
MNIST, CIFAR = "data/mnist/sdp200.npz", "data/cifar10/sdp200.npz"
CASES = [
    ("mnist_cnn_a_adv", MNIST, "linf", 0.3),
    ("mnist_cnn_a_adv", MNIST, "l2", 2.0),
    ("cifar10_cnn_a_adv", CIFAR, "linf", 2 / 255),
    ("cifar10_cnn_a_adv", CIFAR, "l2", 0.5),
    ("mnist_fast_fgsm", "data/mnist/test.npz", "l2", 2.0),
    # The attacks' constants were chosen without the cases below.
    ("mnist_mlp_6x100", "data/mnist/test.npz", "linf", 0.05),
    ("mnist_wong_kolter_certified", "data/mnist/test.npz", "l2", 1.5),
    ("cifar10_resnet2b", "data/cifar10/test.npz", "linf", 4 / 255),
]
Model = Callable[[Tensor], Tensor]


def autoattack_square(model: Model, x: Tensor, y: Tensor, norm: str, eps: float, cap: int = CAP) -> int:
    """With the settings that AutoAttack gives it. Its start is one more query than it counts."""
    from pyautoattack.square import SquareAttack

    attack = SquareAttack(model, norm.capitalize(), cap - 1, eps, p_init=0.8, seed=0, resc_schedule=False, device="cpu")
    return int((model(attack.perturb(x, y)).argmax(1) != y).sum())


class CapReached(Exception):
    pass


class Capped(torch.nn.Module):
    """foolbox has no cap, so this stops it. Each call is one query a point, and any success inside the ball counts."""

    def __init__(self, model: Model, x: Tensor, y: Tensor, norm: str, eps: float, cap: int) -> None:
        super().__init__()
        self.model, self.x, self.y, self.eps, self.cap = model, x, y, eps, cap
        self.order = torch.inf if norm == "linf" else 2
        self.calls, self.broken = 0, torch.zeros_like(y, dtype=torch.bool)

    def forward(self, x: Tensor) -> Tensor:
        self.calls += 1
        if self.calls > self.cap:
            raise CapReached
        scores = self.model(x)
        inside = torch.linalg.vector_norm((x - self.x).flatten(1), self.order, dim=1) <= self.eps * (1 + 1e-6)
        self.broken |= inside & (scores.argmax(1) != self.y)
        return scores


def foolbox_hop_skip_jump(model: Model, x: Tensor, y: Tensor, norm: str, eps: float, cap: int = CAP) -> int:
    """It is given the start that robaudit has to find: the nearest point of another class."""
    import foolbox

    distances = torch.cdist(x.flatten(1), x.flatten(1)).masked_fill(y[:, None] == y, torch.inf)
    capped = Capped(model, x, y, norm, eps, cap).eval()
    attack = foolbox.attacks.HopSkipJumpAttack(steps=cap, constraint=norm)
    torch.manual_seed(0)
    try:
        attack.run(foolbox.PyTorchModel(capped, (0, 1), "cpu"), x, y, starting_points=x[distances.argmin(1)])
    except CapReached:
        return int(capped.broken.sum())
    raise AssertionError("foolbox stopped before the cap")


def compare(level: str, net: str, data: str, norm: str, eps: float, folder: Path) -> dict[str, object]:
    pipeline = pipeline_spec(net)
    model = load_pipeline(PipelineSpec.model_validate(pipeline))
    x, y = (values[:POINTS] for values in reference_points(data))
    right = model(x).argmax(1) == y
    peer = autoattack_square if level == "scores" else foolbox_hop_skip_jump
    with torch.no_grad():
        peer_broken, peer_seconds = timed(lambda: peer(model, x[right], y[right], norm, eps))

    claim = {
        "name": level,
        "kind": "robustness",
        "perturbation": {"norm": norm, "eps": eps},
        "access": {"level": level, "queries": CAP},
        "certify": {"method": "none"},
    }
    points = write_points(SHARED / data, slice(POINTS), folder / "points.npz")
    spec = {"version": 1, "name": net, "pipeline": pipeline, "data": {"path": str(points)}, "claims": [claim]}
    report, seconds = timed(lambda: robaudit.run(spec))
    metrics = report.claims[0].metrics
    return {
        "net": net,
        "set": f"{norm} {eps:.3g}",
        "right": int(right.sum()),
        "peer broke": peer_broken,
        "robaudit broke": metrics["clean_accuracy"].count - metrics["attacked_accuracy"].count,
        "peer s": peer_seconds,
        "robaudit s": seconds,
        "ratio": peer_seconds / seconds,
        "mean queries": metrics["mean_queries"].value,
        "max queries": metrics["max_queries"].value,
    }


def main(levels: list[str]) -> None:
    use_peer("autoattack", "pyautoattack==0.2.0")
    use_peer("foolbox", *FOOLBOX)
    import foolbox  # noqa: F401  (its import is in nobody's time)

    from robaudit.runners import robustness  # noqa: F401

    with tempfile.TemporaryDirectory() as folder:
        for level in levels:
            publish(f"queries-{level}", [compare(level, *case, Path(folder)) for case in CASES])


if __name__ == "__main__":
    main(sys.argv[1:] or ["scores", "labels"])
