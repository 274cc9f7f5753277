"""What is audited: the model, the range of its inputs, the steps before it and the decision after it."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, ValidationError, ValidationInfo, model_validator

from robaudit.spec.base import FieldError, FunctionRef, Index, Name, OpenShare, Positive, SpecPath, Strict, parse_number
from robaudit.spec.data import Category
from robaudit.spec.endpoint import EndpointSpec, Url
from robaudit.spec.manifest import is_manifest, manifest_in
from robaudit.spec.nets import Architecture
from robaudit.spec.steps import Step
from robaudit.spec.trained import as_trained

_FLOAT32_MAX = 3.4e38

Range = tuple[float, float] | Literal["unbounded"]


class ModelSpec(Strict):
    """A file or folder, a hub id, an endpoint, a built-in architecture, or a function that builds a torch module."""

    path: Annotated[SpecPath, AfterValidator(manifest_in)] | None = None
    """An ONNX file, a training manifest or its folder, or a Hugging Face folder; with `--allow-code`, also a
    pickled or TorchScript model."""
    architecture: Architecture | None = None
    """A built-in net."""
    factory: FunctionRef | None = None
    """`file.py:function` or `package.module:function`, which returns a `torch.nn.Module`."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """The factory's keyword arguments."""
    weights: SpecPath | None = None
    """For a factory or an architecture: a safetensors file or a torch checkpoint."""
    hub: Name | None = None
    """The Hugging Face id of an image classifier or a language model."""
    revision: Name | None = None
    """With `hub`: a branch, tag or commit. The report records the commit that was loaded."""
    url: Url | None = None
    """Of a server that speaks the Open Inference Protocol, or MLflow's /invocations."""
    endpoint: EndpointSpec | None = None
    """With `url`: how to talk to the server."""

    @property
    def is_trainable(self) -> bool:
        return bool(self.architecture or self.factory or is_manifest(self.path))

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.revision and not self.hub:
            raise FieldError("`revision` goes with `hub`; remove it", "revision")
        if self.endpoint and not self.url:
            raise FieldError("`endpoint` goes with `url`; remove it", "endpoint")
        if whole := [key for key in ("hub", "url") if getattr(self, key)]:
            if self.path or self.architecture or self.factory or self.args or self.weights or whole[1:]:
                raise FieldError(f"`{whole[0]}` names the whole model; remove the other keys", whole[0])
            return self
        if is_manifest(self.path) and not (self.architecture or self.weights):
            return self  # `factory` and `args` are compared with the manifest.
        if [self.path, self.factory, self.architecture].count(None) != 2:
            raise ValueError(
                "give either `path` (an ONNX file or a training manifest) or `factory` (like nets.py:build, with "
                "`weights`) or `architecture`, `hub` or `url`"
            )
        if self.architecture and self.args:
            raise FieldError("`args` goes with `factory`; put the net's settings in `architecture`", "args")
        for key in ("args", "weights"):
            if self.path is not None and getattr(self, key):
                raise FieldError(f"`{key}` goes with `factory`; the file at `path` already holds the whole model", key)
        return self


def _parse_range(value: Any) -> Range:
    if value == "unbounded":
        return "unbounded"
    ends = [parse_number(end) for end in value] if isinstance(value, list | tuple) else []
    if len(ends) != 2 or not all(isinstance(end, int | float) and abs(end) < _FLOAT32_MAX for end in ends):
        raise ValueError("write the range as two finite numbers, like [0, 1], or as `unbounded`")
    if ends[0] >= ends[1]:
        raise ValueError(f"the lower end {ends[0]:g} must be below the upper end {ends[1]:g}")
    return float(ends[0]), float(ends[1])


class InputSpec(Strict):
    """The values that an input can take. eps is in these units."""

    range: Annotated[Range, BeforeValidator(_parse_range)]
    """The least and the greatest value of an input. eps is in these units."""

    @property
    def bounds(self) -> tuple[float, float] | None:
        return None if self.range == "unbounded" else self.range


class DecisionSpec(Strict):
    """In place of argmax: answer `positive` when its probability reaches the threshold."""

    positive: Index = 1
    """The class that the threshold is for."""
    threshold: OpenShare
    """The probability from which it is the answer."""


class RejectSpec(Strict):
    """Abstain when the confidence is below this probability."""

    below_confidence: OpenShare
    """The least confidence at which an answer is given."""


class SmoothingSpec(Strict):
    """Give the likeliest answer under Gaussian noise, which is added before the steps and is not clipped."""

    sigma: Annotated[Positive, Field(lt=1e30)]
    """The noise's standard deviation, in the units of `input.range`."""


class PipelineSpec(Strict):
    model: ModelSpec
    """Where the model comes from."""
    input: InputSpec
    """The values that an input can take. A training manifest or a language model needs none."""
    steps: list[Step] = Field(default_factory=list)
    """Applied after the perturbation, so attacks and proofs go through them."""
    output: Literal["auto", "probabilities", "logits"] = "auto"
    """`auto` takes the outputs for logits unless the model is seen to make probabilities of them."""
    classes: list[Category] = Field(default_factory=list)
    """The names of the model's classes, in the order of its outputs. Labels may then be names, and so may any key that
    takes a class. Default, for labels only: those in the model's own files."""
    calibrator: SpecPath | None = None
    """A file that a calibration claim wrote. It is the last step before the decision."""
    decision: DecisionSpec | None = None
    """A threshold, in place of argmax."""
    reject: RejectSpec | None = None
    """Abstain when unsure."""
    smoothing: SmoothingSpec | None = None
    """Audit the smoothed classifier: the likeliest answer under Gaussian noise."""
    one_at_a_time: bool | None = None
    """With `true`, each input is scored in a batch of its own. For a model whose scores depend on the batch."""

    @model_validator(mode="before")
    @classmethod
    def _complete_from_manifest(cls, data: Any, info: ValidationInfo) -> Any:
        try:
            model = ModelSpec.model_validate(
                data.get("model") if isinstance(data, dict) else None, context=info.context
            )
            if model.path is None or not is_manifest(model.path):
                return data
            declared = InputSpec.model_validate(data["input"]).range if "input" in data else None
            return as_trained(data, model.path, model.factory, model.args, declared)
        except ValidationError:
            return data  # Each field reports its own problems.

    @property
    def gives_only_labels(self) -> bool:
        return bool(self.model.endpoint and self.model.endpoint.returns == "labels")

    @model_validator(mode="after")
    def _labels_suffice(self) -> Self:
        if self.gives_only_labels and len(self.classes) < 2:
            raise FieldError("an endpoint that returns labels needs `classes` in the pipeline; list them", "model")
        for key in ("decision", "reject", "calibrator") if self.gives_only_labels else ():
            if getattr(self, key):
                raise FieldError("needs scores, but the endpoint returns labels; remove it", key)
        return self

    @model_validator(mode="after")
    def _levels_have_a_range(self) -> Self:
        for position, step in enumerate(self.steps):
            if step.name in ("bit_depth", "jpeg") and self.input.bounds is None:
                raise FieldError(f"{step.name} spreads its levels over input.range; declare one", "steps", position)
            if step.name in ("bit_depth", "jpeg") and any(earlier.normalize for earlier in self.steps[:position]):
                raise FieldError(f"{step.name} works on raw values; move it before normalize", "steps", position)
        return self
