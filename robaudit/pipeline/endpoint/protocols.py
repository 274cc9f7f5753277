"""The bodies of the Open Inference Protocol (KServe, Triton, MLServer) and of MLflow's /invocations."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from robaudit.errors import InputError
from robaudit.pipeline.declared import as_declared
from robaudit.pipeline.endpoint import tensor_data
from robaudit.pipeline.endpoint.client import Message
from robaudit.pipeline.endpoint.metadata import Declared, Served
from robaudit.result.evidence import Columns

_SCORE_NAMES = ("logits", "probabilities", "predict_proba", "output_probability", "scores")


@dataclass
class OpenInference:
    output: str | None
    served: Served
    version: Any = None

    def fixed_batch(self, x: Tensor, as_columns: bool) -> int | None:
        """The only number of inputs that a request may hold, if the model has one."""
        if not (self.served.inputs and self.served.inputs[0].shape):
            return None
        return self.served.inputs[0].shape[0] if as_columns or self._has_batch_axis(x) else 1

    def _has_batch_axis(self, x: Tensor) -> bool:
        """With `max_batch_size: 0`, Triton may declare the shape of one input alone."""
        shape, problems = self._tensor.shape, []
        for batched in (True, False):
            try:
                as_declared(x, shape if batched else (None, *shape), "the server's model")
                return batched
            except ValueError as error:
                problems.append(error)
        raise InputError(f"pipeline.model: inputs have shape {tuple(x.shape[1:])}, but {problems[0]}")

    @property
    def _tensor(self) -> Declared:
        return self.served.inputs[0] if self.served.inputs else Declared()

    def tensor_body(self, x: Tensor) -> Message:
        declared = self._tensor
        values = (
            as_declared(x, declared.shape, "")
            if self._has_batch_axis(x)
            else as_declared(x, (1, *declared.shape), "")[0]
        )
        return self._body([(declared, values.numpy())])

    def columns_body(self, columns: Columns) -> Message:
        if inputs := self.served.inputs:
            return self._body([(one, columns[one.name].reshape(-1, *[1] * (len(one.shape) - 1))) for one in inputs])
        kinds = {"U": "BYTES", "i": "INT64", "f": "FP64"}
        body = self._body([(Declared(name, kinds[values.dtype.kind]), values) for name, values in columns.items()])
        # MLServer and KServe make a data frame of inputs that are marked like this.
        for entry in body.document["inputs"]:
            entry["parameters"] = {"content_type": "str" if entry["datatype"] == "BYTES" else "np"}
        body.document["parameters"] = {"content_type": "pd"}
        return body

    def _body(self, inputs: list[tuple[Declared, np.ndarray]]) -> Message:
        binary = self.served.binary
        parts = [tensor_data.written(one.name, one.datatype, values, binary) for one, values in inputs]
        document: dict[str, Any] = {"inputs": [entry for entry, _ in parts]}
        if self.output:
            document["outputs"] = [{"name": self.output} | ({"parameters": {"binary_data": True}} if binary else {})]
        elif binary:
            document["parameters"] = {"binary_data_output": True}
        return Message(document, b"".join(raw for _, raw in parts))

    def values(self, answer: Message) -> np.ndarray:
        version, entries = answer.document.get("model_version"), answer.document["outputs"]
        self.version = self.version or version
        if version != self.version:
            raise ValueError("the model's version has changed; name one in the address")
        outputs = {entry["name"]: entry for entry in entries}
        floats = {name: entry for name, entry in outputs.items() if entry["datatype"].startswith(("FP", "BF"))}
        name = _chosen(outputs if self.output or not floats else floats, self.output)
        return tensor_data.read(entries, name, answer.tail)


@dataclass
class MLflow:
    output: str | None
    served: Served = field(default_factory=Served)

    def fixed_batch(self, x: Tensor, as_columns: bool) -> None:
        return None

    def tensor_body(self, x: Tensor) -> Message:
        return Message({"inputs": x.tolist()})

    def columns_body(self, columns: Columns) -> Message:
        rows = list(zip(*(values.tolist() for values in columns.values()), strict=True))
        return Message({"dataframe_split": {"columns": list(columns), "data": rows}})

    def values(self, answer: Message) -> np.ndarray:
        given = answer.document["predictions"] if isinstance(answer.document, dict) else answer.document
        if isinstance(given, dict):
            given = given[_chosen(given, self.output)]
        elif isinstance(given[0], dict):  # the rows of a data frame
            names = list(given[0])
            by_class = not self.output and names == [str(number) for number in range(len(names))]
            names = names if by_class else [_chosen(given[0], self.output)]
            given = [[row[name] for name in names] for row in given]
        values = np.array(given)
        return np.array(given, np.float64) if values.dtype.kind == "O" else values  # null stands for NaN


def _chosen(outputs: dict[str, Any], named: str | None) -> str:
    usual = [name for name in _SCORE_NAMES if name in outputs] or list(outputs)
    if named in outputs or (not named and (len(usual) == 1 or usual[0] in _SCORE_NAMES)):
        return named or usual[0]
    raise InputError(f"pipeline.model: the answer has {', '.join(list(outputs)[:10])}; name one in endpoint.output")
