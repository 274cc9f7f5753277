"""The IDX files in which MNIST and its relatives are shipped, packed with gzip or not."""

import gzip
import math
import mmap
import re
import zlib
from pathlib import Path

import numpy as np

from robaudit.data import arrays
from robaudit.errors import InputError
from robaudit.execution.hashing import hash_file

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def is_idx(path: Path) -> bool:
    return bool(re.search(r"(idx\d?|ubyte)(\.gz)?$", path.name.lower()))


def labels_beside(images: Path) -> Path | None:
    """t10k-labels-idx1-ubyte.gz for t10k-images-idx3-ubyte.gz."""
    labels = images.with_name(re.sub(r"images([-.]idx)3", r"labels\g<1>1", images.name))
    return labels if labels != images and labels.is_file() else None


def read_idx(path: Path) -> np.ndarray:
    hash_file(path)
    packed = path.suffix.lower() == ".gz"
    try:
        with gzip.open(path) if packed else path.open("rb") as file:
            first, second, kind, axes = file.read(4)
            dtype, shape = np.dtype(_TYPES[kind]), np.frombuffer(file.read(4 * axes), ">u4", axes).tolist()
            size = math.prod(shape) * dtype.itemsize
            arrays.check_unpacked_size(path, 0 if first or second else size)
            if first or second or not axes:
                raise ValueError
            if not packed:  # Only the rows that are used are ever loaded.
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
                return np.frombuffer(mapped, dtype, offset=file.tell()).reshape(shape)
            content = bytearray()  # In pieces, so that a header cannot claim memory that the file does not fill.
            while len(content) <= size and (piece := file.read(1 << 24)):
                content += piece
            return np.frombuffer(content, dtype).reshape(shape)
    except (OSError, EOFError, ValueError, KeyError, zlib.error):
        raise InputError(f"{path}: is cut short, damaged or not an IDX file; fetch it again") from None
