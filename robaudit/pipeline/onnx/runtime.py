"""An ONNX graph in onnxruntime: the oracle for a translation, and the way to run what has none."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto
from torch import Tensor

from robaudit.errors import InputError
from robaudit.execution.hashing import hash_bytes
from robaudit.pipeline.declared import as_declared
from robaudit.pipeline.onnx.external import external_tensors, load_external
from robaudit.pipeline.onnx.limits import TooLarge
from robaudit.pipeline.onnx.module import filled
from robaudit.pipeline.onnx.read import declared_shape, graph_inputs, scores_output
from robaudit.pipeline.onnx.runtime_limits import cap_memory, raise_if_over, with_guarded_loops
from robaudit.pipeline.onnx.trial import try_apart
from robaudit.pipeline.opaque import Opaque, as_type


class RuntimeModel(Opaque):
    def __init__(
        self, onnxruntime: Any, model: ModelProto, path: Path, *, optimized: bool = True, sound: bool = False
    ) -> None:
        """`sound` says that our translation has run the graph, so that it needs no trial, no limits and no hash."""
        for tensor in external_tensors(model):
            load_external(tensor, path)
        content = model.SerializeToString()
        super().__init__("in onnxruntime", "" if sound else hash_bytes(content))
        self._output = scores_output(model.graph, path)
        self._inputs = {
            value.name: (onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type), declared_shape(value))
            for value in graph_inputs(model.graph)
        }
        options = onnxruntime.SessionOptions()
        if not sound:
            content = with_guarded_loops(content, self.structure_hash)
            try_apart(content, {name: _blank(*kind) for name, kind in self._inputs.items()}, path)
            cap_memory(onnxruntime, options)
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4
        if not optimized:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry("session.disable_prepacking", "1")  # It would not pay in one call.
        # From bytes, so that onnxruntime itself follows no path that the file names.
        self._session = onnxruntime.InferenceSession(
            content, options, providers=["CPUExecutionProvider"], enable_fallback=False
        )
        self.input_shape = shape = next(iter(self._inputs.values()))[1]
        self._batch = shape[0] if shape else None

    def scores(self, x: Tensor) -> np.ndarray:
        if self._batch is None:
            return self._run_what_fits(x)
        parts = [self._run(piece).reshape(self._batch, -1) for piece in filled(x, self._batch).split(self._batch)]
        return np.concatenate(parts)[: len(x)]

    def _run_what_fits(self, x: Tensor) -> np.ndarray:
        """The limits are on one input, whatever batch we chose."""
        try:
            return self._run(x)
        except TooLarge:
            if len(x) == 1:
                raise
        return np.concatenate([self._run_what_fits(half).reshape(len(half), -1) for half in x.chunk(2)])

    def _run(self, x: Tensor) -> np.ndarray:
        (name, (dtype, shape)), *others = self._inputs.items()
        if others or (dtype.kind != "f" and self.layout):
            columns = self.columns(x, list(self._inputs))
            feed = {
                name: as_type(columns[name], dtype, name).reshape(-1, *[1] * (len(shape or (0,)) - 1))
                for name, (dtype, shape) in self._inputs.items()
            }
        else:
            values = as_declared(x, shape, "the ONNX file").numpy()
            if dtype.kind != "f" and not _fits(values, dtype):
                raise InputError(f"pipeline.model: takes {dtype} values; declare their range, like [0, 255]")
            feed = {name: np.ascontiguousarray(values, dtype) if dtype.kind == "f" else as_type(values, dtype, name)}
        try:
            return self._session.run([self._output], feed)[0]
        except Exception as error:
            raise_if_over(str(error))
            raise


def _blank(dtype: np.dtype[Any], shape: tuple[int | None, ...] | None) -> np.ndarray:
    return np.full([size or 1 for size in shape or (1,)], "0" if dtype.kind == "O" else 0, dtype)


def _fits(values: np.ndarray, dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "iu" and np.iinfo(dtype).min <= values.min() and values.max() <= np.iinfo(dtype).max
