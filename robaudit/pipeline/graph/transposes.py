"""The transposes of a graph's linear operators, other than convolutions: from weights on the output to the inputs."""

import math
from collections.abc import Sequence

from torch import Tensor

from robaudit.pipeline.graph.ops import Add, Dense, Gather, Op, Reshape, Scale, Shape
from robaudit.pipeline.kernels import product


def transposed(op: Op, a: Tensor, shapes: Sequence[Shape], batch_axes: int) -> Sequence[Tensor]:
    """One tensor for each input, whose shapes are given. It is not differentiable."""
    batch = a.shape[:batch_axes]
    match op:
        case Dense(weight=weight, axis=axis):
            a = a.transpose(axis, -1)
            return [product(a.flatten(0, -2), weight).reshape(*a.shape[:-1], weight.shape[1]).transpose(axis, -1)]
        case Scale(weight=weight):
            return [a * weight.to(a.dtype)]
        case Add():
            return [a, a]
        case Reshape():
            return [a.reshape(*batch, *shapes[0])]
        case Gather(index=index):
            sizes, a = [1, *map(math.prod, shapes)], a.flatten(batch_axes)
            flat = a.new_zeros(*batch, sum(sizes)).scatter_add_(-1, index.reshape(-1).expand_as(a), a)
            parts = flat.split_with_sizes(sizes, -1)[1:]
            return [part.reshape(*batch, *shape) for part, shape in zip(parts, shapes, strict=True)]
    raise NotImplementedError(type(op).__name__)
