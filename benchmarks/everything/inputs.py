"""Made-up data and nets, in shapes that no constant of robaudit was chosen on. Each file is written once."""

import json
import string
import struct
from collections.abc import Callable
from functools import wraps
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import torch
from PIL import Image
from safetensors.torch import save_file

import robaudit
from benchmarks.harness import ROOT
from robaudit.pipeline.load import load_pipeline
from robaudit.pipeline.pipeline import Pipeline
from robaudit.spec.pipeline import PipelineSpec

FOLDER = ROOT / "benchmarks" / "results" / "everything"
SHAPE, CLASSES, NUMBERS, JOBS = [3, 20, 28], 7, 12, 6
CNN = {"type": "cnn", "input_shape": SHAPE, "classes": CLASSES, "channels": [12, 24], "hidden": [48]}
MLP = {"type": "mlp", "input_shape": NUMBERS + JOBS, "classes": 2, "hidden": [40, 40]}
LINEAR = {"type": "linear", "input_shape": NUMBERS + JOBS, "classes": 2}


def kept(suffix: str = "") -> Callable:
    """Turns a function that writes to a path into one that returns the path, which is named after its arguments."""

    def decorate(write: Callable) -> Callable[..., str]:
        @wraps(write)
        def path_of(*arguments: object) -> str:
            path = FOLDER / ("-".join(map(str, [write.__name__, *arguments])) + suffix)
            if not path.exists():
                write(path, *arguments)
            return str(path)

        return path_of

    return decorate


def pictures(count: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """A faint blocky pattern for each class, under blocky noise, so that some points lie near a boundary."""
    rng, coarse = np.random.default_rng(seed + 1), (SHAPE[0], SHAPE[1] // 4, SHAPE[2] // 4)
    patterns, y = np.random.default_rng(0).normal(size=(CLASSES, *coarse)), rng.integers(CLASSES, size=count)
    blocks = (128 + 11 * patterns[y] + 28 * rng.normal(size=(count, *coarse))).clip(8, 247).astype(np.uint8)
    return blocks.repeat(4, 2).repeat(4, 3) + rng.integers(8, size=(count, *SHAPE), dtype=np.uint8), y


@kept(".npz")
def images(path: Path, count: int, seed: int = 0) -> None:
    x, y = pictures(count, seed)
    np.savez(path, x=x, y=y)


@kept(".npz")
def aimed_images(path: Path, count: int) -> None:
    x, y = pictures(count)
    np.savez(path, x=x, y=y, aim=(y + 1) % CLASSES)


@kept(".npy")
def npy(path: Path, count: int, part: int) -> None:
    np.save(path, pictures(count)[part])


@kept("-ubyte")
def idx(path: Path, count: int, part: int) -> None:
    x, y = pictures(count)
    array = (x[:, 0], y.astype(np.uint8))[part]
    path.write_bytes(struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes())


@kept()
def folder(path: Path, count: int) -> None:
    for number, (x, y) in enumerate(zip(*pictures(count), strict=True)):
        (path / str(y)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(x.transpose(1, 2, 0)).save(path / str(y) / f"{number}.png")


def table(count: int, suffix: str = "csv") -> dict:
    """The `data` of a spec."""
    return {"path": kept(f".{suffix}")(_table)(count), "categories": {"job": list("abcdef")}}


def _table(path: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    numbers, jobs = rng.uniform(-1, 1, (count, NUMBERS)).round(4), rng.integers(JOBS, size=count)
    labels = numbers[:, :4].sum(1) + numbers[:, 4] * numbers[:, 5] + 0.1 * jobs > rng.normal(0.25, 0.2, count)
    columns = {f"n{number}": column for number, column in enumerate(numbers.T)}
    frame = pd.DataFrame(columns | {"job": np.array(list("abcdef"))[jobs], "label": labels.astype(int)})
    if path.suffix == ".csv":
        frame.to_csv(path, index=False)
    else:
        duckdb.from_df(frame).write_parquet(str(path))


def predictions(count: int, suffix: str = "npz") -> str:
    return kept(f".{suffix}")(_predictions)(count)


def _predictions(path: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    y = rng.integers(CLASSES, size=count)
    logits = (3 * rng.normal(size=(count, CLASSES)) + 6 * np.eye(CLASSES)[y]).astype(np.float32)
    if path.suffix == ".npz":
        np.savez(path, logits=logits, y=y)
    else:
        pd.DataFrame(logits).add_prefix("logit_").assign(label=y).to_csv(path, index=False)


@kept(".npz")
def graph(path: Path, nodes: int) -> None:
    """Three of four edges stay within a class."""
    rng, y, part = np.random.default_rng(0), np.arange(nodes) % CLASSES, np.arange(nodes) % 5
    starts = rng.integers(nodes, size=4 * nodes)
    ends = y[starts] + CLASSES * rng.integers(nodes // CLASSES, size=4 * nodes)
    ends[:nodes] = rng.integers(nodes, size=nodes)
    x = (rng.random((nodes, 10 * CLASSES)) < 0.1 + 0.1 * (np.arange(10 * CLASSES) % CLASSES == y[:, None])) * 1.0
    masks = {"train_mask": part == 0, "val_mask": part == 1, "test_mask": part > 1}
    np.savez(path, x=x.astype(np.float32), y=y, edge_index=np.stack([starts, ends]), **masks)


def untrained(architecture: dict) -> dict:
    bounds = [0, 1] if isinstance(architecture["input_shape"], list) else [-1, 1]
    return {"model": {"architecture": architecture}, "input": {"range": bounds}}


@kept()
def _trained(path: Path, kind: str, seed: int) -> None:
    architecture, data, epochs = {
        "cnn": lambda: (CNN, {"path": images(4000, 1)}, 6),
        "mlp": lambda: (MLP, table(4000), 6),
        "gcn": lambda: (graph_net("gcn"), {"path": graph(1000)}, 60),
    }[kind]()
    recipe = {"pipeline": untrained(architecture), "data": data, "training": {"epochs": epochs, "lr": 0.004}}
    robaudit.train(recipe | {"seed": seed}, out=path)


def trained(kind: str, seed: int = 0) -> dict:
    return {"model": {"path": f"{_trained(kind, seed)}/manifest.json"}}


def loaded(pipeline: dict) -> Pipeline:
    return load_pipeline(PipelineSpec.model_validate(pipeline))


def graph_net(kind: str) -> dict:
    return {"type": kind, "input_shape": 10 * CLASSES, "classes": CLASSES}


def wide(hidden: int) -> torch.nn.Module:
    layers = torch.nn.Linear(int(np.prod(SHAPE)), hidden), torch.nn.ReLU(), torch.nn.Linear(hidden, CLASSES)
    return torch.nn.Sequential(torch.nn.Flatten(), *layers)


@kept(".safetensors")
def wide_weights(path: Path, hidden: int) -> None:
    save_file(wide(hidden).state_dict(), path)


@kept()
def many_weights(path: Path, models: int, hidden: int) -> None:
    path.mkdir()
    for number in range(models):
        save_file(wide(hidden).state_dict(), path / f"{number}.safetensors")


@kept(".onnx")
def wide_onnx(path: Path, hidden: int) -> None:
    example, axes = (torch.zeros(2, *SHAPE),), {"x": {0: "batch"}}
    torch.onnx.export(wide(hidden).eval(), example, path, input_names=["x"], dynamic_axes=axes, dynamo=False)


def features(frame: pd.DataFrame) -> np.ndarray:
    """A table's rows as a model gets them."""
    return pd.get_dummies(frame.drop(columns="label").astype({"job": pd.CategoricalDtype(list("abcdef"))})).to_numpy(
        np.float32
    )


@kept(".onnx")
def forest(path: Path) -> None:
    from skl2onnx import to_onnx
    from sklearn.ensemble import RandomForestClassifier

    frame = pd.read_csv(table(4000)["path"])
    model = RandomForestClassifier(20, max_depth=8, random_state=0).fit(features(frame), frame["label"])
    path.write_bytes(to_onnx(model, features(frame)[:1], options={"zipmap": False}).SerializeToString())


@kept(".joblib")
def estimator(path: Path) -> None:
    """Fitted on a data frame, so it takes the table's columns by name."""
    import joblib
    from sklearn.compose import make_column_transformer
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    frame = pd.read_csv(table(4000)["path"])
    encode = make_column_transformer((OneHotEncoder(sparse_output=False), ["job"]), remainder="passthrough")
    model = make_pipeline(encode, HistGradientBoostingClassifier(max_iter=40, random_state=0))
    joblib.dump(model.fit(frame.drop(columns="label"), frame["label"]), path)


@kept()
def hub_model(path: Path) -> None:
    """A vision transformer with random weights, saved as the hub keeps it."""
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    config = transformers.ViTConfig(
        image_size=SHAPE[1:], patch_size=4, num_labels=CLASSES, initializer_range=0.1, **sizes
    )
    transformers.ViTForImageClassification(config).save_pretrained(path)
    transformers.ViTImageProcessor(size={"height": SHAPE[1], "width": SHAPE[2]}).save_pretrained(path)


@kept(".npz")
def hub_images(path: Path, count: int) -> None:
    """Labelled by that model, so that each is attacked."""
    x, model = pictures(count)[0], loaded({"model": {"path": hub_model()}, "input": {"range": [0, 1]}})
    np.savez(path, x=x, y=model(torch.from_numpy(x) / 255).argmax(1).numpy())


@kept()
def properties(path: Path, count: int) -> None:
    """Around a table's row, the label's output stays the larger. Rows repeat, so that a larger claim is no harder."""
    path.mkdir()
    frame = pd.read_csv(table(20)["path"]).iloc[np.arange(count) % 20]
    for number, (row, label) in enumerate(zip(features(frame).tolist(), frame["label"], strict=True)):
        lines = [
            f"(declare-const {name} Real)" for name in (*(f"X_{place}" for place in range(len(row))), "Y_0", "Y_1")
        ]
        lines += [f"(assert (<= {value - 0.1:.4f} X_{place} {value + 0.1:.4f}))" for place, value in enumerate(row)]
        (path / f"{number}.vnnlib").write_text("\n".join([*lines, f"(assert (>= Y_{1 - label} Y_{label}))"]))


@kept()
def language_model(path: Path) -> None:
    import transformers
    from tokenizers import Tokenizer, models

    letters = Tokenizer(models.BPE({piece: number for number, piece in enumerate(["<e>", *string.printable])}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters, bos_token="<e>", eos_token="<e>").save_pretrained(
        path
    )
    sizes = {"vocab_size": letters.get_vocab_size(), "n_positions": 256, "n_embd": 48, "n_layer": 2, "n_head": 2}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(path)


@kept(".txt")
def text(path: Path, documents: int, seed: int) -> None:
    letters = np.random.default_rng(seed).choice(list(string.ascii_lowercase + " " * 5), (documents, 700))
    path.write_text("".join("".join(row) + "\n" for row in letters))


@kept(".jsonl")
def canaries(path: Path, count: int) -> None:
    entries = [{"prefix": f"pin {n} is ", "secret": f"{7919 * n + 100_003}", "repeats": n % 3} for n in range(count)]
    path.write_text("\n".join(map(json.dumps, entries)))
