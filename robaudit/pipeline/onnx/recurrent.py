"""RNN, GRU and LSTM, one step of the sequence at a time."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from robaudit.pipeline.onnx.limits import check_steps
from robaudit.pipeline.onnx.registry import Kernel, Operator, Untranslatable, translates

State = tuple[Tensor, ...]
"""The hidden values, and for an LSTM the cell's."""
Cell = Callable[[Tensor, State, Tensor, Tensor, Tensor | None], State]
"""From the input's share of the gates, the state, the recurrent weights and bias, and the peepholes."""
_BACKWARDS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
"""For each direction that a layer runs in: whether it starts at the end."""
RECURRENT = ("RNN", "GRU", "LSTM")


@translates("RNN")
def _rnn(node: Operator) -> Kernel:
    is_relu = b"Relu" in node.get("activations", ())

    def cell(gates: Tensor, state: State, weight: Tensor, bias: Tensor, _: Tensor | None) -> State:
        return ((torch.relu if is_relu else torch.tanh)(gates + F.linear(state[0], weight, bias)),)

    return _layer(node, cell, [b"Relu" if is_relu else b"Tanh"], states=1)


@translates("GRU")
def _gru(node: Operator) -> Kernel:
    def cell(gates: Tensor, state: State, weight: Tensor, bias: Tensor, _: Tensor | None) -> State:
        (hidden,), own = state, gates.chunk(3, -1)
        update, reset, carried = F.linear(hidden, weight, bias).chunk(3, -1)
        update, reset = (own[0] + update).sigmoid(), (own[1] + reset).sigmoid()
        if node.get("linear_before_reset"):
            carried = reset * carried
        else:
            carried = F.linear(reset * hidden, weight.chunk(3)[2], bias.chunk(3)[2])
        return ((1 - update) * (own[2] + carried).tanh() + update * hidden,)

    return _layer(node, cell, [b"Sigmoid", b"Tanh"], states=1)


@translates("LSTM")
def _lstm(node: Operator) -> Kernel:
    def cell(gates: Tensor, state: State, weight: Tensor, bias: Tensor, peepholes: Tensor | None) -> State:
        hidden, memory = state
        let_in, let_out, keep, news = (gates + F.linear(hidden, weight, bias)).chunk(4, -1)

        def opened(gate: Tensor, position: int, seen: Tensor) -> Tensor:
            return (gate if peepholes is None else gate + peepholes.chunk(3)[position] * seen).sigmoid()

        later = opened(keep, 2, memory) * memory + opened(let_in, 0, memory) * news.tanh()
        return opened(let_out, 1, later) * later.tanh(), later

    return _layer(node, cell, [b"Sigmoid", b"Tanh", b"Tanh"], states=2)


def _layer(node: Operator, cell: Cell, activations: list[bytes], states: int) -> Kernel:
    directions = _BACKWARDS.get(node.get("direction", "forward"), ())
    usual = activations * len(directions)
    if not directions or node.get("activations", usual) != usual:
        raise Untranslatable("another direction or other activations than the usual")
    if "clip" in node.attributes or node.get("input_forget") or node.get("layout"):
        raise Untranslatable("clipping, coupled gates or the batch first")

    def run(x: Tensor, forward: Tensor, recurrent: Tensor, *optional: Tensor | None) -> tuple[Tensor, ...]:
        biases, lengths, *starts, peepholes = (*optional, *[None] * 5)[: 3 + states]
        check_steps(len(x))
        results = []
        for side, backwards in enumerate(directions):
            own_bias, bias = (forward.new_zeros(2 * forward.shape[1]) if biases is None else biases[side]).chunk(2)
            gates, blank = F.linear(x, forward[side], own_bias), x.new_zeros((x.shape[1], recurrent.shape[2]))
            state, outputs = tuple(blank if start is None else start[side] for start in starts), []
            steps = list(enumerate(gates.unbind()))  # A slice each would cost the whole sequence in the backward pass.
            for time, step in steps[:: -1 if backwards else 1]:
                later = cell(step, state, recurrent[side], bias, None if peepholes is None else peepholes[side])
                if lengths is not None:
                    going = (lengths > time)[:, None]
                    later = tuple(new.where(going, old) for new, old in zip(later, state, strict=True))
                state = later
                outputs.append(state[0] if lengths is None else state[0].where(going, blank))
            results.append((torch.stack(outputs[:: -1 if backwards else 1]), *state))
        sequence, *ends = zip(*results, strict=True)
        return (torch.stack(sequence, 1), *map(torch.stack, ends))[: node.outputs]

    return run
