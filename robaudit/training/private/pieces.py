"""One parameter's gradients for each record of a chunk, in whichever form is cheapest to measure and to sum."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from robaudit.pipeline.kernels import product

Arrange = Callable[[Tensor], Tensor]
"""From flat gradients (records, size) to (records, *the parameter's shape)."""


@dataclass
class Dense:
    values: Tensor
    """(records, size)."""
    arrange: Arrange

    def squared_norms(self) -> Tensor:
        return torch.linalg.vector_norm(self.values, dim=1).square()

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return self.arrange(weights[None].to(self.values) @ self.values)[0]

    def dense(self) -> Tensor:
        return self.arrange(self.values)

    def only(self, records: Tensor) -> "Dense":
        """With zeros for the records outside a mask, whatever they held."""
        return Dense(self.values.where(records[:, None], 0), self.arrange)

    def held(self) -> int:
        """How many numbers this form keeps."""
        return self.values.numel()


@dataclass
class Outer:
    """Each record's gradient is outputsᵀ inputs, and is never formed (Bu et al., 2023)."""

    outputs: Tensor
    """(records, positions, p): the gradients of the layer's outputs."""
    inputs: Tensor
    """(records, positions, d)."""
    arrange: Arrange

    def squared_norms(self) -> Tensor:
        if self.inputs.shape[1] == 1:
            norms = [torch.linalg.vector_norm(side, dim=(1, 2)) for side in (self.outputs, self.inputs)]
            return (norms[0] * norms[1]).square()
        terms = product(self.outputs, self.outputs.mT) * product(self.inputs, self.inputs.mT)
        # Positions can cancel, and rounding must not then hide what is left from the clipping.
        rounding = 4 * torch.finfo(terms.dtype).eps * terms.abs().sum((1, 2))
        return terms.sum((1, 2)).clamp(min=0) + rounding

    def weighted_sum(self, weights: Tensor) -> Tensor:
        scaled = self.outputs * weights[:, None, None].to(self.outputs)
        return self.arrange(product(scaled.flatten(0, 1).T, self.inputs.flatten(0, 1)).reshape(1, -1))[0]

    def dense(self) -> Tensor:
        return self.arrange(product(self.outputs.mT, self.inputs).flatten(1))

    def only(self, records: Tensor) -> "Outer":
        outputs, inputs = (side.where(records[:, None, None], 0) for side in (self.outputs, self.inputs))
        return Outer(outputs, inputs, self.arrange)

    def held(self) -> int:
        return self.outputs.numel() + self.inputs.numel()


@dataclass
class Rows:
    """The gradients of an embedding table: only the rows that a record looked up."""

    rows: Tensor
    """(records, positions)."""
    outputs: Tensor
    """(records, positions, width)."""
    height: int

    def _by_record(self, places: Tensor, count: int) -> Tensor:
        """(records, count, width): the outputs, added up at these places in a table for each record."""
        cells = places + count * torch.arange(len(places), device=places.device)[:, None]
        return self._added(cells.flatten(), self.outputs, len(places) * count).unflatten(0, (-1, count))

    def _added(self, places: Tensor, outputs: Tensor, count: int) -> Tensor:
        return outputs.new_zeros(count, outputs.shape[2]).index_add_(0, places, outputs.flatten(0, 1))

    def squared_norms(self) -> Tensor:
        # Each record's distinct rows are numbered by a sort, since `unique` waits for a GPU.
        ordered, order = self.rows.sort(1)
        ranks = torch.empty_like(order).scatter_(1, order, ordered.diff(prepend=ordered[:, :1]).sign_().cumsum(1))
        return self._by_record(ranks, ranks.shape[1]).square_().sum((1, 2))

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return self._added(self.rows.flatten(), self.outputs * weights[:, None, None].to(self.outputs), self.height)

    def dense(self) -> Tensor:
        return self._by_record(self.rows, self.height)

    def only(self, records: Tensor) -> "Rows":
        return Rows(self.rows, self.outputs.where(records[:, None, None], 0), self.height)

    def held(self) -> int:
        return self.outputs.numel()


Piece = Dense | Outer | Rows


def shaped(shape: torch.Size) -> Arrange:
    return lambda flat: flat.reshape(len(flat), *shape)


def dense_piece(gradients: Tensor) -> Dense:
    """From (records, *the parameter's shape)."""
    return Dense(gradients.reshape(len(gradients), -1), shaped(gradients.shape[1:]))


def grams_are_cheaper(positions: int, p: int, d: int) -> bool:
    """Than forming each record's p x d gradient."""
    return positions == 1 or 2 * positions * (p + d) < p * d


def outer_piece(outputs: Tensor, inputs: Tensor, arrange: Arrange) -> Piece:
    positions, p, d = inputs.shape[1], outputs.shape[2], inputs.shape[2]
    if grams_are_cheaper(positions, p, d):
        return Outer(outputs, inputs, arrange)
    if d < p:  # The product is fastest with its longer side last.
        return Dense(product(inputs.mT, outputs).flatten(1), lambda flat: arrange(flat.view(-1, d, p).mT.flatten(1)))
    return Dense(product(outputs.mT, inputs).flatten(1), arrange)
