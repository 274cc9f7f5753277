"""Exact optimisation over a ball cut by a box.

All arguments are non-negative rows (points, coordinates): `size` is a move's size, `weight` a linear function's, and
`room` how far the box lets each coordinate go. `eps` is a number or a column.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_MAX_NEWTON_STEPS = 50


def stretch_l2(size: Tensor, room: Tensor, eps: Tensor | float, most: float = 1e18) -> Tensor:
    """The largest t ≤ `most` for which min(t·size, room) has an L2 norm of at most eps.

    That squared norm is concave and piecewise linear in t², so Newton's method from 0 stays feasible and ends exactly.
    """
    tolerance = 100 * torch.finfo(size.dtype).eps
    size_squared, room_squared = size * size, room * room
    if not size.is_cpu:
        return _by_all_pieces(size_squared, room_squared, eps**2).clamp(0, most**2).sqrt()
    slope = (size_squared * room.sign()).sum(1, keepdim=True)
    t_squared, missing = torch.zeros_like(slope), torch.zeros_like(slope) + eps**2
    for _ in range(_MAX_NEWTON_STEPS):
        t_squared = (t_squared + (missing / slope).nan_to_num(0.0)).clamp(0, most**2)
        unclipped = size_squared * t_squared
        missing = (eps**2 - unclipped.minimum(room_squared).sum(1, keepdim=True)).clamp(min=0)
        if ((missing <= tolerance * eps**2) | (t_squared >= most**2)).all():
            break
        slope = (room_squared - unclipped).sign_().relu_().mul_(size_squared).sum(1, keepdim=True)
    return t_squared.sqrt()


def _by_all_pieces(size_squared: Tensor, room_squared: Tensor, eps_squared: Tensor | float) -> Tensor:
    """t², with no test for the end, for which a GPU would be waited for. It takes a sort, which is slow on a CPU.

    A concave function lies below the line of each of its pieces, so the line that reaches eps² last is the right one.
    """
    order = (room_squared / size_squared).argsort(1)  # In which the coordinates meet the box.
    clipped = F.pad(room_squared.gather(1, order).cumsum(1), (1, 0))
    slopes = F.pad(size_squared.gather(1, order.flip(1)).cumsum(1).flip(1), (0, 1))
    return ((eps_squared - clipped) / slopes).nan_to_num(0.0).amax(1, keepdim=True)


def reach_l2(weight: Tensor, room: Tensor, eps: float, tight: bool) -> Tensor:
    """An upper bound on weight · move. The tight one is Lagrange's dual, which is sound for any multiplier."""
    loose = torch.minimum(eps * torch.linalg.vector_norm(weight, dim=1), (weight * room).sum(1))
    if not tight:
        return loose
    t = stretch_l2(weight.detach(), room, eps)
    move = (weight.detach() * t).minimum(room)
    dual = (weight * move).sum(1) + (eps**2 - (move * move).sum(1)) / (2 * t[:, 0])
    return torch.fmin(loose, dual)


def project_l1(size: Tensor, room: Tensor, eps: Tensor) -> Tensor:
    """clip(size - λ, 0, room) for the least λ ≥ 0 that brings its sum down to eps.

    The sum is piecewise linear in λ: bisection finds the piece, and interpolation the place on it.
    """
    zero = size.new_zeros(())

    def total(threshold: Tensor) -> Tensor:
        return (size - threshold).clamp_(zero, room).sum(1, keepdim=True)

    high = size.amax(1, keepdim=True)
    low = torch.zeros_like(high)
    at_low, at_high = total(low), torch.zeros_like(high)
    for _ in range(50 if size.dtype == torch.float64 else 12):
        middle = (low + high) / 2
        at_middle = total(middle)
        over = at_middle > eps
        low, at_low = torch.where(over, middle, low), torch.where(over, at_middle, at_low)
        high, at_high = torch.where(over, high, middle), torch.where(over, at_high, at_middle)
    threshold = low.lerp(high, ((at_low - eps) / (at_low - at_high)).nan_to_num(0.0).clamp(0, 1))
    moved = (size - threshold).clamp_(zero, room)
    return moved * (eps / moved.sum(1, keepdim=True)).nan_to_num(1.0).clamp(max=1)


def fill_l1(weight: Tensor, room: Tensor, eps: Tensor | float) -> Tensor:
    """The move that maximises weight · move: eps goes to the heaviest coordinates first."""
    ranked = weight.argsort(1, descending=True)
    ranked_room = room.gather(1, ranked)
    left = eps - (ranked_room.cumsum(1) - ranked_room)
    return torch.empty_like(room).scatter_(1, ranked, left.clamp(min=0).minimum(ranked_room))


def reach_l1(weight: Tensor, room: Tensor, eps: float, tight: bool) -> Tensor:
    if tight:
        return (weight * fill_l1(weight.detach(), room, eps)).sum(1)
    return torch.minimum(eps * weight.amax(1), (weight * room).sum(1))
