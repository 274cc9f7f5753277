"""What every kind of claim has: a name, bars on its metrics, and the scope in which they are judged."""

from abc import abstractmethod
from typing import Literal, Self

from pydantic import model_validator

from robaudit.spec.bars import BarText, parse_bar
from robaudit.spec.base import FieldError, Name, OpenShare, Strict, closest, suggest
from robaudit.spec.inputs import Inputs

Scale = Literal["share", "number"]
"""A share runs from 0 to 1, so a bar outside that range is a slip, such as percent for a fraction."""
DROP = ".drop"
"""After any metric's name: its value in the baseline, less its value now."""


class Claim(Strict):
    name: Name
    """Unique in the spec. It also names the folder of the claim's evidence."""
    kind: str
    """The kind of claim, which decides its other keys."""
    require: dict[str, BarText] | None = None
    """Metric names, each with a bar in quotes: `>=`, `>`, `<=`, `<` or `==`, and a number or a percentage. Without it
    the claim is only measured."""
    scope: Literal["sample", "population"] = "sample"
    """`sample` judges these points. `population` judges the distribution that they were drawn from, and cannot go with
    `limit` or `indices`."""
    confidence: OpenShare = 0.95
    """Of each interval, on its own."""

    @abstractmethod
    def metrics(self) -> dict[str, Scale]:
        """Every metric that `require` may name."""

    def metric_key(self, written: str) -> str:
        """The name in `metrics` of a metric as the user wrote it."""
        return written

    def key_of(self, written: str) -> str:
        """`metric_key`, for a drop as well."""
        return self.metric_key(written.removesuffix(DROP)) + DROP * written.endswith(DROP)

    def uses_pipeline(self, inputs: Inputs) -> bool:
        """Whether the spec's pipeline, if it has one, must be loaded for this claim."""
        return True

    def has_private_records(self) -> bool:
        """Whether the claim is about keeping records secret, so that no message may quote one."""
        return False

    def check_inputs(self, inputs: Inputs) -> None:
        """Raise FieldError, with a path below the claim, if the rest of the spec does not suit this claim."""

    def needs(self, inputs: Inputs, *keys: str) -> None:
        """For `check_inputs`: the spec must have these keys, and a population cannot be judged from a `limit`."""
        for key in keys:
            if getattr(inputs, key) is None:
                raise FieldError(f"a {self.kind} claim needs `{key}` at the top of the spec; add it", "kind")
            if self.scope == "population" and getattr(getattr(inputs, key), "limit", None):
                raise FieldError(f"the first points are no random sample; use `{key}.sample`, not `limit`", "scope")
            if self.scope == "population" and getattr(getattr(inputs, key), "indices", None):
                raise FieldError(f"chosen points are no random sample; use `{key}.sample`, not `indices`", "scope")

    @model_validator(mode="after")
    def _bars_fit_metrics(self) -> Self:
        if self.require is None and "require" not in self.model_fields_set:
            return self
        if not self.require:
            raise FieldError(
                "is empty, so nothing would be checked; add a bar, or remove the key to measure", "require"
            )
        metrics = self.metrics()
        for written, text in self.require.items():
            scale = metrics.get(self.metric_key(written.removesuffix(DROP)))
            if scale is None:
                raise FieldError(
                    f"unknown metric {written!r}; {_suggest_metric(written, list(metrics))}", "require", written
                )
            least = -1 if written.endswith(DROP) else 0
            if scale == "share" and not least <= parse_bar(text).threshold <= 1:
                raise FieldError("this metric runs from 0 to 1; write a fraction, or add %", "require", written)
        return self


def _suggest_metric(written: str, metrics: list[str]) -> str:
    """`robust_accuracy` is no misspelling, and the accuracy that is spelt most like it may be the wrong one."""
    ending = "_" + written.rpartition("_")[2]
    alike = [name for name in metrics if name.partition("@")[0].endswith(ending) and "." not in name]
    return (
        f"choose from {', '.join(alike)}"
        if alike[1:] and not closest(written, metrics, 0.8)
        else suggest(written, metrics)
    )
