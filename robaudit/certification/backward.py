"""The backward pass of CROWN: carry linear forms from a node to the input, and bound them there from below.

Coefficients have the shape (groups, rows, *node shape), or for an image (groups, rows, *frame, channels). The rows
of a group belong to one point and one place, so they share each look-up of that point's lines.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from robaudit.certification.frames import Frame, Route, whole
from robaudit.certification.relax import Lines
from robaudit.certification.slide import Slide
from robaudit.pipeline.graph.ops import Conv, Gather, MaxPool, Node
from robaudit.pipeline.graph.transposes import transposed
from robaudit.threat.hull import Reach


@dataclass(frozen=True)
class Relaxation:
    """A graph in which each nonlinearity, for a batch of points, is replaced by its lines or by its interval.

    The tensors of images have their channels last.
    """

    nodes: Sequence[Node]
    slides: dict[tuple[int, int], Slide]
    lines: dict[int, Sequence[Tensor]]
    ends: dict[int, tuple[Tensor, Tensor]]
    """The nodes at which a pass stops, the input among them: how far each value can fall, and how far rise."""
    reach: Reach | None


def channels_last(values: Tensor, batch_axes: int = 1) -> Tensor:
    return values.movedim(-3, -1).contiguous() if values.ndim == batch_axes + 3 else values


def channels_first(values: Tensor, batch_axes: int = 1) -> Tensor:
    return values.movedim(-1, -3) if values.ndim == batch_axes + 3 else values


class Tables:
    """What the passes along one route look up, laid out once for all of them. Off the map, every value is zero."""

    def __init__(self, relaxation: Relaxation, route: Route) -> None:
        self.relaxation, self.frames = relaxation, route.frames
        self.parts: dict[int, Sequence[Tensor]] = {}
        self.inside: dict[int, Tensor] = {}
        """For a linear node whose frame can overhang: ones on the map."""
        like = relaxation.ends[0][0]
        for position, frame in route.frames.items():
            still, parts = whole(relaxation.nodes[position].shape), relaxation.ends.get(position)
            if found := parts or relaxation.lines.get(position):
                self.parts[position] = [
                    frame.windows(still.refit(part, frame.swept)) if frame.moves else part for part in found
                ]
            elif frame.moves and still.joined(frame.swept) != still:
                self.inside[position] = frame.windows(still.refit(like.new_ones(*still.size, 1), frame.swept))


class Pass:
    """One backward pass. It collects, for each row, a lower bound on how much its form can change over the set."""

    def __init__(self, tables: Tables, point: Tensor, place: tuple[Tensor, ...] = (), tight: bool = False) -> None:
        """`place` is each group's row and column in the map at which moving frames start."""
        self._tables, self._nodes = tables, tables.relaxation.nodes
        self._point, self._place, self._tight = point, place, tight
        self._pending: dict[int, Tensor] = {}
        self._changes: list[Tensor] = []
        self.at_input: Tensor | None = None

    def send(self, position: int, a: Tensor, frame: Frame) -> None:
        """Add coefficients on a node."""
        planned = self._tables.frames[position]
        if frame.moves and not planned.moves:
            canvas = a.new_zeros(*a.shape[:2], *frame.swept.size, a.shape[-1])
            frame.windows(canvas)[torch.arange(len(a), device=a.device), :, self._place[0], self._place[1]] = a
            a, frame = canvas, frame.swept
        a = frame.refit(a, planned).contiguous()
        self._pending[position] = self._pending[position] + a if position in self._pending else a

    def run(self) -> Tensor:
        self.walk()
        return torch.stack(self._changes).sum(0)

    def walk(self) -> None:
        for position, frame in self._tables.frames.items():
            if (a := self._pending.pop(position, None)) is None:
                continue
            if position in self._tables.relaxation.ends:
                self._end(position, a, *self._look_up(position, frame))
            elif position in self._tables.relaxation.lines:
                self._through_lines(position, a, frame, self._look_up(position, frame))
            else:
                self._through_linear(position, a, frame)

    def _look_up(self, position: int, frame: Frame) -> list[Tensor]:
        parts = self._tables.parts[position]
        if frame.moves:
            return [part[self._point, *self._place].unsqueeze(1) for part in parts]
        return [part.index_select(0, self._point).unsqueeze(1) for part in parts]

    def _end(self, position: int, a: Tensor, fall: Tensor, rise: Tensor) -> None:
        reach = self._tables.relaxation.reach
        if position == 0:
            self.at_input = channels_first(a, 2)
        if position == 0 and reach is not None:
            weight, room = (channels_first(part.flatten(0, 1)) for part in (a.abs(), torch.where(a > 0, fall, rise)))
            self._changes.append(-reach(weight.contiguous(), room.contiguous(), self._tight).reshape(a.shape[:2]))
        else:
            self._changes.append(_dot(a.clamp(max=0), fall + rise) - _dot(a, fall))

    def _through_lines(self, position: int, a: Tensor, frame: Frame, parts: list[Tensor]) -> None:
        """Positive coefficients take the line below, negative ones the line above."""
        node, negative, lines = self._nodes[position], a.clamp(max=0), Lines(*parts)
        self._changes += [_dot(a, lines.gap_below), _dot(negative, lines.gap_rise)]
        if isinstance(node.op, MaxPool):
            slide = self._tables.relaxation.slides[position, 0]
            below, rise = (slope.unflatten(-1, (-1, node.shape[0])) for slope in lines[:2])
            taps = (a.unsqueeze(-2) * below).addcmul_(negative.unsqueeze(-2), rise)
            self.send(node.inputs[0], slide.spread(taps), frame.before(slide))
        else:
            self.send(node.inputs[0], negative.mul_(lines.slope_rise).addcmul_(a, lines.slope_below), frame)

    def _through_linear(self, position: int, a: Tensor, frame: Frame) -> None:
        node = self._nodes[position]
        if position in self._tables.inside:  # what fell on padding goes no further
            a = a * self._tables.inside[position][self._place].unsqueeze(1)
        if isinstance(node.op, Conv) or (isinstance(node.op, Gather) and frame.moves):
            for argument, source in enumerate(node.inputs):
                slide = self._tables.relaxation.slides[position, argument]
                self.send(source, slide.transposed(a.flatten(0, 1)).unflatten(0, a.shape[:2]), frame.before(slide))
            return
        shapes = [self._nodes[source].shape for source in node.inputs]
        parts = transposed(node.op, channels_first(a, 2), shapes, batch_axes=2)
        for source, shape, part in zip(node.inputs, shapes, parts, strict=True):
            self.send(source, channels_last(part, 2), frame if frame.moves else whole(shape))


def _dot(a: Tensor, values: Tensor) -> Tensor:
    return torch.bmm(values.flatten(2), a.flatten(2).transpose(1, 2)).squeeze(1)
