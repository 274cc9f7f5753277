"""A training recipe: the pipeline to train, its data, and how to train it."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from robaudit.spec.base import Count, FieldError, Flag, Index, Name, NonNegative, Number, OpenShare, Positive, Strict
from robaudit.spec.data import DataSpec
from robaudit.spec.perturbation import NormBall
from robaudit.spec.pipeline import PipelineSpec
from robaudit.spec.private_training import AnyPrivacy
from robaudit.spec.steps import MAX_SIDE

Pixels = Annotated[Index, Field(le=MAX_SIDE)]


class Augment(Strict):
    """Random changes to an image, drawn afresh each time it is used, and applied in this order."""

    flip: Flag = False
    """Left to right, half of the time."""
    crop: Pixels = 0
    """Pad each side by so many pixels, and cut out the original size anywhere."""
    rotate: Annotated[NonNegative, Field(le=180)] = 0.0
    """Up to so many degrees, either way."""
    translate: Annotated[NonNegative, Field(le=MAX_SIDE)] = 0.0
    """Up to so many pixels along each axis; unlike `crop`, not only whole ones."""
    shear: Annotated[NonNegative, Field(lt=90)] = 0.0
    """Up to so many degrees, horizontally."""
    cutout: Pixels = 0
    """The side of a square that is blanked, centred on any pixel."""


class Noise(Strict):
    """Gaussian noise on each input, never clamped, as randomized smoothing adds it."""

    sigma: Positive
    """The standard deviation, in the units of `input.range`."""


class Adversarial(Strict):
    """Train on what PGD finds from a random start (Madry et al. 2018)."""

    perturbation: NormBall
    """`{norm, eps}`, with one eps."""
    steps: Count = 7
    """Of PGD."""
    step_size: Positive | None = None
    """In the units of eps, for linf and l2. Default: 2.5 eps / steps, and at most 1.25 eps."""
    warmup_epochs: NonNegative = 0.0
    """eps and the step size grow from 0 over so many epochs."""

    @model_validator(mode="after")
    def _one_radius(self) -> Self:
        if len(self.perturbation.eps) > 1 or not self.perturbation.eps[0]:
            raise FieldError("training takes one eps above 0", "perturbation", "eps")
        if self.step_size and self.perturbation.norm not in ("linf", "l2"):
            raise FieldError("is for linf and l2 only; remove it", "step_size")
        if self.perturbation.quantize:
            raise FieldError("training uses the whole ball; remove this key", "perturbation", "quantize")
        return self


class Training(Strict):
    """How to train, whatever the model and the data."""

    epochs: Count
    """Passes over the data."""
    batch_size: Count | Literal["all"] = 128
    """Under `privacy`, the expected size."""
    optimizer: Literal["adam", "adamw", "sgd"] = "adam"
    """As in torch."""
    lr: Positive | None = None
    """The highest rate of the schedule. Default: 0.001, or 0.1 for sgd."""
    momentum: Annotated[Number, Field(ge=0, lt=1)] = 0.9
    """For Adam, its first decay rate."""
    weight_decay: NonNegative = 0.0
    """As the optimizer applies it."""
    schedule: Literal["constant", "cosine", "one_cycle"] = "constant"
    """`cosine` falls from lr to 0; `one_cycle` rises to lr over the first quarter, and falls to 0, both linearly."""
    max_grad_norm: Positive | None = None
    """A cap on the norm of a batch's gradient. It gives no privacy."""
    freeze: list[Name] = Field(default_factory=list)
    """Modules or parameters that stay as they are, by name; `*` stands for any text. A frozen batch norm keeps its
    statistics too."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the passes; weights stay float32. `auto` is bfloat16 for convolutional nets on hardware that has it."""
    augment: Augment | None = None
    """Random changes to each image. Gaps are filled with the lower end of the range."""
    noise: Noise | None = None
    """Gaussian noise on each input, never clamped, as randomized smoothing adds it."""
    adversarial: Adversarial | None = None
    """Train on what PGD finds from a random start."""
    privacy: AnyPrivacy | None = None
    """Train with differential privacy."""

    @model_validator(mode="after")
    def _fits_privacy(self) -> Self:
        if self.privacy and self.precision == "bfloat16":
            raise FieldError("clipping needs exact norms, so private training runs in float32; remove it", "precision")
        for key in ("augment", "noise", "adversarial"):
            if self.privacy and self.privacy.method.endswith("_perturbation") and getattr(self, key):
                raise FieldError(f"{self.privacy.method} works on the records as they are; remove it", key)
        return self

    @property
    def peak_lr(self) -> float:
        return self.lr or (0.1 if self.optimizer == "sgd" else 0.001)


class SelfTraining(Strict):
    """On a graph: train afresh in stages. Each adds the confident answers on nodes outside all masks as labels."""

    stages: Annotated[Count, Field(ge=2)] = 4
    """How many nets are trained in turn."""
    threshold: OpenShare = 0.8
    """The calibrated confidence above which an answer becomes a label."""
    calibrator: Literal["cagcn", "temperature", "none"] = "cagcn"
    """`cagcn` is fitted on the labelled nodes so far, and `temperature` on the validation nodes."""


class Recipe(Strict):
    version: Literal[1] = 1
    """Of the recipe's format."""
    name: Name = "model"
    """Names the default output folder. Default: the file's name without its ending."""
    seed: Index = 0
    """Of every random choice; under `privacy`, only of the starting weights."""
    pipeline: PipelineSpec
    """The model to train, with its range and steps."""
    data: DataSpec
    """The training points."""
    validation: DataSpec | None = None
    """Points on which the finished model's accuracy is measured. They never steer the training."""
    training: Training
    """How to train."""
    self_training: SelfTraining | None = None
    """On a graph: train afresh in stages, each with more labels."""

    def has_private_records(self) -> bool:
        return bool(self.training.privacy) and not all(data.public for data in (self.data, self.validation) if data)

    @model_validator(mode="after")
    def _trainable(self) -> Self:
        for key in sorted(self.pipeline.model_fields_set - {"model", "input", "steps", "output", "classes"}):
            if getattr(self.pipeline, key):
                raise FieldError("plays no part in training; move it to the spec of the audit", "pipeline", key)
        if not self.pipeline.model.is_trainable:
            problem = "a hub model, an endpoint or an ONNX file cannot be trained; use `architecture` or `factory`"
            raise FieldError(problem, "pipeline", "model")
        attack = self.training.adversarial
        if attack and attack.perturbation.norm == "l0" and self.pipeline.input.bounds is None:
            raise FieldError("l0 takes its values from the range; declare one", "pipeline", "input")
        for key in ("data", "validation"):
            if any(step.normalize for step in getattr(getattr(self, key), "prepare", [])):
                raise FieldError("move `normalize` to pipeline.steps, where it stays with the model", key, "prepare")
        return self
