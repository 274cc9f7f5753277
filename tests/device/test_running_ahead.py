"""On a GPU the host looks at a query attack only now and then. No count, cap or success may suffer from that."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import robaudit
from robaudit.errors import InputError
from robaudit.pipeline.language import load_language_model
from robaudit.runners.privacy.extraction.sampling import generate
from robaudit.runners.robustness.attacker import Attacker
from robaudit.spec.pipeline import ModelSpec
from robaudit.threat.goal import Goal
from robaudit.threat.meter import Meter
from tests.device.cases import L2, LINF, PATCH, PLAIN, limited
from tests.device.simulated import simulated_cuda

pytestmark = pytest.mark.usefixtures("files")
ROWS = st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=1, max_size=5)


@given(st.lists(ROWS, max_size=8), st.integers(1, 6))
def test_the_count_is_of_the_answers_shown_and_keeps_to_the_cap(calls, cap):
    meter = Meter(lambda x: x.expand(-1, 3), Goal(torch.arange(3)), cap, shows_scores=True, runs_ahead=True)
    shown = []
    for call in calls:
        points, among = map(torch.tensor, zip(*call, strict=True))
        wanted = shown + points[among].tolist()
        scores, answered = meter.scores_among(points, points[:, None].float(), among)
        assert answered.tolist() == [asked and wanted.count(point) <= cap for point, asked in call]
        assert scores[~answered].isnan().all()
        shown += scores[answered, 0].tolist()
        assert meter.spent.tolist() == [shown.count(point) for point in range(3)]


def test_a_withheld_answer_is_no_success_and_labels_show_no_scores():
    meter = Meter(lambda x: x, Goal(torch.tensor([1, 1])), 1, shows_scores=False, runs_ahead=True)
    points, wrong, among = torch.arange(2), torch.tensor([[1.0, 0]] * 2), torch.tensor([True, False])
    assert [meter.succeeds(points, wrong, among).tolist() for _ in range(2)] == [[True, False], [False, False]]
    with pytest.raises(PermissionError):
        meter.scores_among(points, wrong, among)


@pytest.mark.parametrize(
    ("level", "perturbation", "cap", "method", "points"),
    [
        ("labels", LINF | {"eps": [0.05, 0.1, 0.15, 0.3]}, 90, "rays", 9),
        ("labels", L2 | {"eps": [0.3, 0.6, 1.2]}, 90, "hop_skip_jump", 9),
        # These draw for each row of a batch, so only a single point gets the same numbers both ways.
        ("labels", PATCH | {"size": 4}, 20, "auto", 1),
        ("scores", PATCH | {"size": 2}, 90, "square", 1),
    ],
)
def test_the_same_points_break_at_the_same_query(level, perturbation, cap, method, points, tmp_path, monkeypatch):
    def meter(self, goal):
        return Meter(self.scorer, goal, self.cap, shows_scores=self.sees_scores, runs_ahead=True)

    spec = limited(level, perturbation, cap, model=PLAIN, attack={"method": method})
    spec["data"]["limit"] = points
    at_once = robaudit.run(spec, out=tmp_path / "at once").claims[0]
    monkeypatch.setattr(Attacker, "meter", meter)
    later = robaudit.run(spec, out=tmp_path / "later").claims[0]
    ours, theirs = ((tmp_path / side / "claim/points.csv").read_text() for side in ("later", "at once"))
    assert ours == theirs and "broken" in ours
    assert later.cost.forward_passes > at_once.cost.forward_passes


@pytest.mark.parametrize("level", ["scores", "labels"])
def test_a_model_outside_torch_is_sent_only_what_is_charged(level, tmp_path, monkeypatch):
    sent, build = [], Meter.__init__

    def counting(self, model, *args, **options):
        build(self, lambda x: sent.append(len(x)) or model(x), *args, **options)

    monkeypatch.setattr(Meter, "__init__", counting)
    with simulated_cuda():
        robaudit.run(limited(level, LINF, model={"factory": "own.py:Outside"}), out=tmp_path, device="cuda")
    points = np.genfromtxt(tmp_path / "claim/points.csv", delimiter=",", names=True, dtype=None, encoding="utf-8")
    assert sum(sent) == points["queries"].sum() and {"broken", "undecided"} <= set(points["status"])


def test_logits_that_become_nan_end_a_generation(gpu):
    with gpu():
        model = load_language_model(ModelSpec(path="language"), "model", "cuda:0")
        model.net.transformer.wpe.weight.data[3] = torch.nan
        assert len(generate(model, torch.tensor([[1]]), 3, False, 0)[0]) == 3
        with pytest.raises(InputError, match="NaN"):
            generate(model, torch.tensor([[1]]), 6, False, 0)
