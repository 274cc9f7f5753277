"""The peers of readers, trainers and privacy claims. Each takes a case's spec and robaudit's result on it.

A peer is given tensors and a loaded net, and its imports are not timed. Our time is that of the whole call, with
reading, checks and files, unless the comparison has its own.
"""

import contextlib
import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.everything import inputs
from benchmarks.everything.inputs import CLASSES, SHAPE, loaded
from benchmarks.harness import timed, use_peer
from benchmarks.private_training import OPACUS
from robaudit.data.dataset import read_dataset
from robaudit.pipeline.load import load_model
from robaudit.spec.data import DataSpec
from robaudit.spec.pipeline import ModelSpec
from robaudit.stats import roc


@dataclass(frozen=True)
class Comparison:
    peer: str
    seconds: float
    results: str
    own_seconds: float | None = None


Peer = Callable[[dict, Any], Comparison]


def points(data: dict) -> tuple[Tensor, Tensor]:
    if data["path"].endswith(".csv"):
        frame = pd.read_csv(data["path"])
        return torch.from_numpy(inputs.features(frame)).contiguous(), torch.tensor(frame["label"])
    with np.load(data["path"]) as arrays:
        return torch.from_numpy(arrays["x"]) / 255, torch.from_numpy(arrays["y"])


def in_art(net: torch.nn.Module, shape: list[int] = SHAPE, classes: int = CLASSES, low: float = 0, **keys: Any) -> Any:
    use_peer("art", "adversarial-robustness-toolbox==1.20.1", "six==1.17.0", "tqdm==4.67.1")
    from art.estimators.classification import PyTorchClassifier

    return PyTorchClassifier(net, torch.nn.CrossEntropyLoss(), tuple(shape), classes, clip_values=(low, 1), **keys)


def plain_reader(spec: dict, _: object) -> Comparison:
    """Reading alone on both sides, from the file to float32 inputs."""
    import duckdb

    path, tables = Path(spec["data"]["path"]), inputs.features

    def grey(x: np.ndarray) -> np.ndarray:
        return x.astype(np.float32) / 255

    def pictures() -> np.ndarray:
        return grey(np.stack([np.asarray(Image.open(file)) for file in path.glob("*/*.png")]).transpose(0, 3, 1, 2))

    name, read = {
        ".npz": ("numpy", lambda: grey(np.load(path)["x"])),
        ".npy": ("numpy", lambda: grey(np.load(path))),
        "": ("PIL", pictures) if path.is_dir() else ("numpy", lambda: grey(np.fromfile(path, np.uint8, offset=16))),
        ".csv": ("pandas", lambda: tables(pd.read_csv(path))),
        ".parquet": ("DuckDB and pandas", lambda: tables(duckdb.read_parquet(str(path)).df())),
    }[path.suffix]
    data, bounds = DataSpec.model_validate(spec["data"]), tuple(spec["pipeline"]["input"]["range"])
    (theirs, seconds), (ours, own) = timed(read, 3), timed(lambda: read_dataset(data, bounds, 0).x, 3)
    same = np.allclose(np.sort(ours, None), np.sort(theirs, None))  # A folder's order is the reader's own.
    return Comparison(name, seconds, "the same values" if same else "other values", own)


def plain_loader(spec: dict, _: object) -> Comparison:
    """Loading and one batch on both sides."""
    import onnxruntime

    model, x = spec["pipeline"]["model"], points(spec["data"])[0]

    def with_runtime() -> Tensor:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        return torch.from_numpy(onnxruntime.InferenceSession(model["path"], options).run(None, {"x": x.numpy()})[0])

    def with_torch() -> Tensor:
        net = inputs.wide(**model["args"])
        net.load_state_dict(load_file(model["weights"]))
        return net(x)

    name, load = ("onnxruntime", with_runtime) if "path" in model else ("load_state_dict", with_torch)
    (theirs, seconds), (ours, own) = timed(load, 3), timed(lambda: loaded(spec["pipeline"])(x), 3)
    return Comparison(
        name, seconds, "the same scores" if torch.allclose(ours, theirs, atol=1e-5) else "other scores", own
    )


def membership(spec: dict, report: Any) -> Comparison:
    """ART fits on one half of each side, and scores the other."""
    claim, model = spec["claims"][0], in_art(loaded(spec["pipeline"]).model)
    from art.attacks.inference.membership_inference import MembershipInferenceBlackBox

    sides = [[np.array_split(part.numpy(), 2) for part in points(claim[side])] for side in ("members", "non_members")]

    def attack() -> list[np.ndarray]:
        peer = MembershipInferenceBlackBox(model)
        peer.fit(*(part[0] for side in sides for part in side))
        return [peer.infer(x[1], y[1], probabilities=True).ravel() for x, y in sides]

    scores, seconds = timed(attack)
    return Comparison(
        "ART black box", seconds, f"AUC {report.claims[0].metrics['auc'].value:.2f}, {roc.auc(*scores):.2f}"
    )


def accountant(spec: dict, report: Any) -> Comparison:
    import dp_accounting

    claim = spec["claims"][0]
    run = claim["mechanism"]
    step = dp_accounting.PoissonSampledDpEvent(
        run["sample_rate"], dp_accounting.GaussianDpEvent(run["noise_multiplier"])
    )
    epsilon, seconds = timed(
        lambda: dp_accounting.pld.PLDAccountant().compose(step, run["steps"]).get_epsilon(claim["delta"])
    )
    return Comparison("dp-accounting PLD", seconds, f"ε {report.claims[0].metrics['epsilon'].value:.3f}, {epsilon:.3f}")


def _new_net(recipe: dict) -> torch.nn.Module:
    return load_model(ModelSpec(**recipe["pipeline"]["model"])).requires_grad_().train()


def _trained_beside(peer: str, train: Callable[[], torch.nn.Module], trained: Any) -> Comparison:
    torch.optim.SGD([torch.zeros(1)]).step()  # Its first call imports the compiler.
    net, seconds = timed(train)
    x, y = points({"path": inputs.images(1000, 2)})
    nets = loaded({"model": {"path": trained.path}}), net.eval()
    return Comparison(
        peer, seconds, "accuracy " + ", ".join(f"{(net(x).argmax(1) == y).float().mean():.0%}" for net in nets)
    )


def _epochs(recipe: dict, net: torch.nn.Module, optimizer: Any, loss: Callable, batches: Any) -> torch.nn.Module:
    for _ in range(recipe["training"]["epochs"]):
        for x, y in batches:
            optimizer.zero_grad()
            loss(net(x), y).backward()
            optimizer.step()
    return net


def plain_loop(recipe: dict, trained: Any) -> Comparison:
    net, data, training = _new_net(recipe), TensorDataset(*points(recipe["data"])), recipe["training"]
    optimizer, batches = (
        torch.optim.Adam(net.parameters(), training["lr"]),
        DataLoader(data, training["batch_size"], True),
    )
    return _trained_beside("a torch loop", lambda: _epochs(recipe, net, optimizer, F.cross_entropy, batches), trained)


def madry(recipe: dict, trained: Any) -> Comparison:
    net, (x, y), training = _new_net(recipe), points(recipe["data"]), recipe["training"]
    model, eps = (
        in_art(net, optimizer=torch.optim.Adam(net.parameters(), training["lr"])),
        training["adversarial"]["perturbation"]["eps"],
    )
    from art.defences.trainer import AdversarialTrainerMadryPGD

    def train() -> torch.nn.Module:
        trainer = AdversarialTrainerMadryPGD(
            model, training["epochs"], training["batch_size"], eps, 2.5 * eps / 7, 7, num_random_init=1
        )
        with contextlib.redirect_stderr(io.StringIO()):
            trainer.fit(x.numpy(), F.one_hot(y).float().numpy())
        return net

    return _trained_beside("ART Madry", train, trained)


def opacus(recipe: dict, trained: Any) -> Comparison:
    """With ghost clipping. It has to find its noise too."""
    use_peer(*OPACUS)
    from opacus import PrivacyEngine

    net, data, training = _new_net(recipe), TensorDataset(*points(recipe["data"])), recipe["training"]

    def train() -> torch.nn.Module:
        private = PrivacyEngine().make_private_with_epsilon(
            module=net,
            optimizer=torch.optim.SGD(net.parameters(), 0.1, 0.9),
            criterion=torch.nn.CrossEntropyLoss(),
            data_loader=DataLoader(data, training["batch_size"]),
            target_epsilon=training["privacy"]["epsilon"],
            target_delta=training["privacy"]["delta"],
            epochs=training["epochs"],
            max_grad_norm=1.0,
            grad_sample_mode="ghost",
        )
        return _epochs(recipe, *private)

    return _trained_beside("Opacus", train, trained)


def plain_gcn(recipe: dict, trained: Any) -> Comparison:
    with np.load(recipe["data"]["path"]) as arrays:
        x, y, edges, fit, test = (
            torch.from_numpy(arrays[key]) for key in ("x", "y", "edge_index", "train_mask", "test_mask")
        )
    first, second = torch.nn.Linear(x.shape[1], 64), torch.nn.Linear(64, CLASSES)
    for layer in (first, second):
        torch.nn.init.xavier_uniform_(layer.weight)
    optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()], recipe["training"]["lr"])

    def train() -> Tensor:
        pairs = torch.cat([edges, edges.flip(0), torch.arange(len(x)).expand(2, -1)], 1).unique(dim=1)
        mix = torch.sparse_coo_tensor(pairs, pairs[0].bincount().rsqrt()[pairs].prod(0)).coalesce()
        rows = F.normalize(x, 1)
        for _ in range(recipe["training"]["epochs"]):
            optimizer.zero_grad()
            F.cross_entropy((mix @ second(F.dropout((mix @ first(rows)).relu())))[fit], y[fit]).backward()
            optimizer.step()
        return mix @ second((mix @ first(rows)).relu())

    theirs, seconds = timed(train)
    ours = loaded({"model": {"path": trained.path}}).model(x, edges)
    shares = (f"{(scores.argmax(1) == y)[test].float().mean():.0%}" for scores in (ours, theirs))
    return Comparison("a torch loop", seconds, "accuracy " + ", ".join(shares))
