"""Fuzzes ONNX files: `python -m fuzz.onnx_files CORPUS_FOLDER -max_total_time=600`. Needs atheris.

An input is a file. Loading it, running it and tracing it may give an InputError or no graph, and nothing else. The
limits on size are scaled down, so that libFuzzer's own limits on memory and time show any way around them. It
prints which translated operators no accepted file has used yet.
"""

import math
import random
import sys
import tempfile
import warnings
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import atheris
import numpy as np
import torch
from google.protobuf.message import DecodeError
from onnx import AttributeProto, ModelProto, TensorProto, defs, helper, numpy_helper, parser
from onnx.backend.test.case.node import collect_testcases

with atheris.instrument_imports(include=["robaudit"], enable_loader_override=False):
    from robaudit.errors import InputError
    from robaudit.pipeline.graph.ops import Unsupported
    from robaudit.pipeline.onnx import limits, load, module, runtime
    from robaudit.pipeline.onnx.registry import TRANSLATIONS
    from robaudit.pipeline.pipeline import Pipeline

INTEGERS = [0, 1, 2, 3, 5, -1, -2, -7, 100, 3000, 10**5, 2**31 - 1, 2**31, 2**40, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, 0.3, 1.0, 2.5, -1.0, 1e-9, 1e4, 1e12, 3e38, math.inf, math.nan]
WORDS = (
    b"SAME_UPPER SAME_LOWER VALID reflect edge wrap linear cubic align_corners asymmetric ceil CRD tanh \xff".split()
)
LOCATIONS = ["w.bin", "../w.bin", "link", "absent", "", ".", "a\0b"]
SMALL = 1 << 20
FURTHER_CASES = [
    "y = RandomNormalLike(x)",
    "y = RandomUniformLike(x)",
    "a = IsNaN(x) b = Not(a) c = And(a, b) d = Or(b, c) e = Xor(c, d) y = Cast <to = 1> (e)",
]
UNREACHED = set(TRANSLATIONS)


@cache
def examples() -> list[bytes]:
    """ONNX's own cases, with every input but the first stored in the file."""
    head = '<ir_version: 10, opset_import: ["" : 19, "ai.onnx.ml" : 1]> g (float[n, 3] x) => (float[] y)'
    found = [parser.parse_model(f"{head} {{ {body} }}").SerializeToString() for body in FURTHER_CASES]
    for case in collect_testcases():
        graph, inputs = case.model.graph, case.data_sets[0][0]
        ours = len(graph.node) < 30 and all(node.op_type in (*TRANSLATIONS, "Constant") for node in graph.node)
        if ours and inputs and all(isinstance(value, np.ndarray | np.generic) for value in inputs):
            first = 1 if inputs[0].dtype.kind == "f" and inputs[0].ndim else 0
            stored = zip(graph.input[first:], inputs[first:], strict=True)
            graph.initializer.extend(numpy_helper.from_array(np.asarray(value), entry.name) for entry, value in stored)
            # Only floats are taken for scores.
            graph.node.append(helper.make_node("Cast", [graph.output[0].name], ["cast"], to=TensorProto.FLOAT))
            graph.output[0].CopyFrom(helper.make_tensor_value_info("cast", TensorProto.FLOAT, None))
            if not first:  # a constant expression, such as Range, is added to an input
                graph.node.append(helper.make_node("Add", ["point", "cast"], ["sum"]))
                graph.input.insert(0, helper.make_tensor_value_info("point", TensorProto.FLOAT, ["n", 1]))
                graph.output[0].CopyFrom(helper.make_tensor_value_info("sum", TensorProto.FLOAT, None))
            del graph.input[1:], graph.output[1:]
            case.model.ir_version, case.model.opset_import[0].version = 10, min(case.model.opset_import[0].version, 24)
            found.append(case.model.SerializeToString())
    return [content for content in found if len(content) < 6000]


def _set_attribute(model: ModelProto, rng: random.Random) -> None:
    node = rng.choice(model.graph.node)
    name, known = rng.choice(sorted(defs.get_schema(node.op_type).attributes.items()))
    old = next((attribute for attribute in node.attribute if attribute.name == name), None)
    length = len(old.ints) if old and rng.random() < 0.8 else rng.choice([1, 2, 4])
    value = {
        AttributeProto.INTS: rng.choices(rng.choice([INTEGERS[:4], INTEGERS]), k=rng.choice([1, length])) * length,
        AttributeProto.FLOAT: rng.choice(FLOATS),
        AttributeProto.STRING: rng.choice(WORDS),
    }.get(known.type.value, rng.choice(INTEGERS))
    if old:
        node.attribute.remove(old)
    node.attribute.append(helper.make_attribute(name, value[:length] if isinstance(value, list) else value))


def _set_value(model: ModelProto, rng: random.Random) -> None:
    tensor = rng.choice(model.graph.initializer)
    if tensor.external_data:
        return
    values = numpy_helper.to_array(tensor).copy()
    for _ in range(rng.randint(1, 3)):
        values.flat[rng.randrange(values.size)] = rng.choice(FLOATS if values.dtype.kind == "f" else INTEGERS)
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def _damage_tensor(model: ModelProto, rng: random.Random) -> None:
    tensor = rng.choice(model.graph.initializer)
    match rng.randrange(4):
        case 3:
            tensor.dims[:], tensor.raw_data = rng.sample([0, *rng.choices(INTEGERS, k=3)], rng.randint(1, 4)), b""
        case 0:
            tensor.dims.append(rng.choice(INTEGERS))
        case 1:
            tensor.data_type = rng.randrange(30)
        case _:
            tensor.data_location = TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value=rng.choice(LOCATIONS))
            tensor.external_data.add(key=rng.choice(["offset", "length"]), value=str(rng.choice(INTEGERS)))


def _compute(model: ModelProto, rng: random.Random) -> None:
    """A stored tensor, which may be a size, becomes one that grows with the input's values or with its size."""
    graph, prefix = model.graph, f"{rng.randrange(1000)}_"
    tensor, factor = rng.choice(graph.initializer), numpy_helper.from_array(np.float32(rng.choice(FLOATS)))
    steps = [
        helper.make_node("Constant", [], [prefix + "factor"], value=factor),
        helper.make_node("ReduceMax", [graph.input[0].name], [prefix + "read"], keepdims=0)
        if rng.random() < 0.7
        else helper.make_node("Size", [graph.input[0].name], [prefix + "read"]),
        helper.make_node("Cast", [prefix + "read"], [prefix + "float"], to=TensorProto.FLOAT),
        helper.make_node("Mul", [prefix + "float", prefix + "factor"], [prefix + "large"]),
        helper.make_node("Cast", [prefix + "large"], [prefix + "cast"], to=tensor.data_type),
        helper.make_node(rng.choice(["Add", "Mul"]), [prefix + "stored", prefix + "cast"], [tensor.name]),
    ]
    tensor.name = prefix + "stored"
    for position, step in enumerate(steps):
        graph.node.insert(position, step)


def _retype(model: ModelProto, rng: random.Random) -> None:
    """A node computes in another type."""
    position, kind = rng.randrange(len(model.graph.node)), rng.choice([2, 3, 6, 7, 7, 9, 10, 11, 16])
    node = model.graph.node[position]
    for at, name in enumerate(node.input[: rng.randint(1, 3)]):
        node.input[at] = f"{name}_{position}_{at}"
        model.graph.node.insert(position, helper.make_node("Cast", [name], [node.input[at]], to=kind))


def _set_names(model: ModelProto, rng: random.Random) -> None:
    model.metadata_props.add(key="feature_names", value=rng.choice(['["a", "b"]', "a,b", "[" * 2000, "[1, {}]", ""]))


def _set_size(model: ModelProto, rng: random.Random) -> None:
    axes = model.graph.input[0].type.tensor_type.shape.dim
    rng.choice([*axes, axes[0], axes[0]] if rng.random() < 0.9 else [axes.add()]).dim_value = rng.choice(INTEGERS)


def _rewire(model: ModelProto, rng: random.Random) -> None:
    node, names = (
        rng.choice(model.graph.node),
        [name for node in model.graph.node for name in (*node.input, *node.output)],
    )
    match rng.randrange(4):
        case 0:
            node.op_type = rng.choice([*TRANSLATIONS, "ZipMap", "Constant", "Hardmax"])
        case 1:
            model.opset_import[0].version = rng.randrange(31)
        case _:
            ends, at = rng.choice([node.input, node.input, node.output]), rng.randrange(3)
            ends[at : at + 1] = rng.choices([*names, ""], k=rng.randrange(3))


def _append(model: ModelProto, rng: random.Random) -> None:
    other, prefix = ModelProto.FromString(rng.choice(examples())).graph, f"{rng.randrange(1000)}"
    joint, model.graph.output[0].name = model.graph.output[0].name, prefix + other.output[0].name
    for node in other.node:
        for ends in (node.input, node.output):
            ends[:] = [joint if name == other.input[0].name else name and prefix + name for name in ends]
    for tensor in other.initializer:
        tensor.name = prefix + tensor.name
    model.graph.node.extend(other.node)
    model.graph.initializer.extend(other.initializer)


def _make_function(model: ModelProto, rng: random.Random) -> None:
    node, name = rng.choice(model.graph.node), f"f{rng.randrange(3)}"
    model.opset_import.add(domain="own", version=1)
    model.functions.append(helper.make_function("own", name, node.input, node.output, [node], model.opset_import))
    node.CopyFrom(helper.make_node(name, list(node.input), list(node.output), domain="own"))


CHANGES = {_set_attribute: 5, _set_value: 5, _set_size: 3, _rewire: 3, _append: 3, _compute: 2, _retype: 2}
CHANGES |= {_damage_tensor: 2, _make_function: 1, _set_names: 0.2}


def mutate(data: bytes, max_size: int, seed: int) -> bytes:
    rng = random.Random(seed)
    if rng.random() < 0.15:
        return atheris.Mutate(data, max_size)
    try:
        model = ModelProto.FromString(data if rng.random() < 0.6 else rng.choice(examples()))
    except DecodeError:
        return rng.choice(examples())
    for change in rng.choices(list(CHANGES), list(CHANGES.values()), k=rng.randint(0, 3)):
        with suppress(Exception):  # the model may lack what the change needs
            change(model, rng)
    return model.SerializeToString()[:max_size]


def check(path: Path, data: bytes) -> None:
    path.write_bytes(data)
    with suppress(InputError, Unsupported):
        model = load.load_onnx(path)
        shape = [size or 4 for size in (getattr(model, "input_shape", None) or (1, 4))[1:]]
        if len(shape) < 9 and math.prod(shape) < 2000:
            # A case seldom gives one row of scores, so its output is flattened.
            model.register_forward_hook(lambda _, inputs, output: output.reshape(len(inputs[0]), -1))
            pipeline = Pipeline(model)
            pipeline.check_fits(torch.full((2, *shape), 0.5))
            graph = ModelProto.FromString(data).graph
            if isinstance(model, module.OnnxModel) and (new := UNREACHED & {node.op_type for node in graph.node}):
                UNREACHED.difference_update(new)
                print(f"operators not reached: {len(UNREACHED)}", *sorted(UNREACHED)[:8], file=sys.stderr)
            # An attack survives an exception here, but not a crash or a blow-up.
            with suppress(Exception):
                pipeline(torch.full((3, *shape), 1e4, requires_grad=True)).sum().backward()
            pipeline.graph(shape)


def _not_tried(*_: object) -> None:
    raise RuntimeError


def main() -> None:
    warnings.simplefilter("ignore")
    examples()
    with (
        tempfile.TemporaryDirectory() as name,
        patch.multiple(limits, _MOST_VALUES=SMALL, _MOST_WORK=SMALL << 12),
        patch.object(load, "_LARGEST_PROBE", SMALL >> 4),
        patch.object(module, "_LARGEST_PROBE", SMALL >> 4),
        # A process for each doubtful file is too slow. Its translation is then used unchecked.
        patch.object(runtime, "try_apart", _not_tried),
    ):
        (folder := Path(name, "model")).mkdir()
        for weights in (folder / "w.bin", folder.with_name("w.bin")):
            weights.write_bytes(bytes(64))
        (folder / "link").symlink_to(folder.with_name("w.bin"))
        options = ["-max_len=12000", "-len_control=0", "-timeout=20", "-malloc_limit_mb=512"]
        atheris.Setup([sys.argv[0], *options, *sys.argv[1:]], partial(check, folder / "m.onnx"), custom_mutator=mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
