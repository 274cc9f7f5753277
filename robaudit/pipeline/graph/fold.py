"""Merge scalings (normalisation, batch norm, a separate bias) into the layer beside them, to save passes."""

from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor

from robaudit.pipeline.graph.ops import Affine, Conv, Dense, Node, Scale, pruned


def folded(nodes: tuple[Node, ...]) -> tuple[Node, ...]:
    uses = Counter(source for node in nodes for source in node.inputs)
    result = list(nodes)
    for position, node in enumerate(nodes):
        if not isinstance(node.op, Scale | Conv | Dense) or uses[node.inputs[0]] > 1:
            continue
        earlier = result[node.inputs[0]]
        if isinstance(earlier.op, Scale | Conv | Dense) and (merged := _merged(earlier.op, node.op)) is not None:
            # The bias is the pair's value at zero. After a padded convolution it differs along the border.
            zero = node.op.weight.new_zeros(1, *earlier.shape)
            at_zero = zero if earlier.op.bias is None else zero + earlier.op.bias
            result[position] = Node(replace(merged, bias=node.op(at_zero)[0]), earlier.inputs, node.shape)
    return pruned(result, len(result) - 1)


def _merged(first: Scale | Conv | Dense, second: Scale | Conv | Dense) -> Affine | None:
    """The linear part of `second` after `first`, if one operator can hold it."""
    if isinstance(first, Scale) and isinstance(second, Scale):
        return Scale(weight=first.weight * second.weight)
    if isinstance(second, Scale) and (second.weight == 1).all():
        return first
    if isinstance(second, Scale) and (factors := _along_channels(second.weight, first)) is not None:
        return replace(first, weight=(first.weight * factors.view(-1, *[1] * (first.weight.ndim - 1))).contiguous())
    if isinstance(first, Scale) and (factors := _along_channels(first.weight, second)) is not None:
        if isinstance(second, Dense):
            return replace(second, weight=second.weight * factors)
        if isinstance(second, Conv) and second.groups == 1:
            return replace(second, weight=second.weight * factors[:, None, None])
    return None


def _along_channels(weight: Tensor, layer: Affine) -> Tensor | None:
    """The factors as a vector, if they vary only along the axis that the layer mixes."""
    axis = layer.axis if isinstance(layer, Dense) else -3
    return torch.flatten(weight) if weight.numel() == weight.shape[axis] else None
