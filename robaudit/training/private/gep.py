"""Gradient embedding perturbation (Yu et al., 2021).

Gradients lie close to a subspace that public points reveal. Their part in it is short to write, so it takes little
noise; what is left has a small norm, so it can be clipped hard.
"""

import math
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from robaudit.errors import InputError
from robaudit.pipeline.device import send
from robaudit.pipeline.kernels import product
from robaudit.spec.mechanism import Gep
from robaudit.spec.private_training import GepTraining
from robaudit.spec.recipe import Training
from robaudit.training.learner import Learner
from robaudit.training.private.dp_sgd import DpSgdRule, clip_factors
from robaudit.training.private.per_record import Chunk
from robaudit.training.private.rule import Given

MAX_BASIS_NUMBERS = 2**31
_MATRIX_NUMBERS = 1 << 25
_RESIDUAL_MARGIN = 1e-4
"""The residual's squared norm is a difference of two others. This share of the whole covers its rounding."""


class GepRule(DpSgdRule):
    privacy: GepTraining

    def __init__(self, learner: Learner, x: Tensor, y: Tensor, training: Training, given: Given) -> None:
        super().__init__(learner, x, y, training, given)
        assert given.public_x is not None
        self._anchors = given.public_x
        count = min(self.privacy.groups, len(self.sizes))
        ends = [len(self.sizes) * group // count for group in range(count + 1)]
        self.groups = [range(start, end) for start, end in pairwise(ends)]
        self._widths = [sum(self.sizes[place] for place in group) for group in self.groups]
        self.ranks = _share_basis(self.privacy.basis, self._widths)
        if max(self.ranks) > len(self._anchors):
            raise InputError(
                f"training.privacy.basis: {len(self._anchors)} public points cannot span a group's {max(self.ranks)} "
                "directions; lower it, or give more `public_data`"
            )
        if (numbers := sum(map(math.prod, zip(self.ranks, self._widths, strict=True)))) > MAX_BASIS_NUMBERS:
            raise InputError(
                f"training.privacy.basis: would hold {numbers:,} numbers, above the limit of {MAX_BASIS_NUMBERS:,}; "
                "lower it, raise `groups`, or freeze layers"
            )

    def _mechanism(self, noise: float, steps: int) -> Gep:
        return Gep(
            type="gep",
            sampling="poisson",
            noise_multiplier=noise,
            sample_rate=self.sample_rate,
            steps=steps,
            residual=self.privacy.residual,
        )

    def widest_pass(self, rows: int) -> int:
        return max(rows, len(self._anchors))

    def noisy_sum(self, x: Tensor, y: Tensor) -> Tensor:
        privacy, bases = self.privacy, self.anchor_bases()
        keeps_residual = privacy.residual == "noised"
        embedded = self.draw_noise(sum(self.ranks), privacy.clip_norm)
        total = self.draw_noise(sum(self.sizes), privacy.residual_clip_norm if keeps_residual else 0)
        for chunk, matrices in self._matrices(x, y):
            embeddings = torch.cat([product(rows, basis) for rows, basis in zip(matrices, bases, strict=True)], 1)
            lengths = torch.linalg.vector_norm(embeddings, dim=1)
            weights = clip_factors(lengths, privacy.clip_norm)
            if keeps_residual:
                residuals = (
                    ((1 + _RESIDUAL_MARGIN) * chunk.norms.square() - lengths.square()).clamp(min=0).sqrt().float()
                )
                residual_weights = clip_factors(residuals, privacy.residual_clip_norm)
                # A residual is the gradient less its embedding, so it need not be formed.
                chunk.add_to(total, residual_weights)
                weights = weights - residual_weights
            embedded += weights @ embeddings
        for part, basis, coordinates in zip(total.split(self._widths), bases, embedded.split(self.ranks), strict=True):
            part.addmv_(basis, coordinates)
        return total

    def anchor_bases(self) -> list[Tensor]:
        """For each group, orthonormal columns near the top singular vectors of the public points' gradients."""
        labels = self.random_labels(len(self._anchors))
        bases = [
            send(self.randomness.normal(width * rank).view(width, rank), self.learner.device)
            for width, rank in zip(self._widths, self.ranks, strict=True)
        ]
        for _ in range(self.privacy.power_iterations):
            images = [torch.zeros_like(basis) for basis in bases]
            for _, matrices in self._matrices(self._anchors, labels):
                for image, rows, basis in zip(images, matrices, bases, strict=True):
                    image += product(rows.T, product(rows, basis))
            # Householder's QR is orthonormal even where the gradients span less, and the clipping relies on that.
            bases = [torch.linalg.qr(image).Q for image in images]
        return bases

    def _matrices(self, x: Tensor, y: Tensor) -> Iterator[tuple[Chunk, list[Tensor]]]:
        for chunk in self.per_record.chunks(x, y, max(1, _MATRIX_NUMBERS // sum(self.sizes))):
            yield chunk, [chunk.matrix(group) for group in self.groups]


def _share_basis(basis: int, widths: list[int]) -> list[int]:
    """In proportion to the root of each group's size."""
    roots = [math.sqrt(width) for width in widths]
    return [min(width, max(1, round(basis * root / sum(roots)))) for width, root in zip(widths, roots, strict=True)]
