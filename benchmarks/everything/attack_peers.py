"""The peers of attacks and proofs, on the terms that `peers` sets out, and with their defaults unless said."""

import json
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from benchmarks import queries
from benchmarks.certify import import_peer
from benchmarks.everything.inputs import CLASSES, JOBS, NUMBERS, SHAPE, features, loaded
from benchmarks.everything.peers import Comparison, in_art, points
from benchmarks.harness import timed, use_peer
from benchmarks.reference_nets import margin_rows

_DRAWS = 200


def _right_points(spec: dict, net: Callable[[Tensor], Tensor] | None = None) -> tuple[Any, Tensor, Tensor, dict]:
    """The net, the points that it gets right, and the claim."""
    net, (x, y) = net or loaded(spec["pipeline"]).model, points(spec["data"])
    right = net(x).argmax(1) == y
    return net, x[right], y[right], spec["claims"][0]


def _counted(peer: str, seconds: float, report: Any, theirs: object, side: str = "attacked") -> Comparison:
    ours = report.claims[0].metrics[f"{side}_accuracy"].count
    return Comparison(peer, seconds, f"{ours}, {int(theirs)} {'stand' if side == 'attacked' else 'proved'}")


def _attacked(peer: str, attack: Callable[[], Any], net: Callable, y: Tensor, report: Any) -> Comparison:
    moved, seconds = timed(attack)
    return _counted(peer, seconds, report, (net(torch.as_tensor(moved).float()).argmax(1) == y).sum())


def autoattack(spec: dict, report: Any) -> Comparison:
    use_peer("autoattack", "pyautoattack==0.2.0")
    from pyautoattack import AutoAttack

    net, x, y, claim = _right_points(spec)
    version, ball = "rand" if "success" in claim else "standard", claim["perturbation"]
    attack = AutoAttack(net, norm=ball["norm"].capitalize(), eps=ball["eps"], version=version, seed=0)
    attack.apgd_targeted.n_target_classes = attack.fab.n_target_classes = CLASSES - 1

    def usual_answers(x: Tensor) -> Tensor:
        return sum(torch.eye(CLASSES)[net(x).argmax(1)] for _ in range(_DRAWS if version == "rand" else 1))

    return _attacked(f"AutoAttack {version}", lambda: attack.run_standard_evaluation(x, y)[0], usual_answers, y, report)


def targeted(spec: dict, report: Any) -> Comparison:
    net, x, y, claim = _right_points(spec)
    model, aims, eps = in_art(net), (y.numpy() + 1) % CLASSES, claim["perturbation"]["eps"]
    from art.attacks.evasion import AutoProjectedGradientDescent

    attack = AutoProjectedGradientDescent(model, eps=eps, eps_step=eps, targeted=True, batch_size=250, verbose=False)
    moved, seconds = timed(lambda: attack.generate(x.numpy(), np.eye(CLASSES)[aims]))
    return _counted("ART APGD", seconds, report, (model.predict(moved).argmax(1) != aims).sum())


def pixels(spec: dict, report: Any) -> Comparison:
    """A fifth of its 100 generations."""
    net, x, y, claim = _right_points(spec)
    model = in_art(net)
    from art.attacks.evasion import PixelAttack

    attack = PixelAttack(model, th=claim["perturbation"]["eps"], max_iter=20)
    return _attacked("ART PixelAttack", lambda: attack.generate(x.numpy(), y.numpy()), net, y, report)


def spatial(spec: dict, report: Any) -> Comparison:
    """On a grid of about our size. It stretches moves on an image that is not square, so it gets a padded one."""
    use_peer("foolbox", *queries.FOOLBOX)
    import foolbox

    net, x, y, claim = _right_points(spec)
    attack = foolbox.attacks.SpatialAttack(claim["perturbation"]["translate"], claim["perturbation"]["rotate"], 9, 9)
    rows = (SHAPE[2] - SHAPE[1]) // 2
    x, net = (
        torch.nn.ZeroPad2d((0, 0, rows, rows))(x),
        torch.nn.Sequential(torch.nn.ZeroPad2d((0, 0, -rows, -rows)), net),
    )
    return _attacked("foolbox grid", lambda: attack(foolbox.PyTorchModel(net.eval(), (0, 1)), x, y)[0], net, y, report)


def pgd_for_each_category(spec: dict, report: Any) -> Comparison:
    net, x, y, claim = _right_points(spec)
    model, numbers = in_art(net, [x.shape[1]], 2, -1), claim["perturbation"]["features"][0]
    from art.attacks.evasion import ProjectedGradientDescent

    attack = ProjectedGradientDescent(
        model, eps=numbers["eps"], eps_step=numbers["eps"] / 4, batch_size=250, verbose=False
    )
    movable = np.eye(x.shape[1], dtype=np.float32)[[int(name[1:]) for name in numbers["columns"]]].sum(0)
    starts = torch.cat([x[:, :NUMBERS].repeat_interleave(JOBS, 0), torch.eye(JOBS).repeat(len(x), 1)], 1).numpy()
    labels = y.repeat_interleave(JOBS).numpy()
    moved, seconds = timed(lambda: attack.generate(starts, np.eye(2)[labels], mask=movable))
    standing = (model.predict(moved).argmax(1) == labels).reshape(-1, JOBS).all(1).sum()
    return _counted("ART PGD for each category", seconds, report, standing)


def grid(spec: dict, report: Any) -> Comparison:
    """No attack library keeps to this set without gradients. A grid of 486 rows a point goes in one batch."""
    import joblib
    import onnxruntime

    path, frame = spec["pipeline"]["model"]["path"], pd.read_csv(spec["data"]["path"])
    numbers = spec["claims"][0]["perturbation"]["features"][0]
    steps = pd.DataFrame(product(*[np.linspace(-numbers["eps"], numbers["eps"], 9)] * 2, "abcdef"))

    def standing() -> int:
        rows, moves = frame.loc[frame.index.repeat(len(steps))], pd.concat([steps] * len(frame))
        moved = {name: (rows[name] + moves[n].to_numpy()).clip(-1, 1) for n, name in enumerate(numbers["columns"])}
        rows = rows.assign(**moved, job=moves[2].to_numpy())
        if path.endswith(".onnx"):
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1
            answers = onnxruntime.InferenceSession(path, options).run(None, {"X": features(rows)})[0]
        else:
            answers = joblib.load(path).predict(rows.drop(columns="label"))
        return (answers == rows["label"].to_numpy()).reshape(len(frame), -1).all(1).sum()

    theirs, seconds = timed(standing)
    return _counted("a bare grid", seconds, report, theirs)


def by_queries(spec: dict, report: Any, net: Callable[[Tensor], Tensor] | None = None) -> Comparison:
    use_peer("autoattack", "pyautoattack==0.2.0")
    use_peer("foolbox", *queries.FOOLBOX)
    import foolbox  # noqa: F401  (imports are in nobody's time)
    import pyautoattack  # noqa: F401

    net, x, y, claim = _right_points(spec, net)
    peer, attack = {
        "scores": ("AutoAttack's Square", queries.autoattack_square),
        "labels": ("foolbox HopSkipJump", queries.foolbox_hop_skip_jump),
    }[claim["access"]["level"]]
    with torch.no_grad():
        broken, seconds = timed(lambda: attack(net, x, y, **claim["perturbation"], cap=claim["access"]["queries"]))
    return _counted(peer, seconds, report, len(x) - broken)


def square_over_http(spec: dict, report: Any) -> Comparison:
    """Through a client as a user would write it, which sends what robaudit's does."""
    import httpx

    url = spec["pipeline"]["model"]["url"]

    def ask(x: Tensor) -> Tensor:
        if url.endswith("/invocations"):
            return torch.tensor(client.post(url, json={"inputs": x.tolist()}).json()["predictions"])
        tensor = {"name": "x", "datatype": "FP32", "shape": x.shape}
        if "/binary/" in url:
            text = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": x.nbytes}}]}).encode()
            body = {
                "content": text + x.numpy().tobytes(),
                "headers": {"Inference-Header-Content-Length": str(len(text))},
            }
        else:
            body = {"json": {"inputs": [tensor | {"data": x.flatten().tolist()}]}}
        return torch.tensor(client.post(f"{url}/infer", **body).json()["outputs"][0]["data"]).reshape(-1, CLASSES)

    with httpx.Client(trust_env=False, timeout=60) as client:
        return by_queries(spec, report, ask)


def transfer(spec: dict, report: Any) -> Comparison:
    net, x, y, claim = _right_points(spec)
    surrogate, eps = in_art(loaded(claim["access"]["surrogates"][0]).model), claim["perturbation"]["eps"]
    from art.attacks.evasion import ProjectedGradientDescent

    attack = ProjectedGradientDescent(surrogate, eps=eps, eps_step=eps / 4, batch_size=250, verbose=False)
    return _attacked("ART PGD", lambda: attack.generate(x.numpy(), np.eye(CLASSES)[y]), net, y, report)


def smoothing(spec: dict, report: Any) -> Comparison:
    """ART only certifies, where we attack too."""
    use_peer("statsmodels", "statsmodels==0.15.0", "patsy==1.0.3", "pandas==3.1.2", "python-dateutil==4.0.0")
    net, (x, y), claim = loaded(spec["pipeline"]).model, points(spec["data"]), spec["claims"][0]
    loss, sigma = in_art(net).loss, spec["pipeline"]["smoothing"]["sigma"]
    from art.estimators.certification.randomized_smoothing import PyTorchRandomizedSmoothing

    smoothed = PyTorchRandomizedSmoothing(net, loss, tuple(SHAPE), CLASSES, sample_size=100, scale=sigma)
    smoothed.certify(x[:1].numpy(), n=10)
    (answers, radii), seconds = timed(lambda: smoothed.certify(x.numpy(), claim["monte_carlo"]["draws"], 200))
    proved = ((answers == y.numpy()) & (radii >= claim["perturbation"]["eps"])).sum()
    return _counted("ART", seconds, report, proved, "certified")


def auto_lirpa(spec: dict, report: Any) -> Comparison:
    """In float32, in batches of 16, or of 256 for IBP."""
    peer, (net, x, y, claim) = import_peer(), _right_points(spec)
    from auto_LiRPA.utils import stop_criterion_min

    method = {"ibp": "IBP", "crown": "CROWN", "alpha_crown": "CROWN-Optimized"}[claim["certify"]["method"]]
    model, eps, rows = peer.BoundedModule(net, x[:1]), claim["perturbation"]["eps"], margin_rows(y, CLASSES).float()
    model.set_bound_opts({"optimize_bound_args": {"stop_criterion_func": stop_criterion_min(0)}})

    def proved(some: Tensor) -> int:
        box = peer.PerturbationLpNorm(norm=np.inf, x_L=(x[some] - eps).clamp(0, 1), x_U=(x[some] + eps).clamp(0, 1))
        with torch.set_grad_enabled(method == "CROWN-Optimized"):
            lower = model.compute_bounds(
                (peer.BoundedTensor(x[some], box),), C=rows[some], method=method, bound_upper=False
            )[0]
        return int((lower > 0).all(1).sum())

    theirs, seconds = timed(lambda: sum(map(proved, torch.arange(len(x)).split(256 if method == "IBP" else 16))))
    return _counted("auto_LiRPA", seconds, report, theirs, "certified")
