"""Read an ONNX file, translate the operators that its output needs, and fold the constants."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from google.protobuf.message import DecodeError
from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    external_data_helper,
    inliner,
    numpy_helper,
)
from torch import Tensor

from robaudit.errors import InputError, first_line
from robaudit.execution.hashing import hash_file, hash_values
from robaudit.pipeline.memory import raise_if_machine_failed
from robaudit.pipeline.onnx import arithmetic, layers, resize, shapes  # noqa: F401  (they fill TRANSLATIONS)
from robaudit.pipeline.onnx.external import check_external, load_external
from robaudit.pipeline.onnx.limits import TooLarge, Watched, check_inlining, check_shapes, check_values
from robaudit.pipeline.onnx.module import Call, OnnxModel, Signature, draws
from robaudit.pipeline.onnx.recurrent import RECURRENT
from robaudit.pipeline.onnx.registry import TRANSLATIONS, Operator, Untranslatable, torch_dtype

_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)
_OPSETS = range(7, 30)
"""Before these, broadcasting, PRelu, dropout and batch norm had other meanings; later ones may have too."""
_FLAGS = {"allowzero", "ceil_mode", "exclude_outside", "keepdims", "noop_with_empty_axes", "saturate"}
"""Runtimes disagree on whether any other number means yes."""
_FOLDED_COPIES = 4
"""Weights may be cast, dequantised or transposed on their way to a layer."""
_OTHER_WAY = "export the model without it, or name the Python model with `factory` and `weights`"


class NotTranslated(InputError):
    """The file may be sound, but has no faithful form in torch."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path}: robaudit cannot run {reason}; {_OTHER_WAY}")
        self.path, self.reason = path, reason

    def __reduce__(self) -> tuple[Any, ...]:
        return NotTranslated, (self.path, self.reason)


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Whatever goes wrong in the block is a fault of the file."""
    try:
        yield
    except Untranslatable as error:
        raise NotTranslated(path, str(error)) from None
    except TooLarge as error:
        raise InputError(error.at(path)) from None
    except InputError:
        raise
    except Exception as error:  # a damaged attribute or constant can raise nearly anything
        raise_if_machine_failed(error)
        raise InputError(f"{path}: the ONNX graph is damaged ({first_line(error)}); export it again") from error


def translate(model: ModelProto, path: Path) -> OnnxModel:
    with blaming(path):
        return _as_module(model, path)


def _as_module(model: ModelProto, path: Path) -> OnnxModel:
    signature = _signature(model.graph, path)
    nodes = _needed(model.graph, signature.output)
    opset = opset_of(model)
    check_nodes(nodes, opset)
    used = {name for node in nodes for name in node.input}
    stored = [tensor for tensor in model.graph.initializer if tensor.name in used]
    names = [signature.input, *(tensor.name for tensor in stored), *(name for node in nodes for name in node.output)]
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise ValueError(f"{count} values are named {name!r}")
    values = {tensor.name: read_tensor(tensor, path) for tensor in stored}
    calls = translate_nodes(nodes, values, opset, path)
    _check_wiring(calls, {*values, signature.input}, signature.output)
    constants = {name: values[name] for call in calls for name in call.inputs if name in values}
    wiring = [[node.op_type, list(node.input), list(node.output)] for node in nodes]
    attributes = [attribute.SerializeToString() for node in nodes for attribute in node.attribute]
    integers = {name: value.numpy() for name, value in constants.items() if value.dtype == torch.int64}
    return OnnxModel(calls, constants, signature, hash_values(opset, wiring, integers, *attributes))


def parse(path: Path) -> ModelProto:
    hash_file(path)
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except (DecodeError, UnicodeDecodeError):
        model = ModelProto()
    if model.graph.output and model.opset_import:
        with blaming(path):
            check_shapes(model.graph)
            check_inlining(model)
            _unzip_maps(model.graph)
            model = inliner.inline_local_functions(model) if model.functions else model
            check_external(model, path)
            return model
    if path.suffix.lower() in (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".tar", ".th"):
        raise InputError(
            f"{path}: `path` takes an ONNX file; for a checkpoint write "
            f"`model: {{factory: nets.py:build, weights: {path.name}}}`"
        )
    raise InputError(f"{path}: not a complete ONNX file; it may be truncated or a Git LFS pointer, so fetch it again")


def _unzip_maps(graph: GraphProto) -> None:
    """skl2onnx ends a classifier with a list of maps from class to probability; take the matrix that it is made of."""
    matrices = {name: node.input[0] for node in graph.node if node.op_type == "ZipMap" for name in node.output}
    for output in graph.output:
        if output.name in matrices:
            output.CopyFrom(onnx.helper.make_tensor_value_info(matrices[output.name], TensorProto.FLOAT, None))


def graph_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    initialized = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in initialized]


def declared_shape(value: ValueInfoProto) -> tuple[int | None, ...] | None:
    return tuple(axis.dim_value if axis.dim_value > 0 else None for axis in value.type.tensor_type.shape.dim) or None


def scores_output(graph: GraphProto, path: Path) -> str:
    outputs = [value.name for value in graph.output if value.type.tensor_type.elem_type in _FLOATS]
    if not outputs:
        raise InputError(f"{path}: no output is a floating-point tensor; export the scores, not the labels")
    return "logits" if "logits" in outputs else outputs[0]


def _signature(graph: GraphProto, path: Path) -> Signature:
    inputs, output = graph_inputs(graph), scores_output(graph, path)
    if len(inputs) != 1 or (kind := inputs[0].type.tensor_type.elem_type) not in _FLOATS:
        raise Untranslatable(f"a graph that takes {'several inputs' if inputs[1:] else 'no floating-point tensor'}")
    return Signature(inputs[0].name, declared_shape(inputs[0]), torch_dtype(kind), output)


def _needed(graph: GraphProto, output: str) -> list[NodeProto]:
    wanted, nodes = {output}, []
    for node in reversed(graph.node):
        if wanted.intersection(node.output):
            wanted.update(name for name in node.input if name)
            nodes.append(node)
    return nodes[::-1]


def opset_of(model: ModelProto) -> int:
    return next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), _OPSETS[0])


def check_nodes(nodes: Sequence[NodeProto], opset: int) -> None:
    """An attribute that a translation does not look for must not pass unnoticed."""
    if unknown := sorted({node.op_type for node in nodes if not _is_known(node)}):
        raise Untranslatable(f"the ONNX operator {', '.join(unknown)}")
    if opset not in _OPSETS:
        raise Untranslatable(f"opset {opset} (only {_OPSETS[0]} to {_OPSETS[-1]})")
    for node in nodes:
        schema = onnx.defs.get_schema(node.op_type, opset, node.domain.removesuffix("ai.onnx"))
        if not schema.min_input <= len(node.input) <= schema.max_input:
            raise Untranslatable(f"{node.op_type} with {len(node.input)} inputs in opset {opset}")
        known = schema.attributes
        for attribute in node.attribute:
            if attribute.name not in known or attribute.type != known[attribute.name].type.value:  # type: ignore[attr-defined]
                raise Untranslatable(f"{node.op_type} with the attribute {attribute.name!r} in opset {opset}")
            if attribute.name in _FLAGS and attribute.i not in (0, 1):
                raise Untranslatable(f"{node.op_type} with {attribute.name} = {attribute.i}, which is neither 0 nor 1")


def _is_known(node: NodeProto) -> bool:
    domains = ("ai.onnx.ml",) if node.op_type == "Scaler" else ("", "ai.onnx")
    return node.domain in domains and (node.op_type == "Constant" or node.op_type in TRANSLATIONS)


def translate_nodes(nodes: Sequence[NodeProto], constants: dict[str, Tensor], opset: int, path: Path) -> list[Call]:
    """The calls that depend on the input. The others are run now, and their results join `constants`."""
    calls, watch = [], Watched()
    stored, folded = sum(value.numel() for value in constants.values()), 0
    for node in nodes:
        attributes = {attribute.name: _attribute(attribute, path) for attribute in node.attribute}
        if node.op_type == "Constant":
            ((kind, value),) = attributes.items()
            constants[node.output[0]] = torch.as_tensor(value, dtype=torch.int64 if "int" in kind else None)
            continue
        try:
            kernel = TRANSLATIONS[node.op_type](Operator(attributes, opset, len(node.output)))
            # Further outputs (pooling indices, dropout masks) are not computed; a graph that uses one is refused.
            outputs = tuple(node.output if node.op_type in ("Split", *RECURRENT) else node.output[:1])
            call = Call(node.op_type, kernel, tuple(node.input), outputs)
            if draws(node.op_type, node.input) or not all(name in constants for name in node.input if name):
                calls.append(call)
                continue
            values: dict[str, Any] = {name: constants.get(name) for name in node.input}
            with torch.inference_mode(False), watch:
                call.run(values)
        except Untranslatable as error:
            raise Untranslatable(f"{node.op_type} with {error}") from None
        except (RuntimeError, TypeError, IndexError) as error:  # torch lacks some of ONNX's types and empty cases
            raise_if_machine_failed(error)
            raise Untranslatable(f"{node.op_type} on these constants ({first_line(error)})") from None
        constants.update({name: values[name] for name in outputs if name})
        folded += sum(values[name].numel() for name in outputs if name)
        check_values(folded, extra=_FOLDED_COPIES * stored)
    return calls


def _check_wiring(calls: list[Call], known: set[str], output: str) -> None:
    if not any(output in call.outputs for call in calls):
        raise Untranslatable("a graph whose output is not computed from its input")
    for call in calls:
        for name in set(call.inputs) - known - {""}:
            raise Untranslatable(f"{call.operator} on {name!r}, which is not the main output of an earlier node")
        known.update(call.outputs)


def _attribute(attribute: AttributeProto, path: Path) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, TensorProto):
        return read_tensor(value, path)
    if attribute.name in ("sparse_value", "value_string", "value_strings"):
        raise Untranslatable("a constant that is sparse or text")
    return value.decode() if isinstance(value, bytes) else value


def read_tensor(proto: TensorProto, path: Path) -> Tensor:
    dtype = torch_dtype(proto.data_type)
    if external_data_helper.uses_external_data(proto):
        load_external(proto, path)
    array = numpy_helper.to_array(proto)
    check_values(math.prod(max(1, size) for size in array.shape), extra=array.size)  # An empty one has any shape.
    return torch.tensor(array.astype(np.float32) if dtype == torch.bfloat16 else array).to(dtype)
