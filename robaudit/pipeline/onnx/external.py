"""Weights that lie in files beside the ONNX file."""

from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import Message
from onnx import ModelProto, TensorProto
from onnx.external_data_helper import ExternalDataInfo, load_external_data_for_tensor, uses_external_data

from robaudit.errors import InputError
from robaudit.execution.hashing import hash_file

_MOST_COPIES = 4
"""Tied weights may share their bytes."""


def external_tensors(message: Message) -> Iterator[TensorProto]:
    """Wherever they are: in attributes, subgraphs and functions too."""
    if isinstance(message, TensorProto):
        if uses_external_data(message):
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for inner in [value] if isinstance(value, Message) else value:
                yield from external_tensors(inner)


def check_external(model: ModelProto, path: Path) -> None:
    """Each tensor gets a copy of its bytes, so many that point at the same ones could fill any memory."""
    sizes, asked = {}, 0
    for place in map(ExternalDataInfo, external_tensors(model)):
        status = _file(place, path).stat()
        sizes[status.st_dev, status.st_ino] = status.st_size
        rest = max(0, status.st_size - (place.offset or 0))
        asked += rest if place.length is None else min(rest, place.length)
    if asked > _MOST_COPIES * (held := sum(sizes.values())):
        raise InputError(
            f"{path}: its tensors take {asked:,} bytes from files that hold {held:,}, and the limit is {_MOST_COPIES} "
            "times that; export it again, with one tensor for each shared weight"
        )


def load_external(tensor: TensorProto, path: Path) -> None:
    file = _file(ExternalDataInfo(tensor), path)
    hash_file(file)
    try:
        load_external_data_for_tensor(tensor, str(path.parent))
    except (onnx.checker.ValidationError, ValueError, OSError) as error:
        raise InputError(f"{file}: cannot read the model's weights ({error}); copy the whole file here") from None
    tensor.data_location = TensorProto.DEFAULT
    del tensor.external_data[:]


def _file(place: ExternalDataInfo, path: Path) -> Path:
    file = path.parent / place.location
    if not file.resolve().is_relative_to(path.parent.resolve()):
        raise InputError(
            f"{path}: its weights are said to be in {place.location!r}, outside its folder; that is refused"
        )
    if not file.is_file():
        raise InputError(f"{file}: the model's weights should be here; copy this file along with {path.name}")
    return file
