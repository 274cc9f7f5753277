"""One step of input splitting never drops an input at which a clause fails, and what is left open is not proved."""

from dataclasses import replace

import pytest
import torch

from robaudit.certification import input_splits
from robaudit.certification.clauses import Clauses
from robaudit.certification.half_spaces import HalfSpaces
from robaudit.certification.input_splits import _reaches, _Search, _tangents, split_inputs
from robaudit.pipeline.pipeline import Pipeline
from robaudit.threat.projections import reach_l1, reach_l2
from tests.certification.test_input_splits import around, forms, nothing_breaks
from tests.exact import relu_net

GRAPH = Pipeline(relu_net(0, 3, 7, 6, 3), bounds=None).graph((3,))
GRID = torch.cartesian_prod(*[torch.linspace(-1, 1, 13, dtype=torch.float64)] * 3)
POINT = torch.tensor([1, 0, 1, 1, 0, 1])
NORMS = {None: torch.inf, reach_l1: 1, reach_l2: 2}


def problem(reach, rows, share, radius=0.5):
    """The hull, the clauses, each clause's inputs, and at which of them it fails: about `share` of them."""
    hull, matrix = around(2, radius, reach), forms(len(POINT), rows)
    x = hull.center[POINT, None] + radius * GRID[GRID.norm(NORMS[reach], dim=1) <= 1] * (1 - 1e-12)
    values = (GRAPH(x.flatten(0, 1)).unflatten(0, x.shape[:2]) @ matrix.mT).amax(2)
    level = values.quantile(share, 1, keepdim=True) + 1e-9
    return hull, Clauses(POINT, matrix, -level.expand(-1, rows)), x, values <= level


@pytest.fixture(autouse=True)
def small_bundles(monkeypatch):
    monkeypatch.setattr(input_splits, "_BUNDLE", 3)


@pytest.mark.parametrize(("reach", "rows"), [(None, 1), (None, 3), (reach_l1, 1), (reach_l2, 2)])
def test_every_failing_input_stays_in_a_box_in_which_its_clause_is_open(reach, rows):
    hull, clauses, x, fails = problem(reach, rows, 0.02)
    search = _Search(GRAPH, hull, clauses, nothing_breaks)
    search._try = lambda boxes, _: boxes.margin
    pool = search.roots()
    for _ in range(6):
        pool = search.without_lost(search.bound(pool).halves())
    clause = search._members[pool.bundle]
    inside = ((x[clause] >= pool.lower[:, None, None]) & (x[clause] <= pool.upper[:, None, None])).all(3)
    kept = torch.zeros(fails.shape).index_add(0, clause[pool.open], inside[pool.open].float()) > 0
    assert kept[fails].all() and kept.float().mean() < 0.5


def test_a_box_is_bounded_from_its_point_nearest_to_the_centre_of_the_ball():
    """From any other, a member of the ball may be further than the radius."""
    hull, clauses, _, _ = problem(reach_l1, 1, 0.5)
    search, parts = _Search(GRAPH, hull, clauses, nothing_breaks), []
    real, boxes = search._linear_bounds, search.roots()[:1]
    search._linear_bounds = lambda part, rows: parts.append(part) or real(part, rows)
    search.bound(replace(boxes, lower=boxes.lower + torch.tensor([0.625, 0.125, 0])))
    assert torch.allclose(parts[0].center, hull.center[:1] + torch.tensor([0.125, 0, 0]))


def test_an_input_that_cannot_move_does_not_empty_its_box():
    hull, clauses, _, _ = problem(None, 1, 0.9)
    hull.lower[:, 0] = hull.upper[:, 0] = hull.center[:, 0]
    assert not split_inputs(GRAPH, hull, clauses, 2e8, nothing_breaks).any()


@pytest.mark.parametrize("reach", [None, reach_l2])
def test_a_clause_is_proved_just_if_it_holds_and_the_work_suffices(monkeypatch, reach):
    hull, clauses, _, _ = problem(reach, 1, 0.0, 0.3)
    true = torch.tensor([True, False, False, True, True, False])
    clauses = replace(clauses, offsets=clauses.offsets + 0.2 * true[:, None])
    assert torch.equal(split_inputs(GRAPH, hull, clauses, 2e8, nothing_breaks), true)
    assert not split_inputs(GRAPH, hull, clauses, 0, nothing_breaks).any()
    assert not len(split_inputs(GRAPH, hull, clauses[:0], 1, nothing_breaks))
    monkeypatch.setattr(_Search, "_try", lambda self, boxes, _: boxes.margin)
    monkeypatch.setattr(input_splits, "_POOL_ELEMENTS", 1)
    assert not (split_inputs(GRAPH, hull, clauses, 2e8, nothing_breaks) & ~true).any()


@pytest.mark.parametrize("reach", [reach_l1, reach_l2])
@pytest.mark.parametrize("corner", [(0.1, 0.2, -0.1), (-0.3, 0.05, 0.1), (-0.1, -0.4, -0.25)])
def test_tangents_hold_the_balls_part_of_a_box_beside_the_centre(reach, corner):
    hull, slopes = around(2, 0.5, reach)[:1], forms(2, 4)[:1, None]
    lower = hull.center + hull.center.new_tensor(corner)
    tangents, x = _tangents(hull, lower, lower + 0.2, slopes), lower + 0.1 * (GRID + 1)
    x = x[(x - hull.center).norm(NORMS[reach], dim=1) <= 0.5]
    heights = (tangents.slopes[0, 0] @ x.T).amax(1) + tangents.offsets[0, 0]
    assert (heights <= 1e-12).all() and heights.max() > -0.05


@pytest.mark.parametrize("reach", [reach_l1, reach_l2])
def test_tangents_touch_the_ball_and_no_input_of_it_is_out_of_reach(reach):
    hull, slopes = around(2, 0.5, reach), forms(2, 4)[:, None]
    tangents = _tangents(hull, hull.lower, hull.upper, slopes)
    furthest = (tangents.slopes * hull.center[:, None, None]).sum(3) + tangents.offsets
    assert torch.allclose(-furthest, 0.5 * tangents.slopes.norm(torch.inf if reach is reach_l1 else 2, dim=3))
    cut = _tangents(hull, hull.center, hull.upper, -torch.ones_like(slopes))
    assert (cut.offsets[..., 1:] <= -0.5 - hull.center.sum(1)[:, None, None]).all()
    moves = 0.5 * GRID
    found = _reaches(hull[torch.zeros(len(GRID), dtype=torch.long)], hull.center[0] + moves)
    lengths = moves.norm(NORMS[reach], dim=1)
    assert found[lengths < 0.50001].all() and not found[lengths > 0.9].any()


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize(
    ("slope", "offset"), [(0, 0), (1, -torch.inf), (1, torch.inf), (1, torch.nan), (torch.inf, 9), (torch.nan, 9)]
)
def test_a_tie_or_an_overflow_excludes_nothing(slope, offset, rows):
    ones = torch.ones(2).double()
    slopes, offsets = torch.tensor([[slope, 0]] * rows).double(), torch.full((rows,), offset).double()
    lower, upper, _ = HalfSpaces(slopes, offsets).clip(ones, 2 * ones)
    assert lower.tolist() == [1, 1] and upper.tolist() == [2, 2]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("ends", "offset"), [((1, 1), 0), ((1, 9e9), 0), ((0, 1), 1e9)])
def test_clipping_leaves_room_for_its_own_rounding(sign, ends, offset):
    """Exactly, the row is above 0 everywhere by a few units in the last place of its largest term."""
    first, last = (sign * torch.tensor([end, 1, 1], dtype=torch.float64) for end in ends)
    lower, upper = first.minimum(last), first.maximum(last)
    slopes = sign * torch.tensor([[1, -1 - offset, 0]], dtype=torch.float64)
    excess = 4e-15 * max(ends[1], offset)
    rows = HalfSpaces(slopes, excess - slopes @ first)
    assert torch.le(*rows.clip(lower, upper)[:2]).all()
    assert torch.gt(*replace(rows, offsets=rows.offsets + 100 * excess).clip(lower, upper)[:2]).any()


def test_the_room_for_rounding_does_not_cancel():
    one = torch.ones(1, dtype=torch.float64)
    assert torch.le(*HalfSpaces(one[None], 4e-15 - one).clip(one, one)[:2])


def test_a_clause_is_as_high_as_its_highest_row():
    clauses = Clauses(torch.tensor([0]), torch.eye(2)[None], torch.tensor([[1.0, -3]]))
    assert clauses.values(torch.tensor([[[2.0, 4]], [[2, 7]]])).tolist() == [[3], [4]]
