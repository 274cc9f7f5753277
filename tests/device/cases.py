"""One tiny spec or recipe for each path that a GPU takes, on files in the working directory."""

import json
import warnings
from pathlib import Path

import numpy as np
import torch
import yaml
from torch import nn

import robaudit

OWN_CODE = """
import torch
from torch import nn
from robaudit.pipeline.opaque import Opaque

class Around(nn.Module):
    def __init__(self, before):
        super().__init__()
        self.before, self.layer = before, nn.Linear(36, 3)
        bands = torch.eye(3).repeat_interleave(12, 1)
        self.layer.load_state_dict({"weight": bands, "bias": torch.zeros(3)})

    def forward(self, x):
        return self.layer(self.before(x.flatten(1)))

def plain():
    return Around(lambda x: x)

def noisy():
    return Around(lambda x: x + 0.05 * torch.randn_like(x))

def rounding():
    return Around(lambda x: (16 * x).round() / 16)

class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.head = nn.GRU(6, 4, batch_first=True), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.rows(x[:, 0])[0][:, -1]) + x.reshape(-1, 3, 12).sum(2)

class Outside(Opaque):
    def __init__(self):
        super().__init__("elsewhere", "outside", "logits")

    def scores(self, x):
        return x.reshape(-1, 3, 12).sum(2).numpy()

def eager_attack(model, x, y, region):
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    model(x)
    return region.lower

def attack(model, x, y, region):
    return region.steepest(-model(x)[:, :1, None, None].sign() * torch.ones_like(x))

def aggregate(updates, sizes):
    return sizes / sizes.sum() @ updates

def train(model, x, y):
    nn.functional.cross_entropy(model(x), y).backward()
    for weight in model.parameters():
        weight.data -= weight.grad
"""
IMAGE = {"input_shape": [1, 6, 6], "classes": 3}
CNN = {"type": "cnn", **IMAGE, "channels": [3], "hidden": [8]}
LINEAR = {"type": "linear", **IMAGE}
NORMALIZE = [{"normalize": {"mean": 0.4, "std": 0.25}}]
TRAINED, PLAIN = {"path": "cnn/manifest.json"}, {"factory": "own.py:plain"}
LINF, L2 = {"norm": "linf", "eps": 0.17}, {"norm": "l2", "eps": 0.8}
PATCH = {"type": "patch", "size": 3}
GEOMETRIC = {"type": "geometric", "translate": {"max": 1.5, "step": 0.5}}
TABULAR = {
    "type": "tabular",
    "features": [{"columns": [0], "eps": 1, "integer": True}, {"columns": [1, 2], "one_hot": True}],
}


def pipeline(model, **keys):
    return {"model": model, "input": {"range": [0, 1]}} | keys


def recipe(net=CNN, data="train.npz", **training):
    return {
        "pipeline": pipeline({"architecture": net}, steps=NORMALIZE if data == "train.npz" else []),
        "data": {"path": data},
        "training": {"epochs": 1, "lr": 0.02} | ({"batch_size": 16} if data == "train.npz" else {}) | training,
    }


def private(method, net=CNN, **privacy):
    return recipe(net, privacy={"method": method, "noise_multiplier": 0, "delta": 1e-4, "insecure_seed": 0} | privacy)


def spec(model, kind, data="test.npz", around=(), **claim):
    return {
        "pipeline": pipeline(model, **dict(around)),
        "data": {"path": data} if isinstance(data, str) else data,
        "claims": [{"name": "claim", "kind": kind} | claim],
    }


def robustness(perturbation, model=TRAINED, **claim):
    quick = {"attack": {"effort": "quick"}, "certify": {"effort": "quick"}}
    return spec(model, "robustness", perturbation=perturbation, **quick | claim)


def limited(level, perturbation, queries=60, **claim):
    surrogates = {"surrogates": [pipeline(PLAIN)]} if level == "transfer" else {}
    access = {"level": level, "queries": queries} | surrogates
    return robustness(perturbation, access=access, **{"certify": {"method": "none"}} | claim)


def random_model(success, **claim):
    return robustness(LINF, {"factory": "own.py:noisy"}, success=success, monte_carlo={"draws": 100}, **claim)


def smoothed(perturbation, **claim):
    return robustness(perturbation, PLAIN, around={"smoothing": {"sigma": 0.5}}, monte_carlo={"draws": 500}, **claim)


def on_table(make, *args, **claim):
    return make(*args, model={"path": "table/manifest.json"}, data="table.npz", **claim)


FEW_STEPS = {"method": ["fgsm", "pgd"], "steps": 3}
ROBUSTNESS = {
    "linf": robustness(LINF),
    "l2 curve": robustness({"norm": "l2", "eps": [0.1, 3]}),
    "l1": robustness({"norm": "l1", "eps": 3}),
    "l0": robustness({"norm": "l0", "eps": 6}),
    "8 bits": robustness(L2 | {"quantize": "8bit"}, certify={"method": "ibp"}),
    "patch": robustness(PATCH),
    "geometric": robustness(GEOMETRIC),
    "union": robustness(
        {
            "type": "union",
            "sets": [{"type": "photometric", "brightness": 0.3, "contrast": 0.5}, PATCH | {"position": [0, 0]}],
        }
    ),
    "tabular": on_table(robustness, TABULAR),
    "linear": robustness(LINF, PLAIN, success={"goal": "targeted", "target": 1}),
    "decision": robustness(
        LINF, around={"decision": {"positive": 1, "threshold": 0.3}, "reject": {"below_confidence": 0.4}}
    ),
    "top two": robustness(LINF, success={"top_k": 2}),
    "classic": robustness(LINF, attack=FEW_STEPS | {"function": "own.py:attack"}),
    "masked": robustness(
        {"norm": "linf", "eps": 0.3}, {"factory": "own.py:rounding"}, around={"steps": [{"jpeg": 90}]}
    ),
    "resized": robustness(LINF, PLAIN, around={"steps": [{"resize": 8}, {"center_crop": 6}, {"clamp": [0, 1]}]}),
    "alpha_crown": robustness(LINF | {"eps": 0.12}, certify={"method": "alpha_crown", "effort": "quick"}),
    "branch_and_bound": robustness(LINF | {"eps": 0.12}, certify={"method": "branch_and_bound", "effort": "quick"}),
    "calibrated": robustness(LINF, around={"calibrator": "calibration/claim/irm.json"}, attack=FEW_STEPS),
    "onnx": robustness(LINF, {"path": "shapes.onnx"}, attack=FEW_STEPS),
    "recurrent": robustness(LINF, {"factory": "own.py:Recurrent"}, attack=FEW_STEPS),
    "scores linf": limited("scores", {"norm": "linf", "eps": [0.05, 0.3]}),
    "scores l2": limited("scores", L2, 200),
    "scores patch": limited("scores", PATCH),
    "scores geometric": limited("scores", GEOMETRIC, 20),
    "scores own": limited("scores", LINF, attack={"method": "none", "function": "own.py:attack"}),
    "labels linf": limited("labels", LINF, 150),
    "labels l2": limited("labels", L2, 150, success={"goal": "targeted", "target": 1}),
    "labels l0": limited("labels", {"norm": "l0", "eps": 3}),
    "labels tabular": on_table(limited, "labels", TABULAR),
    "transfer": limited("transfer", LINF, 10),
    "transfer geometric": limited("transfer", GEOMETRIC, 10),
    "distribution": random_model({"mode": "distribution", "threshold": 0.5}),
    "one draw": random_model({"mode": "one_draw"}, attack=FEW_STEPS),
    "smoothed": smoothed(L2),
    "smoothed curve": smoothed({"norm": "l2", "eps": [0.2, 0.8]}, attack=FEW_STEPS),
}

AUGMENT = {"flip": True, "crop": 1, "rotate": 5, "cutout": 2}
PUBLIC = {"public_data": {"path": "others.npz"}}
CONVEX = {"regularization": 0.1, "row_norm": 1}
GRAPH = {"input_shape": [40], "classes": 3}
RECIPES = {
    "plain": recipe(precision="float32", optimizer="sgd", max_grad_norm=1) | {"validation": {"path": "test.npz"}},
    "resnet": recipe({"type": "resnet", **IMAGE, "channels": [2, 4], "blocks": 1}, augment=AUGMENT),
    "adversarial": recipe(CNN | {"dropout": 0.1}, noise={"sigma": 0.1}, adversarial={"perturbation": L2, "steps": 2}),
    "recurrent": recipe(adversarial={"perturbation": LINF, "steps": 1}, batch_size=48)
    | {"pipeline": pipeline({"factory": "own.py:Recurrent"})},
    "dp_sgd": private("dp_sgd", CNN | {"norm": "group", "activation": "tanh"}, **PUBLIC),
    "gep": private("gep", basis=6, **PUBLIC),
    "gradient perturbation": private("gradient_perturbation", LINEAR, **CONVEX),
    "objective perturbation": private("objective_perturbation", LINEAR, noise_multiplier=None, epsilon=1, **CONVEX),
    "gcn": recipe({"type": "gcn", **GRAPH}, "graph.npz")
    | {"self_training": {"stages": 2, "calibrator": "temperature"}},
    "gat": recipe({"type": "gat", **GRAPH, "heads": 2}, "graph.npz"),
}

STAND_IN = {"data": {"path": "train.npz", "public": True}, "canaries": 20}
DECLARED = {"type": "dp_sgd", "sampling": "poisson", "noise_multiplier": 5, "sample_rate": 1, "steps": 1}
AGGREGATORS = ["median", "sign", "foolsgold", "krum", {"type": "function", "function": "own.py:aggregate"}]
OTHER_CLAIMS = {
    "calibration": spec(TRAINED, "calibration", "others.npz", calibrators=["temperature", "irm"]),
    "cagcn": spec({"path": "gcn/manifest.json"}, "calibration", "graph.npz", calibrators=["cagcn"]),
    "membership": spec(
        TRAINED,
        "membership",
        members={"path": "train.npz"},
        non_members={"path": "others.npz"},
        attacks=["threshold", "label_only", "lira"],
        copies=2,
        shadows={"count": 2, "training": {"epochs": 1, "precision": "float32"}},
        references=[{"model": PLAIN}],
    ),
    "canaries in a recipe": spec(TRAINED, "differential_privacy", delta=1e-4, audit=STAND_IN | {"recipe": "dp.yaml"}),
    "canaries in a convex recipe": spec(
        TRAINED, "differential_privacy", delta=1e-4, audit=STAND_IN | {"recipe": "convex.yaml"}
    ),
    "canaries in a function": spec(
        PLAIN,
        "differential_privacy",
        delta=1e-4,
        mechanism=DECLARED,
        audit=STAND_IN | {"function": "own.py:train", "access": "black_box"},
    ),
    "federated": spec(
        {"architecture": LINEAR},
        "federated_backdoor",
        train_data={"path": "train.npz"},
        clients={"count": 5, "corrupt": 2},
        training={"rounds": 1},
        backdoor={"base_class": 0, "target_class": 1, "trigger": {"size": 3, "top": 3, "left": 0}},
        attackers=["distributed", "boost", "neurotoxin", "layer_flip"],
        defenses={"rlr": {"rlr": {"threshold": 3}, "clip": {"norm": 1, "noise": 0.01}}},
    ),
    "aggregators": spec(
        {"architecture": CNN | {"norm": "batch"}},
        "federated_backdoor",
        train_data={"path": "train.npz"},
        clients={"count": 5, "corrupt": 1},
        training={"rounds": 1, "precision": "float32"},
        backdoor={"base_class": 0, "target_class": 1, "trigger": {"size": 3, "top": 3, "left": 0}},
        attackers=["poison"],
        defenses={f"defense{number}": {"aggregate": kind} for number, kind in enumerate(AGGREGATORS)},
        explain=False,
    ),
    "extraction": {
        "pipeline": {"model": {"path": "language"}},
        "claims": [
            {
                "name": "claim",
                "kind": "extraction",
                "corpus": {"path": "corpus.txt"},
                "canaries": {"path": "canaries.jsonl", "candidates": 20},
                "sampling": {"samples": 12, "length": 4},
                "verbatim": {"prefix": 4, "suffix": 4},
            }
        ],
    },
}


class _Shapes(nn.Module):
    """Its export computes with shapes, and makes tensors from them."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(2, 3, 3)

    def forward(self, x):
        x = torch.cat([torch.ones(x.shape[0], 1, 6, 6), x * torch.arange(x.shape[3]) / x.shape[2]], 1)
        x = nn.functional.interpolate(self.layer(x).clamp(-1, 2), scale_factor=2.0)
        return x[:, [2, 0, 1]].mean((2, 3)) + torch.zeros(x.shape[0], 3)


def write_files():
    rng = np.random.default_rng(0)
    for name, count in (("train", 96), ("others", 96), ("test", 9)):
        y = np.arange(count) % 3
        brightness = rng.uniform(30, 128, (count, 1, 1, 1)) * (np.arange(6)[:, None] // 2 == y[:, None, None, None])
        np.savez(f"{name}.npz", x=np.uint8(rng.integers(0, 128, (count, 1, 6, 6)) + brightness), y=y)
    bits = rng.integers(2, size=(9, 2))
    np.savez("table.npz", x=np.float32(np.column_stack([bits, 1 - bits[:, 1], rng.random(9)])), y=bits[:, 0])
    y, part = np.arange(36) % 3, np.arange(36) // 12
    masks = {f"{name}_mask": part == number for number, name in enumerate(("train", "val", "test"))}
    edges = np.stack([np.arange(33), np.arange(3, 36)])
    np.savez("graph.npz", x=np.eye(40, dtype=np.float32)[y + 3 * (part == 1)], y=y, edge_index=edges, **masks)
    Path("own.py").write_text(OWN_CODE)
    Path("dp.yaml").write_text(yaml.safe_dump(RECIPES["dp_sgd"]))
    Path("convex.yaml").write_text(yaml.safe_dump(RECIPES["gradient perturbation"]))
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        free = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch", 3: "width"}}}
        torch.onnx.export(_Shapes(), (torch.rand(2, 1, 6, 6),), "shapes.onnx", dynamo=False, **free)
    robaudit.train(recipe(epochs=5, precision="float32"), out="cnn")
    robaudit.train(recipe({"type": "mlp", "input_shape": [4], "classes": 2, "hidden": [4]}, "table.npz"), out="table")
    robaudit.train(recipe({"type": "gcn", **GRAPH, "hidden": 4}, "graph.npz"), out="gcn")
    robaudit.run(OTHER_CLAIMS["calibration"], out="calibration")
    _write_language_model()


def _write_language_model():
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    letters = Tokenizer(models.BPE({piece: n for n, piece in enumerate(["<e>", *"abcdefgh0123456789"])}, []))
    letters.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters, bos_token="<e>", eos_token="<e>")
    sizes = {"vocab_size": 19, "n_positions": 64, "n_embd": 8, "n_layer": 1, "n_head": 2}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(
        "language"
    )
    tokenizer.save_pretrained("language")
    Path("corpus.txt").write_text("".join(f"abcd{number}efgh{number}\n" for number in range(100, 120)))
    canaries = [{"prefix": "abcd", "secret": secret, "repeats": n} for n, secret in enumerate(["987", "101"])]
    Path("canaries.jsonl").write_text("".join(json.dumps(canary) + "\n" for canary in canaries))
