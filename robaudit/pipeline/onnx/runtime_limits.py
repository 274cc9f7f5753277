"""A size or a loop may depend on the input's values, so onnxruntime is held to these limits in every call."""

import itertools
import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from robaudit.pipeline.onnx.limits import TooLarge

MOST_BYTES = 4 << 30
MOST_ROUNDS = 100_000
_GUARD = "robaudit_loop_guard"
_OVER_THE_CAP = re.compile(
    r"Available memory of \d+ is smaller|storage size overflowed|would require more than \d+ bytes"
)


def too_much_memory() -> TooLarge:
    return TooLarge(
        f"the graph needs more memory in onnxruntime than is free under the limit of {MOST_BYTES >> 30} GiB"
    )


def raise_if_over(message: str) -> None:
    """For the text of an error of onnxruntime."""
    if _OVER_THE_CAP.search(message):
        raise too_much_memory() from None
    if f"Name:'{_GUARD}" in message:
        raise TooLarge(f"the graph needs more rounds of a Loop than the limit of {MOST_ROUNDS:,}") from None


def cap_memory(onnxruntime: Any, options: Any) -> None:
    _register_arena(onnxruntime)
    options.add_session_config_entry("session.use_env_allocators", "1")


@cache
def _register_arena(onnxruntime: Any) -> None:
    """Only an arena that the sessions of a process share can be given a size."""
    kind = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    place = onnxruntime.OrtMemoryInfo("Cpu", kind, 0, onnxruntime.OrtMemType.DEFAULT)
    onnxruntime.create_and_register_allocator(place, onnxruntime.OrtArenaCfg({"max_mem": MOST_BYTES}))


def with_guarded_loops(content: bytes, digest: str) -> bytes:
    """Each Loop gets a node that fails past the limit. With the file's hash in them, the new names are not in use."""
    model, names = ModelProto.FromString(content), (f"{_GUARD}_{digest}_{number}" for number in itertools.count())
    for body in (model.graph, *model.functions):
        _guard(body.node, names, ())
    return model.SerializeToString()


def _guard(nodes: Iterable[NodeProto], names: Iterator[str], outer: tuple[str, ...]) -> None:
    """`outer` names the round that the enclosing loops are in, multiplied, if there are any."""
    for node in nodes:
        for graph in (graph for attribute in node.attribute for graph in (attribute.g, *attribute.graphs)):
            if node.op_type == "Loop" and graph.input:
                rounds, guard = _round_check(graph.input[0].name, outer, names)
                _guard(graph.node, names, (rounds,))
                for position, added in enumerate(guard):
                    graph.node.insert(position, added)
            else:
                _guard(graph.node, names, outer)


def _round_check(counter: str, outer: tuple[str, ...], names: Iterator[str]) -> tuple[str, list[NodeProto]]:
    """ONNX has no assertion, but a look-up past the end of a table fails."""
    nodes = []

    def add(operator: str, *inputs: str, **attributes: Any) -> str:
        name = next(names)
        nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    one, limit, table = (
        add("Constant", value=numpy_helper.from_array(np.array(value, np.int64))) for value in (1, MOST_ROUNDS + 1, [0])
    )
    rounds = add("Add", counter, one)
    rounds = add("Mul", rounds, *outer) if outer else rounds
    add("Gather", table, add("Div", rounds, limit))
    return rounds, nodes
