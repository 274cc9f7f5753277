"""From a spec to a model or a whole pipeline."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from robaudit.data.trained import read_trained
from robaudit.errors import InputError
from robaudit.execution.functions import load_function
from robaudit.pipeline.calibrator import CalibratorStep
from robaudit.pipeline.card import Card, card_of
from robaudit.pipeline.checkpoint import load_weights
from robaudit.pipeline.endpoint.model import connect
from robaudit.pipeline.hub import load_image_model
from robaudit.pipeline.nets import build_net
from robaudit.pipeline.opaque import Opaque
from robaudit.pipeline.pickled import ESTIMATORS, MODULES, load_pickled
from robaudit.pipeline.pipeline import Pipeline
from robaudit.pipeline.wrappers import unwrapped
from robaudit.spec.endpoint import EndpointSpec
from robaudit.spec.manifest import is_manifest
from robaudit.spec.pipeline import ModelSpec, PipelineSpec
from robaudit.spec.steps import Normalize, Step
from robaudit.withholding import before_records

_NOT_ONNX = {
    ".py": "is Python code; name the function or class that builds the model, like `factory: nets.py:build`",
    **dict.fromkeys((".h5", ".hdf5", ".keras", ".pb", ".tflite"), "is a TensorFlow or Keras model; export it to ONNX"),
    **dict.fromkeys((".npz", ".npy", ".csv", ".tsv", ".parquet"), "is a file of data; give the model's file here"),
}


def load_pipeline(spec: PipelineSpec, device: str = "cpu") -> Pipeline:
    model = load_model(spec.model, classes=spec.classes)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise InputError("pipeline.model: its lazy layers have no weights yet; give `weights`, or call it once first")
    if isinstance(model, Opaque):
        model.after_steps = bool(spec.steps)
        if spec.output != "auto":
            model.declare(spec.output)
    return Pipeline(
        model,
        bounds=spec.input.bounds,
        steps=[*spec.steps, *_own_normalization(card_of(model), spec)],
        decision=spec.decision,
        reject=spec.reject,
        head=None if spec.output == "auto" else spec.output,
        device=device,
        calibrator=CalibratorStep(spec.calibrator) if spec.calibrator else None,
        smoothing=spec.smoothing,
        one_at_a_time=bool(spec.one_at_a_time),
    )


def _own_normalization(card: Card, spec: PipelineSpec) -> list[Step]:
    """A hub model's, in the units of the input range, unless the spec normalises for itself."""
    if any(step.normalize for step in spec.steps):
        return []
    if card.unknown_preprocessing:
        raise InputError(
            f"pipeline.model: its preprocessing cannot be taken from its config ({card.unknown_preprocessing}); "
            "write `normalize` in pipeline.steps, and the resizing in data.prepare"
        )
    if card.normalize is None:
        return []
    if spec.input.bounds is None:
        raise InputError("pipeline.input.range: the model takes images; declare the range of a pixel, like [0, 1]")
    (low, high), own = spec.input.bounds, card.normalize
    mean, std = [low + (high - low) * mean for mean in own.mean], [(high - low) * std for std in own.std]
    return [Step(normalize=Normalize(mean=mean, std=std))]


@before_records()
def load_model(spec: ModelSpec, seed: int = 0, classes: Sequence[str] = ()) -> nn.Module:
    """The model on the CPU, in eval mode. `seed` fixes the weights that a factory draws at random."""
    if spec.url:
        return connect(spec.url, spec.endpoint or EndpointSpec(), classes)
    if spec.hub or (spec.path and spec.path.is_dir()):
        return load_image_model(spec)
    spec = without_manifest(spec)
    if spec.path is not None and spec.path.suffix.lower() in ESTIMATORS + MODULES:
        return load_pickled(spec.path).eval()
    if spec.path is not None:
        if advice := _NOT_ONNX.get(spec.path.suffix.lower()):
            raise InputError(f"{spec.path}: {advice}")
        from robaudit.pipeline.onnx.load import load_onnx  # onnx is slow to import

        return load_onnx(spec.path).eval()
    model = _build(spec, seed)
    if spec.weights is not None:
        load_weights(model, spec.weights)
    model.eval()
    return model


def without_manifest(spec: ModelSpec) -> ModelSpec:
    """The same model, with the architecture and the checked weights of a training manifest in place of its path."""
    if spec.path is None or not is_manifest(spec.path):
        return spec
    manifest, weights = read_trained(spec.path)
    if manifest.pipeline.factory and not spec.factory:
        raise InputError(f"{spec.path}: a manifest never runs code; also give `factory: {manifest.pipeline.factory}`")
    return spec.model_copy(update={"path": None, "architecture": manifest.pipeline.architecture, "weights": weights})


@contextmanager
def _own_settings_kept() -> Iterator[None]:
    """Scripts for inference often turn gradients off for the whole process, or change its default type."""
    dtype = torch.get_default_dtype()
    try:
        with torch.random.fork_rng(devices=[]), torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
    finally:
        torch.set_default_dtype(dtype)


def _build(spec: ModelSpec, seed: int) -> nn.Module:
    with _own_settings_kept():
        factory = load_function(spec.factory) if spec.factory else None
        torch.default_generator.manual_seed(seed)
        if factory is None:
            assert spec.architecture is not None
            return build_net(spec.architecture)
        try:
            model = factory(**spec.args)
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise InputError(
                f"{spec.factory}: the factory raised {type(error).__name__}: {error}; "
                "check it and `args` (for init, --arg)"
            ) from error
    if not isinstance(model, nn.Module):
        raise InputError(f"{spec.factory}: the factory returned a {type(model).__name__}; return a torch.nn.Module")
    return unwrapped(model)
