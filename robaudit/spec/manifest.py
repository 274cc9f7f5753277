"""The record of a training run. It is a model file: not trusted, and never a reason to run code."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, ValidationError, model_validator

from robaudit.errors import InputError
from robaudit.spec.base import Index, Strict, briefly
from robaudit.spec.nets import Architecture
from robaudit.spec.steps import Step

MANIFEST, WEIGHTS = "manifest.json", "weights.safetensors"
MAX_BYTES = 16 * 2**20


class Weights(Strict):
    file: Annotated[str, Field(pattern=r"^[\w-][\w.-]*$")]
    """Beside the manifest."""
    hash: str


class TableRecord(Strict):
    """How a table's rows became the model's inputs."""

    features: list[str]
    """The columns, in the model's order."""
    categories: dict[str, list[str]]
    """Those of each categorical column, in the model's order."""
    encoding: Literal["one_hot", "ordinal"]
    """Of the categories."""


class TrainedPipeline(Strict):
    architecture: Architecture | None = None
    factory: str | None = None
    """For information. A spec has to name the factory itself."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    range: tuple[float, float] | Literal["unbounded"]
    steps: list[Step]
    output: Literal["auto", "probabilities"]
    classes: list[str] = Field(default_factory=list)
    table: TableRecord | None = None
    """If it was trained on one."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.architecture is None) == (self.factory is None):
            raise ValueError("needs either an architecture or a factory")
        return self


class DataRecord(Strict):
    hash: str
    """Of the selected inputs and labels."""
    points: Index


class Validation(Strict):
    accuracy: float
    count: Index
    of: Index


class Manifest(Strict):
    robaudit_manifest: Literal[1]
    name: str
    weights: Weights
    pipeline: TrainedPipeline
    start: str | None
    """The hash of the weights that training started from, unless they were drawn at random."""
    training: dict[str, JsonValue]
    """The recipe's section, with its defaults."""
    epochs: Index
    steps: Index
    steps_charged: Index
    """With those that interruptions may have lost."""
    rule: dict[str, JsonValue]
    """What the rule says of itself, such as the mechanism of a private run."""
    seed: Index | None
    data: DataRecord | None
    losses: list[float]
    """Each epoch's mean. A private run records neither these, nor the seed, nor the data."""
    validation: Validation | None
    environment: dict[str, JsonValue]


def is_manifest(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() == ".json"


def manifest_in(path: Path) -> Path:
    """The folder that `robaudit train` wrote stands for its manifest. Any other path stays."""
    return path / MANIFEST if all((path / name).is_file() for name in (MANIFEST, WEIGHTS)) else path


def read_manifest(path: Path) -> Manifest:
    """The manifest as it reads. `robaudit.data.trained.read_trained` also checks it against the weights."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"{path}: is larger than the limit of {MAX_BYTES >> 20} MiB for a training manifest")
        return Manifest.model_validate_json(content.decode("utf-8-sig"))
    except OSError as error:
        advice = "check the path, which is relative to the spec's file, or run `robaudit train` first"
        raise InputError(f"{path}: cannot be read ({error.strerror}); {advice}") from None
    except UnicodeDecodeError:
        cause = "it is not UTF-8 text"
    except ValidationError as error:
        first = next((item for item in error.errors() if item["loc"] == ("robaudit_manifest",)), error.errors()[0])
        cause = briefly(first)
    raise InputError(
        f"{path}: is not a training manifest ({cause}); name the manifest.json that `robaudit train` wrote"
    )
