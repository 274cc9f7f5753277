"""Tensors of the Open Inference Protocol: as JSON numbers, or as bytes after the JSON (its binary data extension)."""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from robaudit.pipeline.opaque import as_type

TYPES = {"BF16": "<f4", "FP16": "<f2", "FP32": "<f4", "FP64": "<f8", "BYTES": "O", "BOOL": "?"}
"""numpy has no bfloat16, which is the upper half of a float32."""
TYPES |= {f"{sign}INT{8 * size}": f"<{kind}{size}" for sign, kind in (("", "i"), ("U", "u")) for size in (1, 2, 4, 8)}
HALVES = ("FP16", "BF16")
_LENGTH = struct.Struct("<I")


def written(name: str, datatype: str, values: np.ndarray, binary: bool) -> tuple[dict[str, Any], bytes]:
    """The tensor's entry in the JSON, and its bytes."""
    entry = {"name": name, "shape": list(values.shape), "datatype": datatype}
    flat = as_type(values.ravel(), np.dtype(TYPES[datatype]), name)
    if not binary:
        return entry | {"data": flat.tolist()}, b""
    if datatype == "BYTES":
        raw = b"".join(_LENGTH.pack(len(text)) + text for text in map(str.encode, flat))
    elif datatype == "BF16":
        raw = torch.from_numpy(flat).bfloat16().view(torch.int16).numpy().tobytes()
    else:
        raw = flat.tobytes()
    return entry | {"parameters": {"binary_data_size": len(raw)}}, raw


def read(entries: list[dict[str, Any]], name: str, tail: bytes) -> np.ndarray:
    """The named one of an answer's tensors, whose bytes follow each other in `tail`."""
    sizes = [(entry.get("parameters") or {}).get("binary_data_size", 0) for entry in entries]
    if sum(sizes) != len(tail):
        raise ValueError(f"it announces {sum(sizes)} bytes of tensors, and holds {len(tail)}")
    place = [entry["name"] for entry in entries].index(name)
    entry, raw = entries[place], tail[sum(sizes[:place]) : sum(sizes[: place + 1])]
    datatype = entry["datatype"]
    if not raw:
        values = np.array(entry["data"], TYPES[datatype])
    elif datatype == "BYTES":
        values = np.array(list(_texts(raw)), object)
    elif datatype == "BF16":
        values = (np.frombuffer(raw, "<u2").astype("<u4") << 16).view("<f4")
    else:
        values = np.frombuffer(raw, TYPES[datatype])
    return values.reshape(entry["shape"])


def _texts(raw: bytes) -> Iterator[str]:
    end = 0
    while end < len(raw):
        start = end + _LENGTH.size
        end = start + int.from_bytes(raw[end:start], "little")
        if end > len(raw):
            raise ValueError("a text is longer than its tensor")
        yield raw[start:end].decode()
