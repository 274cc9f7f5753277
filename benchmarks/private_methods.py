"""The private trainers against each other: the three convex methods beside diffprivlib, and GEP beside DP-SGD.

python -m benchmarks.private_methods [convex] [speed] [gep]

Every method gets the same number of trial settings, judged on points that are neither trained on nor tested on.
"""

from benchmarks.harness import ROOT, SHARED, publish, timed, use_peer  # isort: skip

import csv
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.fashion_mnist import read_split
from robaudit.data.dataset import Dataset, grey_levels
from robaudit.spec.pipeline import PipelineSpec
from robaudit.spec.recipe import Training
from robaudit.training.job import new_rule
from robaudit.training.loop import fit

DIFFPRIVLIB = "diffprivlib", "diffprivlib==0.6.6", "scikit-learn==1.7.2"
DELTA, SEEDS, TUNING_SEEDS, ROW_NORM = 1e-5, 20, 4, 3.3
REGULARIZATIONS = 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1
# Scales that anyone could name without seeing the table.
NUMBERS = {"age": 100, "education_num": 16, "capital_gain": 10_000, "capital_loss": 5000, "hours_per_week": 100}
CATEGORIES = "workclass", "education", "marital_status", "occupation", "relationship", "race", "sex", "native_country"
CONVEX = {
    "output, pure": {"method": "output_perturbation", "delta": 0},
    "output, Gaussian": {"method": "output_perturbation", "delta": DELTA},
    "objective": {"method": "objective_perturbation", "delta": 0},
    "gradient": {"method": "gradient_perturbation", "delta": DELTA},
}
GEP = {"method": "gep", "clip_norm": 1.0, "residual_clip_norm": 0.4, "basis": 120}
DEEP = {"DP-SGD": {"method": "dp_sgd", "clip_norm": 1.0}, "GEP": GEP, "biased GEP": GEP | {"residual": "dropped"}}
LEARNING_RATES = 0.15, 0.4, 1.0


def train(pipeline, training, x, y, seed=0):
    """The learner, and what the run records of itself."""
    rule = new_rule(PipelineSpec(**pipeline), Training(**training), Dataset(Path(), x, y, np.arange(len(y))), seed)
    return rule.learner, rule.finish(fit(rule, seed).steps_charged)


def answers(learner, x):
    return learner.predict(torch.from_numpy(x)).argmax(1).numpy()


def within_norm(x):
    limit = (0.999 * ROW_NORM**2 - 1) ** 0.5
    return np.ascontiguousarray(x * np.minimum(1, limit / np.linalg.norm(x, axis=1, keepdims=True)))


def read_adult():
    """Adult (Becker and Kohavi, UCI, CC BY 4.0), shuffled, with rows already within the norm that all methods use."""
    with (SHARED / "data" / "tabular" / "adult.csv").open() as file:
        table = list(csv.DictReader(file))
    columns = [[min(1, float(row[name]) / scale) for row in table] for name, scale in NUMBERS.items()]
    for name in CATEGORIES:
        columns += [[row[name] == value for row in table] for value in sorted({row[name] for row in table})]
    x, order = np.array(columns, np.float32).T, np.random.default_rng(0).permutation(len(table))
    return within_norm(x[order]), np.array([row["income"] == ">50K" for row in table], np.int64)[order]


def our_logistic(privacy, x, y, epsilon, regularization, public=None):
    net = {"type": "linear", "input_shape": x.shape[1], "classes": int(y.max()) + 1}
    privacy = privacy | {"epsilon": epsilon, "regularization": regularization, "row_norm": ROW_NORM}
    privacy |= {"public_data": {"path": public}} if public else {}
    # The step is 1 over the loss's smoothness; more budget pays for more steps.
    training = {"epochs": round(100 * epsilon**0.75), "optimizer": "sgd", "lr": 4 / ROW_NORM**2, "privacy": privacy}
    learner, record = train({"model": {"architecture": net}, "input": {"range": [0, 1]}}, training, x, y)
    return partial(answers, learner), record


def peer_logistic(x, y, epsilon, regularization, public=None):
    from diffprivlib.models import LogisticRegression

    settings = {"data_norm": np.sqrt(ROW_NORM**2 - 1), "C": 1 / (len(y) * regularization), "max_iter": 1000}
    return LogisticRegression(epsilon=epsilon, **settings).fit(x.astype(np.float64), y).predict, {}


def convex(folder):
    use_peer(*DIFFPRIVLIB)
    (x, tune_x, test_x), (y, tune_y, test_y) = (np.split(array, [7000, 8000]) for array in read_adult())
    np.savez(folder / "public.npz", x=tune_x)
    trainers = {name: partial(our_logistic, privacy, x, y) for name, privacy in CONVEX.items()}
    trainers["diffprivlib (objective)"] = partial(peer_logistic, x, y)
    rows = []
    for epsilon in (0.1, 0.5, 1.0):
        for name, trainer in trainers.items():
            tuned = {
                value: np.mean([trainer(epsilon, value)[0](tune_x) == tune_y for _ in range(TUNING_SEEDS)])
                for value in REGULARIZATIONS
            }
            best = max(tuned, key=tuned.get)
            runs = [timed(partial(trainer, epsilon, best)) for _ in range(SEEDS)]
            scores = [100 * np.mean(predict(test_x) == test_y) for (predict, _), _ in runs]
            row = {"epsilon": epsilon, "method": name, "accuracy %": f"{np.mean(scores):.1f} ± {np.std(scores):.1f}"}
            row |= {"lambda": best, "cpu ms": round(1000 * np.median([seconds for _, seconds in runs]))}
            if curvature := trainer(epsilon, best, folder / "public.npz")[1].get("curvature"):
                row |= {"minimum curvature": curvature["minimum"], "expected curvature": curvature["expected"]}
            rows.append(row)
    publish("private_convex", [*rows, {"method": "always the larger class", "accuracy %": 100 * np.mean(test_y == 0)}])


def speed(folder):
    """Objective perturbation at ε = 1 and equal λ. Our time includes building the model and the run's record."""
    use_peer(*DIFFPRIVLIB)
    (x, y), (images, labels) = read_adult(), read_split("train")
    images = within_norm(grey_levels((0, 1))[images[:20_000]].reshape(20_000, -1))
    cases = {
        "Adult": (x[:7000], y[:7000], 15),
        "Fashion-MNIST, two classes": (images, labels[:20_000] % 2, 3),
        "Fashion-MNIST, ten classes": (images, labels[:20_000], 1),
    }
    rows, trainers = [], (partial(our_logistic, CONVEX["objective"]), peer_logistic)
    for name, (x, y, repeats) in cases.items():
        for value in (0.03, 0.003):
            times = [[timed(partial(trainer, x, y, 1, value))[1] for trainer in trainers] for _ in range(repeats)]
            ours, theirs = 1000 * np.median(times, 0)
            row = {"data": name, "shape": x.shape, "lambda": value}
            rows.append(row | {"ms": ours, "diffprivlib ms": theirs, "ratio": theirs / ours})
    publish("private_convex_speed", rows)


def gep(folder):
    (x, y), (test_x, test_y) = ((grey_levels((0, 1))[x], y) for x, y in map(read_split, ("train", "test")))
    np.savez(folder / "public.npz", x=x[-300:])
    pipeline = {"model": {"factory": f"{ROOT / 'specs/recipes/private/nets.py'}:tanh_cnn"}, "input": {"range": [0, 1]}}
    pipeline["steps"] = [{"normalize": {"mean": 0.5, "std": 0.5}}]
    rows = []
    for epsilon in (2, 8):
        for name, method in DEEP.items():
            privacy = method | {"epsilon": epsilon, "delta": DELTA, "public_data": {"path": folder / "public.npz"}}
            training = {"epochs": 5, "batch_size": 500, "optimizer": "sgd", "schedule": "cosine", "privacy": privacy}
            runs = {
                lr: timed(partial(train, pipeline, training | {"lr": lr}, x[:10_000], y[:10_000]))
                for lr in LEARNING_RATES
            }
            tuned = {lr: np.mean(answers(run[0][0], x[10_000:12_000]) == y[10_000:12_000]) for lr, run in runs.items()}
            (learner, record), seconds = runs[best := max(tuned, key=tuned.get)]
            row = {"epsilon": epsilon, "method": name, "accuracy %": 100 * np.mean(answers(learner, test_x) == test_y)}
            row |= {"lr": best, "cpu s": seconds, "stable rank": record["gradients"]["stable_rank"]}
            rows.append(row | {"parameters": record["gradients"]["parameters"]})
    publish("private_gep", rows)


if __name__ == "__main__":
    for part in sys.argv[1:] or ("convex", "speed", "gep"):
        with tempfile.TemporaryDirectory() as scratch:
            {"convex": convex, "speed": speed, "gep": gep}[part](Path(scratch))
