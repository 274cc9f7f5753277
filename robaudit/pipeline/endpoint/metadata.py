"""What an Open Inference server says of itself and of a model. It need not say anything."""

from dataclasses import dataclass, replace

from robaudit.errors import InputError
from robaudit.pipeline.endpoint.client import Client, Message
from robaudit.pipeline.endpoint.tensor_data import HALVES, TYPES


@dataclass(frozen=True)
class Declared:
    """An input, as a server's metadata describes it."""

    name: str = "input-0"
    datatype: str = "FP32"
    shape: tuple[int | None, ...] = ()


@dataclass(frozen=True)
class Served:
    inputs: tuple[Declared, ...] = ()
    has_halves: bool = False
    binary: bool = False
    """Tensors travel as bytes."""
    max_batch: int = 0
    """0 if the server names no limit."""


def ask_about(model: str, client: Client) -> Served:
    served = client.request(model, None, _served, optional=True) or Served()
    host, models, _ = model.rpartition("/v2/models/")
    if not (served.inputs and models):
        return served
    name, extensions = client.request(f"{host}/v2", None, _server, optional=True) or ("", [])
    # KServe's own server takes bytes without saying so, and takes half precision in no other way.
    served = replace(served, binary="binary_tensor_data" in extensions or (served.has_halves and name == "kserve"))
    if "model_configuration" not in extensions:
        return served
    # Triton's metadata gives the batch as -1, whatever its limit.
    return replace(served, max_batch=client.request(f"{model}/config", None, _max_batch, optional=True) or 0)


def _served(answer: Message) -> Served:
    given, outputs = (answer.document.get(side) or [] for side in ("inputs", "outputs"))
    inputs = tuple(
        Declared(str(one["name"]), one["datatype"], tuple(int(size) if size > 0 else None for size in one["shape"]))
        for one in given
    )
    if unknown := [one.datatype for one in inputs if one.datatype not in TYPES]:
        raise InputError(f"pipeline.model.url: the model takes {unknown[0]!r:.50}, an unknown type; serve it as FP32")
    return Served(inputs, any(one.get("datatype") in HALVES for one in (*given, *outputs)))


def _server(answer: Message) -> tuple[str, list[str]]:
    return answer.document.get("name"), list(answer.document["extensions"])


def _max_batch(answer: Message) -> int:
    return max(0, int(answer.document["max_batch_size"]))
