"""What a runner works with: the spec's inputs, each loaded once and only if needed, and the means to compute."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from robaudit.data.dataset import Dataset, check_encoded_alike
from robaudit.data.layout import Layout
from robaudit.data.trained import encoded_as, taken_otherwise, trained_table, with_features
from robaudit.errors import AuditError, InputError
from robaudit.execution.executor import Executor
from robaudit.execution.store import Store
from robaudit.result.evidence import Columns
from robaudit.runners.gate import Gate
from robaudit.spec.data import DataSpec
from robaudit.spec.inputs import Inputs
from robaudit.spec.pipeline import PipelineSpec

if TYPE_CHECKING:
    from robaudit.pipeline.language import LanguageModel
    from robaudit.pipeline.pipeline import Pipeline


@dataclass
class Context:
    spec: Inputs
    executor: Executor = field(default_factory=Executor)
    store: Store = field(default_factory=Store)
    device: str = "cpu"
    tried_first: dict[str, Columns] = field(default_factory=dict)
    """A baseline's witnesses, by the claim's name."""
    key: str | None = None
    """Of all that can change the result of the claim in hand. None if its work may not be kept."""
    gate: Gate | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker reads the inputs for itself."""
        loaded, kept = vars(self).get("pipeline"), ("spec", "store", "device", "tried_first", "key")
        layout = loaded and loaded.opaque and loaded.opaque.layout
        return _on_worker, ({name: getattr(self, name) for name in kept}, loaded and loaded.fingerprint, layout)

    @cached_property
    def pipeline(self) -> "Pipeline":
        from robaudit.pipeline.load import load_pipeline  # imports torch, which not every claim needs

        assert self.spec.pipeline, "the claim's check_inputs asks for a pipeline"
        return load_pipeline(self.spec.pipeline, self.device)

    @cached_property
    def language_model(self) -> "LanguageModel":
        from robaudit.pipeline.language import load_language_model

        assert self.spec.pipeline, "the claim's check_inputs asks for a pipeline"
        return load_language_model(self.spec.pipeline.model, "pipeline.model", self.device)

    @cached_property
    def data(self) -> Dataset:
        """Large inputs stay in their files, and some may be unreadable: see Dataset."""
        assert self.spec.data, "the claim's check_inputs asks for data"
        return self._open(self.spec.data)

    def expect_pipeline(self, fingerprint: str) -> None:
        if self.pipeline.fingerprint != fingerprint:
            raise AuditError(
                "a worker built another model than the driver did; have the factory build the same one each time, "
                "from `weights` and `args`, or run without --workers and --scheduler"
            )

    def load_data(self, spec: DataSpec) -> Dataset:
        """In memory, and refused unless every point can be read."""
        return (self.data if spec == self.spec.data else self._open(spec)).loaded()

    def load_beside(self, spec: PipelineSpec) -> "Pipeline":
        """A second pipeline for the points that have been read, such as a surrogate or a reference model."""
        from robaudit.pipeline.load import load_pipeline

        other = load_pipeline(spec, self.device)
        if (table := vars(self).get("_first_table")) is not None:
            if name := taken_otherwise(table.layout, trained_table(spec.model), other.card.features):
                raise InputError(
                    f"takes the column {name!r} in another place or encoding than the audited model; "
                    "train it with the same `features`, `categories` and `encoding`"
                )
            if other.opaque:
                other.opaque.layout = table.layout
        return other

    def _open(self, spec: DataSpec) -> Dataset:
        assert self.spec.pipeline, "the claim's check_inputs asks for a pipeline"
        opaque = self.pipeline.opaque
        earlier = opaque.layout if opaque and spec != self.spec.data and not spec.features else None
        data = self._as_the_model_takes(encoded_as(spec, trained_table(self.spec.pipeline.model)))
        # To a model that takes names no order is wrong. For any other, nothing says which table has the right one.
        if opaque and opaque.takes_names and earlier and data.layout and earlier.is_reordered_in(data.layout):
            data = self._as_the_model_takes(spec.model_copy(update={"features": earlier.names}))
        if data.layout:
            check_encoded_alike(vars(self).setdefault("_first_table", data), data)
        return data

    def _as_the_model_takes(self, spec: DataSpec) -> Dataset:
        from robaudit.runners.points import points_for  # imports torch

        assert self.spec.pipeline
        named = with_features(spec, self.pipeline.card.features)
        try:
            return points_for(self.pipeline, named, self.spec.seed, self.spec.pipeline.classes)
        except InputError as error:
            if named is spec:
                raise
            raise InputError(f"{error}. The model's metadata names the features, unless data.features does") from error


def _on_worker(fields: dict[str, Any], fingerprint: str | None, layout: Layout | None) -> Context:
    from robaudit.pipeline.device import resolve_device

    context = Context(**fields)
    resolve_device(context.device)
    if fingerprint:
        context.expect_pipeline(fingerprint)
    if layout and context.pipeline.opaque:
        context.pipeline.opaque.layout = layout
    return context
