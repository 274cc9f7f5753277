"""What is timed. A case has a usual size, and turns any size into a job: a command and its arguments."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

import robaudit
from benchmarks.everything import attack_peers as attacks
from benchmarks.everything import inputs, peers, server
from benchmarks.everything.inputs import CNN, LINEAR, SHAPE, images, table, trained, untrained


@dataclass(frozen=True)
class Case:
    usual: int
    unit: str
    command: str
    given: Callable[[int], dict | str]
    """For a size: the spec or recipe, or the folder of a result."""
    peer: peers.Peer | str = ""
    """What compares it with a peer at the usual size, or the benchmark that does."""

    def beside(self, peer: peers.Peer | str) -> "Case":
        return replace(self, peer=peer)


PAGES = ("terminal", "markdown", "junit", "html")
LINF = {"norm": "linf", "eps": 0.02}
NO_PROOF = {"certify": {"method": "none"}}
CLEAN_ONLY = NO_PROOF | {"attack": {"method": "none"}}
EDITS = {
    "type": "tabular",
    "features": [{"columns": ["n0", "n4"], "eps": 0.2}, {"columns": "job", "any_category": True}],
}


def audit(kind: str, given: dict, **claim: object) -> dict:
    return given | {"claims": [{"name": "claim", "kind": kind, **claim}]}


def robustness(usual: int, perturbation: dict = LINF, keys: dict = NO_PROOF, pipeline=lambda: trained("cnn")) -> Case:
    def spec(size: int) -> dict:
        data = table(size) if perturbation is EDITS else {"path": images(size), "public": True}
        return audit("robustness", {"pipeline": pipeline(), "data": data}, perturbation=perturbation, **keys)

    return Case(usual, "points", "run", spec)


def limited(level: str) -> Case:
    return robustness(20, keys=NO_PROOF | {"access": {"level": level, "queries": 1000}}).beside(attacks.by_queries)


def endpoint(path: str) -> Case:
    def pipeline() -> dict:
        trained("cnn")  # The server reads it.
        return untrained(CNN) | {"model": {"url": server.address() + path}}

    access = {"access": {"level": "scores", "queries": 200}}
    return robustness(10, keys=NO_PROOF | access, pipeline=pipeline).beside(attacks.square_over_http)


def opaque_table(model: Callable[[], str]) -> Case:
    access = {"access": {"level": "scores", "queries": 500}}
    return robustness(30, EDITS, access, lambda: untrained(LINEAR) | {"model": {"path": model()}}).beside(attacks.grid)


def targeted(size: int) -> dict:
    given = {"pipeline": trained("cnn"), "data": {"path": inputs.aimed_images(size), "public": True}}
    success = {"goal": "targeted", "target_column": "aim"}
    return audit("robustness", given, perturbation=LINF | {"eps": 0.03}, success=success, **NO_PROOF)


def hub(size: int) -> dict:
    given = {"pipeline": untrained(CNN) | {"model": {"path": inputs.hub_model()}}}
    given["data"] = {"path": inputs.hub_images(size), "public": True}
    return audit("robustness", given, perturbation={"norm": "linf", "eps": 0.001}, **NO_PROOF)


def proofs(usual: int, method: str, eps: float = 0.02) -> Case:
    keys = {"attack": {"method": "none"}, "certify": {"method": method}}
    return robustness(usual, LINF | {"eps": eps}, keys).beside(attacks.auto_lirpa)


def vnnlib(size: int) -> dict:
    return audit(
        "vnnlib",
        {"pipeline": trained("mlp")},
        properties=f"{inputs.properties(size)}/*.vnnlib",
        require={"undecided": "<= 1"},
    )


def transfer(size: int) -> dict:
    return robustness(0, keys=NO_PROOF | {"access": {"level": "transfer", "surrogates": [trained("cnn", 1)]}}).given(
        size
    )


def noisy() -> dict:
    return {"model": {"factory": "benchmarks.everything.cases:noisy_net"}, "input": {"range": [0, 1]}}


def noisy_net():
    net = inputs.loaded(trained("cnn")).model
    net.register_forward_pre_hook(lambda _, given: given[0] + 0.05 * torch.randn_like(given[0]))
    return net


def calibration(given: dict, calibrators: tuple[str, ...] = ()) -> dict:
    return audit("calibration", given, calibrators=calibrators)


def membership(size: int, **keys: object) -> dict:
    sides = {"members": {"path": images(size, 1)}, "non_members": {"path": images(size, 2)}}
    return audit("membership", {"pipeline": trained("cnn")}, **sides, **keys)


def extraction(size: int) -> dict:
    files = {"corpus": {"path": inputs.text(size, 0)}, "held_out": {"path": inputs.text(size, 1)}}
    files["canaries"] = {"path": inputs.canaries(size // 10), "candidates": 63}
    sizes = {"sampling": {"samples": size // 2, "length": 32}, "verbatim": {"passages": size}}
    return audit("extraction", {"pipeline": {"model": {"path": inputs.language_model()}}}, **files, **sizes)


def accounting(steps: int) -> dict:
    mechanism = {"type": "dp_sgd", "sampling": "poisson", "noise_multiplier": 1.3, "sample_rate": 0.007, "steps": steps}
    return audit("differential_privacy", {}, mechanism=mechanism, delta=1e-6)


def canary_audit(size: int) -> dict:
    (file := inputs.FOLDER / f"private-{size}.yaml").write_text(json.dumps(private("dp_sgd").given(size)))
    keys = {"recipe": str(file), "data": {"path": images(size), "public": True}, "canaries": size // 2}
    return audit("differential_privacy", {}, audit=keys, delta=1e-6)


def federated(clients: int) -> dict:
    return audit(
        "federated_backdoor",
        {"pipeline": untrained(CNN), "data": {"path": images(200)}},
        train_data={"path": images(40 * clients, 1)},
        clients={"count": clients + 3, "corrupt": 1},
        training={"rounds": 3},
        backdoor={"base_class": 2, "target_class": 5},
        attackers=["poison"],
        defenses={"median": {"aggregate": "median"}, "rlr": {"clip": {"norm": 1}, "rlr": {"threshold": 2}}},
    )


def reader(usual: int, data: Callable[[int], dict], net: dict | None = None) -> Case:
    """The clean pass of a linear model, which leaves reading and the report."""
    pipeline = untrained(net or {"type": "linear", "input_shape": SHAPE, "classes": inputs.CLASSES})

    def spec(size: int) -> dict:
        return audit("robustness", {"pipeline": pipeline, "data": data(size)}, perturbation=LINF, **CLEAN_ONLY)

    return Case(usual, "points", "run", spec, peers.plain_reader)


def model_reader(model: Callable[[int], dict]) -> Case:
    def spec(size: int) -> dict:
        return robustness(0, keys=CLEAN_ONLY, pipeline=lambda: untrained(CNN) | {"model": model(size)}).given(20)

    return Case(1000, "hidden units", "run", spec)


def wide_factory(hidden: int) -> dict:
    factory = {"factory": "benchmarks.everything.inputs:wide", "args": {"hidden": hidden}}
    return factory | {"weights": inputs.wide_weights(hidden)}


def trainer(usual: int, net: dict = CNN, data=lambda size: {"path": images(size)}, **training: object) -> Case:
    def recipe(size: int) -> dict:
        return {"pipeline": untrained(net), "data": data(size), "training": {"epochs": 2} | training}

    return Case(usual, "records", "train", recipe)


def private(method: str, **keys: object) -> Case:
    privacy = {"method": method, "epsilon": 2, "delta": 1e-6, **keys}
    if method.endswith("perturbation"):
        privacy |= {"regularization": 0.01, "row_norm": 3}
        return trainer(10_000, LINEAR, table, epochs=30, optimizer="sgd", privacy=privacy)
    return trainer(2000, batch_size=100, optimizer="sgd", privacy=privacy)


def gep(size: int) -> dict:
    return private("gep", basis=30, public_data={"path": images(60, 3)}).given(size)


def graph_trainer(kind: str) -> Case:
    return trainer(1000, inputs.graph_net(kind), lambda size: {"path": inputs.graph(size)}, epochs=30, lr=0.02)


def zoo(models: int) -> dict:
    model = wide_factory(16) | {"weights": f"{inputs.many_weights(models, 16)}/*.safetensors"}
    return robustness(0, pipeline=lambda: untrained(CNN) | {"model": model}).given(100)


@inputs.kept()
def result(path: Path, kind: str, size: int) -> None:
    one_step = robustness(0, keys=NO_PROOF | {"attack": {"method": "fgsm"}})
    robaudit.run(one_step.given(size) if kind == "robustness" else saved_logits(size), out=path)


@inputs.kept()
def many_claims(path: Path, count: int) -> None:
    """A page grows with the claims, and not with their points."""
    spec = robustness(0, keys=NO_PROOF | {"attack": {"method": "fgsm"}}).given(20)
    robaudit.run(spec | {"claims": [spec["claims"][0] | {"name": f"claim-{n}"} for n in range(count)]}, out=path)


def saved_logits(size: int) -> dict:
    return calibration({"predictions": {"path": inputs.predictions(size)}})


CASES = {
    "Linf": robustness(100).beside(attacks.autoattack),
    "L2": robustness(100, {"norm": "l2", "eps": 0.6}).beside(attacks.autoattack),
    "L1": robustness(30, {"norm": "l1", "eps": 6}).beside("attack l1"),
    "L0": robustness(10, {"norm": "l0", "eps": 2}, NO_PROOF | {"attack": {"effort": "quick"}}).beside(attacks.pixels),
    "patch": robustness(10, {"type": "patch", "size": 3}, NO_PROOF | {"attack": {"effort": "quick"}}),
    "8-bit Linf": robustness(100, LINF | {"quantize": "8bit"}),
    "geometric": robustness(10, {"type": "geometric", "translate": 1, "rotate": 5}).beside(attacks.spatial),
    "photometric": robustness(10, {"type": "photometric", "brightness": 0.1, "contrast": 0.2}),
    "tabular": robustness(30, EDITS, pipeline=lambda: trained("mlp")).beside(attacks.pgd_for_each_category),
    "union": robustness(50, {"type": "union", "sets": [LINF, {"norm": "l2", "eps": 0.6}]}),
    "curve of 8 radii": robustness(50, {"norm": "linf", "eps": [step / 200 for step in range(1, 9)]}),
    "Linf with CROWN": robustness(100, keys={"certify": {"method": "crown"}}),
    "targeted": Case(100, "points", "run", targeted, attacks.targeted),
    "IBP alone": proofs(1000, "ibp", 0.001),
    "CROWN alone": proofs(100, "crown"),
    "alpha-CROWN alone": proofs(10, "alpha_crown"),
    "Linf with branch and bound": robustness(
        20, keys={"certify": {"method": "branch_and_bound", "effort": "quick"}}
    ).beside("branching"),
    "VNN-LIB": Case(20, "properties", "run", vnnlib),
    "scores access": limited("scores"),
    "labels access": limited("labels"),
    "transfer access": Case(50, "points", "run", transfer, attacks.transfer),
    "forest in onnxruntime": opaque_table(inputs.forest),
    "scikit-learn estimator": opaque_table(inputs.estimator),
    "endpoint, Open Inference": endpoint("/json/v2/models/m"),
    "endpoint, the same in bytes": endpoint("/binary/v2/models/m"),
    "endpoint, MLflow": endpoint("/invocations"),
    "hub model": Case(20, "points", "run", hub, "hub_models attack"),
    "smoothing": robustness(
        10,
        {"norm": "l2", "eps": 0.15},
        {"monte_carlo": {"draws": 2000}},
        lambda: trained("cnn") | {"smoothing": {"sigma": 0.2}},
    ).beside(attacks.smoothing),
    "random pipeline": robustness(10, keys={"success": {"mode": "distribution"}}, pipeline=noisy).beside(
        attacks.autoattack
    ),
    "calibration, saved logits": Case(20_000, "rows", "run", saved_logits, "calibration speed"),
    "calibration, five repairs": Case(
        2000,
        "points",
        "run",
        lambda size: calibration(
            {"pipeline": trained("cnn"), "data": {"path": images(size)}},
            ("temperature", "ets", "isotonic", "irm", "mix_n_match"),
        ),
        "calibration speed",
    ),
    "calibration, CaGCN": Case(
        1000,
        "nodes",
        "run",
        lambda size: calibration({"pipeline": trained("gcn"), "data": {"path": inputs.graph(size)}}, ("cagcn",)),
    ),
    "membership": Case(2000, "records a side", "run", membership, peers.membership),
    "membership, 2 shadows": Case(
        500, "records a side", "run", lambda size: membership(size, shadows={"count": 2, "training": {"epochs": 3}})
    ),
    "extraction": Case(100, "documents", "run", extraction, "extraction verbatim"),
    "privacy accounting": Case(3000, "steps", "run", accounting, peers.accountant),
    "privacy audit": Case(1000, "records", "run", canary_audit),
    "federated backdoor": Case(10, "clients", "run", federated, "federated_speed speed"),
    "zoo": Case(10, "models", "run_zoo", zoo),
    "read npz": reader(5000, lambda size: {"path": images(size)}),
    "read npy": reader(5000, lambda size: {"path": inputs.npy(size, 0), "labels": inputs.npy(size, 1)}),
    "read IDX": reader(
        5000,
        lambda size: {"path": inputs.idx(size, 0), "labels": inputs.idx(size, 1)},
        {"type": "linear", "input_shape": [1, *SHAPE[1:]], "classes": inputs.CLASSES},
    ),
    "read PNG folder": reader(500, lambda size: {"path": inputs.folder(size)}),
    "read CSV": reader(10_000, table, LINEAR),
    "read Parquet": reader(10_000, lambda size: table(size, "parquet"), LINEAR),
    "read CSV predictions": Case(
        20_000, "rows", "run", lambda size: calibration({"predictions": {"path": inputs.predictions(size, "csv")}})
    ),
    "read ONNX": model_reader(lambda size: {"path": inputs.wide_onnx(size)}).beside(peers.plain_loader),
    "read safetensors": model_reader(wide_factory).beside(peers.plain_loader),
    "train": trainer(2000, batch_size=64, lr=0.004).beside(peers.plain_loop),
    "train, augmented and noisy": trainer(2000, augment={"flip": True, "crop": 2, "rotate": 10}, noise={"sigma": 0.2}),
    "train, adversarial": trainer(500, batch_size=32, lr=0.004, adversarial={"perturbation": LINF}).beside(peers.madry),
    "train, DP-SGD": private("dp_sgd").beside(peers.opacus),
    "train, GEP": Case(1000, "records", "train", gep),
    "train, output perturbation": private("output_perturbation"),
    "train, objective perturbation": private("objective_perturbation", delta=0).beside("private_methods convex"),
    "train, gradient perturbation": private("gradient_perturbation"),
    "train, GCN": graph_trainer("gcn").beside(peers.plain_gcn),
    "train, GAT": graph_trainer("gat"),
    "init": Case(2000, "points", "init", images),
    "validate": Case(2000, "points", "validate", robustness(0).given),
    **{f"render, {page}": Case(10, "claims", page, many_claims) for page in PAGES},
    **{
        f"{command}, {kind}": Case(usual, "points", command, lambda size, kind=kind: result(kind, size))
        for command in ("report", "verify", "diff", "share")
        for kind, usual in (("robustness", 1000), ("calibration", 20_000))
    },
}
