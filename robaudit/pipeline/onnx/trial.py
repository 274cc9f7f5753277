"""onnxruntime crashes on some damaged files, and others take any memory or time. A process apart finds that out."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

from robaudit.errors import InputError
from robaudit.pipeline.onnx import runtime_limits

_SECONDS = 120
_NO_MEMORY = re.compile(r"bad_alloc|MemoryError|Failed to allocate", re.IGNORECASE)
# It imports nothing of ours, so it starts in a fraction of a second.
_PROGRAM = """
import contextlib, pickle, resource, sys, onnxruntime
content, feed, memory = pickle.load(sys.stdin.buffer)
with contextlib.suppress(ValueError):  # a lower limit holds already
    resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"], enable_fallback=False).run(None, feed)
"""


def try_apart(content: bytes, feed: dict[str, np.ndarray], path: Path) -> None:
    """An ordinary error passes here: the caller meets it again, with its message."""
    work = pickle.dumps((content, feed, runtime_limits.MOST_BYTES + 4 * len(content)))
    settings = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # Each thread's buffer would count.
    try:
        trial = subprocess.run(
            [sys.executable, "-P", "-c", _PROGRAM], input=work, env=settings, capture_output=True, timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"{path}: onnxruntime gave no answer for one input in {_SECONDS} s; check its loops") from None
    if trial.returncode:
        message = trial.stderr.decode(errors="replace")
        runtime_limits.raise_if_over(message)
        if _NO_MEMORY.search(message):
            raise runtime_limits.too_much_memory()
    if trial.returncode not in (0, 1):
        raise InputError(f"{path}: onnxruntime crashes on this graph, so it is probably damaged; export it again")
