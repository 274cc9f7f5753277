"""An endpoint as a model."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from robaudit.data.selection import value_key
from robaudit.errors import InputError
from robaudit.execution.hashing import hash_values
from robaudit.pipeline.card import Card, with_card
from robaudit.pipeline.endpoint.client import Client, Message
from robaudit.pipeline.endpoint.metadata import ask_about
from robaudit.pipeline.endpoint.protocols import MLflow, OpenInference
from robaudit.pipeline.opaque import Opaque
from robaudit.result.findings import Diagnostic
from robaudit.spec.endpoint import EndpointSpec

_MAX_VALUES = 2**21
"""In one request, so that even as JSON it stays within the 64 MiB that Triton takes by default."""
_MAX_FIXED_VALUES = 2**26
_UNSEEN = (
    "The weights behind an endpoint cannot be seen: the fingerprint covers its address, and the result holds for "
    "what it answered during this run."
)


def connect(url: str, settings: EndpointSpec, classes: Sequence[str]) -> nn.Module:
    note = Diagnostic(code="endpoint", level="info", message=_UNSEEN)
    return with_card(Endpoint(url, settings, classes), Card(origin={"url": url}, notes=(note,)))


class Endpoint(Opaque):
    def __init__(self, url: str, settings: EndpointSpec, classes: Sequence[str]) -> None:
        identity = hash_values(url, settings.output, settings.returns, settings.send)
        super().__init__("behind an endpoint", identity, "logits" if settings.returns == "labels" else None)
        self._settings, self._client = settings, Client(url, settings)
        self._classes = {value_key(name): number for number, name in enumerate(classes)}
        self._width: int | None = None
        self._protocol: MLflow | OpenInference
        if settings.protocol == "mlflow" or (settings.protocol is None and url.endswith("/invocations")):
            self._url, self._protocol = url, MLflow(settings.output)
        else:
            model = url.removesuffix("/infer")
            self._url, self._protocol = f"{model}/infer", OpenInference(settings.output, ask_about(model, self._client))

    def scores(self, x: Tensor) -> np.ndarray:
        protocol, send = self._protocol, self._settings.send
        usually_columns = bool(self.layout) if isinstance(protocol, MLflow) else len(protocol.served.inputs) > 1
        as_columns = send == "columns" or (send == "auto" and usually_columns)
        fixed, width = protocol.fixed_batch(x, as_columns), x.shape[1:].numel()
        if fixed and fixed > 1 and fixed * width > _MAX_FIXED_VALUES:
            raise InputError(f"pipeline.model: the server takes only batches of {fixed:,}; serve it with smaller ones")
        most = min(self._settings.batch, protocol.served.max_batch or len(x), max(1, _MAX_VALUES // width))
        parts = []
        for part in x.split(fixed or most):
            sent = part[torch.arange(fixed) % len(part)] if fixed else part
            body = self._columns_body(sent) if as_columns else protocol.tensor_body(sent)
            answer = self._client.request(self._url, body, partial(self._read, len(sent)))
            assert answer is not None
            parts.append(answer[: len(part)])
            self._client.has_worked = True
        return np.concatenate(parts)

    def _columns_body(self, x: Tensor) -> Message:
        protocol = self._protocol
        columns = self.columns(x, [declared.name for declared in protocol.served.inputs])
        # A server's schema may ask for integers where the table has them.
        whole = [name for name, values in columns.items() if self.is_whole(name) and (values == values.round()).all()]
        return protocol.columns_body(columns | {name: columns[name].astype(np.int64) for name in whole})

    def _read(self, points: int, answer: Message) -> np.ndarray:
        """A ValueError makes it a failed request."""
        values = self._protocol.values(answer)
        if values.shape[:1] != (points,) and points > 1:
            raise ValueError(f"{points} inputs gave an output of shape {values.shape}")
        values = values.reshape(points, -1)
        if self._width not in (None, values.shape[1]) or not values.size:
            raise ValueError(f"it has {values.shape[1]} values for each input")
        scores = self._one_hot(values) if self._settings.returns == "labels" else self._as_scores(values)
        self._width = values.shape[1]
        return scores

    def _as_scores(self, values: np.ndarray) -> np.ndarray:
        """Labels taken for scores would give the attack nothing to follow, and so make the model look robust."""
        is_text = values.dtype.kind in "OU"
        if self._width is None and (is_text or (values.shape[1] == 1 and (values == np.round(values + 0.0)).all())):
            raise InputError(
                "pipeline.model: the endpoint answers with labels; name its scores in endpoint.output (for "
                "scikit-learn, predict_proba), or write `endpoint: {returns: labels}`"
            )
        return values.astype(np.float32 if values.dtype == np.float32 else np.float64)

    def _one_hot(self, values: np.ndarray) -> np.ndarray:
        if values.shape[1] > 1:
            raise InputError("pipeline.model: the endpoint answers with scores; remove `returns: labels`")
        answers = [value_key(value) for value in values[:, 0].tolist()]
        by_number = {str(number): number for number in self._classes.values()}
        known = self._classes if self._classes.keys() & by_number.keys() else by_number | self._classes
        if unknown := [answer for answer in answers if answer not in known]:
            raise InputError(f"pipeline.classes: lacks the endpoint's answer {unknown[0][:200]!r}; add it")
        return np.eye(len(self._classes), dtype=np.float32)[[known[answer] for answer in answers]]
