"""The graph of a pipeline, checked against the pipeline's real outputs before it is trusted."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from robaudit.errors import first_line
from robaudit.pipeline.graph.ops import Gather, Graph, Sigmoid, Unsupported, pruned
from robaudit.pipeline.graph.rounding import ROUNDOFF, rounding_error
from robaudit.pipeline.graph.trace import trace
from robaudit.pipeline.memory import raise_if_machine_failed
from robaudit.pipeline.randomness import Generators
from robaudit.withholding import for_report

_HEAD_ROUNDOFFS = 128  # a log-probability is above -88, and its error grows with its size
_SATURATED = -80.0


def build_graph(outputs: Callable[[Tensor], Tensor], example: Tensor, probabilities: bool, closest: float) -> Graph:
    """`outputs` gives the model's (points, outputs) matrix. No decision looks closer to 0 or 1 than `closest`."""
    if example.ndim < 2:
        raise Unsupported("the inputs have no axis besides the batch")
    builder, output = trace(outputs, example)
    node, head, classes = output.node, output.head, output.numel()
    error = _HEAD_ROUNDOFFS * ROUNDOFF if head else 0.0
    if probabilities and classes == 1 and not head and isinstance(builder.nodes[node].op, Sigmoid):
        # 1 - p is only as exact as p, which matters for a threshold near 1.
        node, head, error = builder.nodes[node].inputs[0], "sigmoid", (_HEAD_ROUNDOFFS + 4 / closest) * ROUNDOFF
    if probabilities != (head in ("softmax", "sigmoid")):
        raise Unsupported("the model's outputs are neither logits nor one softmax or sigmoid of logits")
    node = builder.shaped(node, (classes,))
    if classes == 1:
        node = builder.add(Gather(index=torch.arange(2, device=example.device)), (2,), node)
    nodes = pruned(builder.nodes, node)
    if not all(node.size for node in nodes):
        raise Unsupported("the scores depend on a tensor that has no values")
    return Graph(nodes, head, error)


def check_graph(graph: Graph, scores: Callable[[Tensor], Tensor], model: nn.Module, probes: Tensor) -> None:
    """Raise Unsupported unless the pipeline is deterministic on the probes and agrees with the graph there."""
    generators = Generators(model, probes.device)  # the tracer takes draws from outside torch for constants
    before = generators.state()
    try:
        with torch.no_grad():
            real, again = scores(probes), scores(probes)
    except Exception as error:
        raise_if_machine_failed(error)
        raise Unsupported(for_report(f"the model fails on a batch of random inputs: {first_line(error)}")) from error
    if before != generators.state() or not torch.allclose(real, again, rtol=0, atol=0, equal_nan=True):
        raise Unsupported("the model has a random layer, or keeps state from one call to the next")
    real, exact = real.double(), graph(probes.double())
    if real.shape != exact.shape:
        raise Unsupported("the model's number of outputs depends on the size of the batch")
    allowed = rounding_error(graph, probes)
    if graph.head:
        exact, allowed = exact.log_softmax(1), 2 * allowed.amax(1, keepdim=True)
        if graph.head == "sigmoid":
            real, exact = real.exp(), exact.exp()
        real, exact = real.clamp(min=_SATURATED), exact.clamp(min=_SATURATED)
    if not ((real - exact).abs() <= allowed).all():
        raise Unsupported(
            f"the traced graph differs from the pipeline by {(real - exact).abs().max():.2g}, more than float32 "
            "rounding explains; the model may mix the points of a batch, overflow, or compute in low precision"
        )
