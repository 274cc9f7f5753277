"""An ONNX file as a model: translated if the translation agrees with onnxruntime, and else run by onnxruntime."""

import importlib.util
import json
import math
from dataclasses import replace
from pathlib import Path

import torch
from onnx import ModelProto, numpy_helper
from torch import Tensor, nn

from robaudit.errors import InputError, first_line, install_command
from robaudit.pipeline.card import Card, with_card
from robaudit.pipeline.extras import need
from robaudit.pipeline.onnx.limits import TooLarge
from robaudit.pipeline.onnx.module import OnnxModel
from robaudit.pipeline.onnx.read import (
    NotTranslated,
    blaming,
    declared_shape,
    graph_inputs,
    parse,
    scores_output,
    translate,
)
from robaudit.pipeline.onnx.runtime import RuntimeModel
from robaudit.result.findings import Diagnostic

_FEATURE_KEYS = ("feature_names", "feature_names_in_", "features")
_FREE_SIDES = (32, 224)
_LARGEST_PROBE = 1 << 23
_TOLERANCE, _COARSE_TOLERANCE = 1e-3, 5e-2


def load_onnx(path: Path) -> nn.Module:
    with blaming(path):
        return _load(parse(path), path)


def _load(proto: ModelProto, path: Path) -> nn.Module:
    card = Card(_class_names(proto), features=_feature_names(proto))
    try:
        model = translate(proto, path)
        unchecked = _check(model, proto, path)
    except NotTranslated as error:
        message = f"robaudit cannot translate {error.reason}, so the model runs in onnxruntime, without gradients."
        note = Diagnostic(code="onnxruntime", level="info", message=message)
        return with_card(_in_runtime(proto, path, error), replace(card, notes=(note,)))
    message = f"The translation of the ONNX graph was not checked against onnxruntime: {unchecked}."
    notes = (Diagnostic(code="translation_unchecked", message=message),) if unchecked else ()
    return with_card(model, replace(card, notes=notes))


def _in_runtime(proto: ModelProto, path: Path, why: NotTranslated) -> RuntimeModel:
    onnxruntime = need("onnxruntime", "onnxruntime", f"{path}: robaudit cannot translate {why.reason}, and to run it")
    try:
        return RuntimeModel(onnxruntime, proto, path)
    except InputError:
        raise
    except Exception as error:  # onnxruntime's errors have no common base.
        raise InputError(f"{why} (onnxruntime refuses it too: {first_line(error)})") from None


def _check(model: OnnxModel, proto: ModelProto, path: Path) -> str:
    """Why no comparison could be made, if so. Raises NotTranslated if the two disagree."""
    if not importlib.util.find_spec("onnxruntime"):
        return f"it is not installed; run {install_command('onnxruntime')}"
    if model.is_random:
        return "the graph draws random numbers"
    answers = _answers(model, _probes(declared_shape(graph_inputs(proto.graph)[0])))
    if not answers:
        return "the file declares no shape for its input, or a very large one"
    try:
        sound = isinstance(answers[0][1], Tensor) and _all_is_needed(proto, path)
        oracle = RuntimeModel(importlib.import_module("onnxruntime"), proto, path, optimized=False, sound=sound)
    except InputError:
        raise
    except Exception as error:
        return f"it refuses the file ({first_line(error)})"
    for probe, got in answers:
        try:
            expected = torch.from_numpy(oracle.scores(probe)).flatten()
        except TooLarge:
            raise
        except Exception as error:
            problem = f"it cannot run the graph on a test input ({first_line(error)})"
            continue
        coarse = expected.dtype == torch.float16 or any("Quantize" in node.op_type for node in proto.graph.node)
        _compare(got, expected.double(), _COARSE_TOLERANCE if coarse else _TOLERANCE, path)
        return ""
    return problem


def _all_is_needed(proto: ModelProto, path: Path) -> bool:
    """The translation skips what the scores do not need, so its run says nothing of such a part."""
    needed = {name for node in proto.graph.node for name in node.input if name} | {scores_output(proto.graph, path)}
    return all(name in needed for node in proto.graph.node for name in node.output)


def _probes(shape: tuple[int | None, ...] | None) -> list[Tensor]:
    """A dim, a bright and a signed input, with a guess for each size that the file leaves free."""
    shapes = dict.fromkeys(tuple(size or side for size in shape[1:]) for side in _FREE_SIDES) if shape else {}
    generator = torch.Generator().manual_seed(0)
    draws = (torch.rand(3, *sizes, generator=generator) for sizes in shapes if math.prod(sizes) <= _LARGEST_PROBE)
    return [torch.stack([0.2 * x[0], x[1], 4 * x[2] - 2]) for x in draws]


def _answers(model: OnnxModel, probes: list[Tensor]) -> list[tuple[Tensor, Tensor | Exception]]:
    """The first probe that the translation can run, with its output; or else every probe, with its error."""
    failures: list[tuple[Tensor, Tensor | Exception]] = []
    for probe in probes:
        try:
            with torch.no_grad():
                return [(probe, model(probe).flatten().double())]
        except TooLarge:
            raise
        except Exception as error:
            failures.append((probe, error))
    return failures


def _compare(got: Tensor | Exception, expected: Tensor, tolerance: float, path: Path) -> None:
    if isinstance(got, Exception):
        raise NotTranslated(path, f"this graph (the translation fails: {first_line(got)})")
    allowed = tolerance * float(expected.nan_to_num(0, 0, 0).abs().max()) + 1e-6
    if got.shape != expected.shape or not torch.allclose(got, expected, rtol=0, atol=allowed, equal_nan=True):
        raise NotTranslated(path, "this graph faithfully (the translation's outputs differ from onnxruntime's)")


def _feature_names(proto: ModelProto) -> tuple[str, ...]:
    """ONNX has no field for them, so people put a list into the metadata."""
    for entry in proto.metadata_props:
        if entry.key in _FEATURE_KEYS and isinstance(entry.value, str) and len(graph_inputs(proto.graph)) == 1:
            try:
                names = json.loads(entry.value)
            except (ValueError, RecursionError):
                names = [name.strip(" []'") for name in entry.value.split(",")]  # also what str() makes of a list
            if isinstance(names, list) and len(names) > 1 and all(isinstance(name, str) for name in names):
                return tuple(names)
    return ()


def _class_names(proto: ModelProto) -> tuple[str, ...]:
    """As skl2onnx stores them."""
    for attribute in (attribute for node in proto.graph.node for attribute in node.attribute):
        if attribute.name.startswith("classlabels_") and (attribute.strings or attribute.ints):
            return (*(name.decode(errors="replace") for name in attribute.strings), *map(str, attribute.ints))
    picked = {node.input[0] for node in proto.graph.node if node.op_type == "ArrayFeatureExtractor" and node.input}
    for tensor in proto.graph.initializer:
        if tensor.name == "classes" and tensor.name in picked and not tensor.external_data:
            return tuple(map(str, numpy_helper.to_array(tensor).ravel().tolist()))
    return ()
