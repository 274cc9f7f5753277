import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from robaudit.errors import InputError
from robaudit.execution.cost import metered
from robaudit.execution.progress import listening
from robaudit.spec.recipe import Training
from robaudit.training.learner import Learner
from robaudit.training.loop import Diverged, fit
from robaudit.training.rule import Rule


def points(count=40, shape=(1, 6, 6)):
    generator = torch.Generator().manual_seed(1)
    return torch.rand(count, *shape, generator=generator), torch.randint(3, (count,), generator=generator)


def net(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 4, 3), *middle, nn.Tanh(), nn.Flatten(), nn.Linear(64, 3))


def rule_for(model, x, y, kind=Rule, **settings):
    training = Training(**{"epochs": 3, "batch_size": 16, "precision": "float32"} | settings)
    return kind(Learner(model, x, training), x, y, training)


def same_weights(one, other):
    return all(torch.equal(value, other.state_dict()[name]) for name, value in one.state_dict().items())


@pytest.mark.parametrize(
    ("name", "optimizer"),
    [
        ("sgd", lambda weights: torch.optim.SGD(weights, 0.05, momentum=0.9, weight_decay=0.1)),
        ("adam", lambda weights: torch.optim.Adam(weights, 0.05, weight_decay=0.1)),
        ("adamw", lambda weights: torch.optim.AdamW(weights, 0.05, weight_decay=0.1)),
    ],
)
def test_chunked_steps_equal_a_textbook_loop(name, optimizer):
    (x, y), model, reference = points(), net(), net()
    rule = rule_for(
        model, x, y, epochs=4, batch_size="all", optimizer=name, lr=0.05, weight_decay=0.1, max_grad_norm=0.2
    )
    rule.learner.chunk_size = 7
    progress = fit(rule, 0)
    optimizer, losses = optimizer(reference.parameters()), []
    for _ in range(4):
        optimizer.zero_grad()
        loss = F.cross_entropy(reference(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 0.2)
        optimizer.step()
        losses.append(loss.item())
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=1e-4, rtol=0)
    assert progress.losses == pytest.approx(losses, abs=1e-4)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [1, 1, 1, 1]), ("one_cycle", [1 / 2, 5 / 6, 1 / 2, 1 / 6]), ("cosine", [0.962, 0.691, 0.309, 0.038])],
)
def test_schedules(schedule, rates):
    seen = []

    class UnitGradient(Rule):
        def gradient(self, x, y):
            bias = self.learner.parameters[-1]
            seen.append(bias[0].item())
            bias.grad = torch.ones_like(bias)

    model = net()
    fit(rule_for(model, *points(32), UnitGradient, epochs=2, optimizer="sgd", lr=1, momentum=0, schedule=schedule), 0)
    assert (-torch.tensor([*seen, model[-1].bias[0].item()]).diff()).tolist() == pytest.approx(rates, abs=1e-3)


@given(count=st.integers(2, 70), size=st.integers(2, 80), norm=st.booleans())
def test_an_epoch_uses_each_row_once(count, size, norm):
    rule = rule_for(net(nn.BatchNorm2d(4)) if norm else net(), *points(count), batch_size=size)
    batches = list(rule.batches())
    assert len(batches) == rule.steps_per_epoch
    assert sorted(torch.cat(batches).tolist()) == list(range(count))
    assert all(norm < len(batch) <= size + norm for batch in batches)


def test_the_seed_alone_decides_and_the_callers_generator_is_left_alone():
    models = [net(nn.Dropout()) for _ in range(3)]
    for model, seed in zip(models, [5, 5, 6], strict=True):
        rule = rule_for(model, *points(), augment={"flip": True}, noise={"sigma": 0.1})
        torch.rand(3)
        state = torch.get_rng_state()
        fit(rule, seed)
        assert torch.equal(state, torch.get_rng_state())
        assert not model.training
    assert same_weights(models[0], models[1])
    assert not same_weights(models[0], models[2])


def test_noise_has_its_sigma_and_is_not_clamped():
    x, y = torch.zeros(2000, 1, 6, 6), torch.zeros(2000, dtype=torch.long)
    noisy, _ = rule_for(net(), x, y, noise={"sigma": 0.5}).examples(torch.arange(2000), 1)
    assert (noisy.mean().item(), noisy.std().item()) == pytest.approx((0, 0.5), abs=0.01)
    assert not x.any()


def test_frozen_layers_keep_weights_and_statistics():
    model = net(nn.BatchNorm2d(4))
    before = copy.deepcopy(model)
    rule = rule_for(model, *points(), freeze=["0", "1"], weight_decay=0.1)
    fit(rule, 0)
    assert not rule.learner.mixes_records
    assert same_weights(model[:2], before[:2])
    assert not same_weights(model, before)
    with pytest.raises(InputError, match="no weights named 'head'"):
        rule_for(net(), *points(), freeze=["head"])
    with pytest.raises(InputError, match="no weights that may change"):
        rule_for(net(), *points(), freeze=["*"])


def test_a_batch_norm_sees_whole_batches():
    model = net(nn.BatchNorm2d(4))
    rule = rule_for(model, *points(), epochs=1, batch_size="all")
    rule.learner.chunk_size = 7
    fit(rule, 0)
    assert model[1].num_batches_tracked == 1


class Awkward(nn.Module):
    """Works in place, calls view(), and ends in a single sigmoid."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(2, 4, 3), nn.Linear(64, 1)

    def forward(self, x):
        return self.head(self.conv(x.sub_(0.5)).view(len(x), -1)).sigmoid()


def test_a_model_as_people_write_it():
    torch.manual_seed(0)
    model, (x, y) = Awkward(), points(shape=(2, 6, 6))
    y, kept = y % 2, x.clone()
    expected = F.binary_cross_entropy(model(x.clone())[:, 0], y.float()).item()
    progress = fit(rule_for(model, x, y, batch_size="all", precision="auto"), 0)
    assert progress.losses[0] == pytest.approx(expected, abs=1e-5)
    assert torch.equal(x, kept)


def test_a_gradient_in_another_layout_gives_the_same_step():
    class Transposed(Rule):
        def gradient(self, x, y):
            super().gradient(x, y)
            weight = self.learner.model[-1].weight
            weight.grad = weight.grad.T.contiguous().T

    models = net(), net()
    fit(rule_for(models[0], *points()), 0)
    fit(rule_for(models[1], *points(), Transposed), 0)
    assert same_weights(*models)


def test_progress_is_quiet_without_a_label_and_passes_are_counted():
    heard = []
    rule = rule_for(net(), *points())
    with listening(lambda *news: heard.append(news)), metered() as cost:
        fit(rule, 0)
        assert not heard
        fit(rule, 0, label="net")
    assert [news[1:] for news in heard] == [(step, 9) for step in range(1, 10)]
    assert heard[-1][0].startswith("net, epoch 3/3, loss ")
    assert (cost.forward_passes, cost.backward_passes) == (240, 240)


class Counting(Rule):
    private = True
    step_budget = 8
    calls = 0
    stop_at = None

    def gradient(self, x, y):
        self.calls += 1
        if self.calls == self.stop_at:
            raise KeyboardInterrupt
        return super().gradient(x, y)


def test_a_private_rule_is_unseeded_shows_no_loss_and_stops_at_its_budget():
    heard, models = [], (net(), net())
    with listening(lambda label, *_: heard.append(label)):
        runs = [fit(rule_for(model, *points(), Counting), 0, label="net") for model in models]
    assert [(run.steps, run.losses) for run in runs] == [(8, [])] * 2
    assert "loss" not in "".join(heard)
    assert not same_weights(*models)


@pytest.mark.parametrize("stops", [[1], [3], [5], [3, 3], [2, 2, 2]])
def test_steps_lost_to_interruptions_are_charged(tmp_path, stops):
    calls = 0
    for stop in stops:
        rule = rule_for(net(), *points(), Counting)
        rule.stop_at = stop
        with pytest.raises(KeyboardInterrupt):
            fit(rule, 0, checkpoint=tmp_path / "state.pt")
        calls += rule.calls
    rule = rule_for(net(), *points(), Counting)
    progress = fit(rule, 0, checkpoint=tmp_path / "state.pt")
    assert calls + rule.calls <= progress.steps_charged <= 8


@pytest.mark.parametrize(("private", "cause"), [(False, "the loss became NaN"), (True, "the weights became NaN")])
def test_nan_stops_training_and_keeps_the_last_good_checkpoint(tmp_path, private, cause):
    class Poisoned(Rule):
        calls = 0

        def loss(self, x, y):
            self.calls += 1
            return super().loss(x, y) * (torch.nan if self.calls == 8 else 1)

    rule = rule_for(net(), *points(), Poisoned)
    rule.private = private
    with pytest.raises(Diverged, match=rf"{cause}.* in epoch 3; lower `lr`.*after epoch 2, is .*state\.pt"):
        fit(rule, 0, checkpoint=tmp_path / "state.pt")
    state = torch.load(tmp_path / "state.pt", weights_only=True)
    assert state["progress"]["epochs"] == 2
    assert all(value.isfinite().all() for value in state["model"].values())


def test_a_damaged_checkpoint_is_refused(tmp_path):
    model, path = net(), tmp_path / "state.pt"
    fit(rule_for(model, *points()), 0, checkpoint=path)
    content = path.read_bytes()
    position = content.index(model[-1].weight.detach().numpy().tobytes())
    for damaged in (content[:-100], content[:position] + b"\0\0\0\0" + content[position + 4 :]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="damaged; delete it"):
            fit(rule_for(net(), *points()), 0, checkpoint=path)


@pytest.mark.parametrize(("private", "patience", "on_disk"), [(True, 1e9, 1), (False, 1e9, 0), (False, 0, 1)])
def test_only_a_run_that_is_not_private_puts_off_a_checkpoint(tmp_path, monkeypatch, private, patience, on_disk):
    def epochs_saved():
        return torch.load(tmp_path / "state.pt", weights_only=True)["progress"]["epochs"]

    class Watched(Counting):
        stop_at = 5

        def loss(self, x, y):
            assert epochs_saved() == (on_disk if self.calls > self.steps_per_epoch else 0)
            return super().loss(x, y)

    monkeypatch.setattr("robaudit.training.loop._PATIENCE", patience)
    rule = rule_for(net(), *points(), Watched)
    rule.private = private
    with pytest.raises(KeyboardInterrupt):
        fit(rule, 0, checkpoint=tmp_path / "state.pt")
    assert epochs_saved() == 1


def test_a_checkpoint_that_was_put_off_resumes_to_the_same_weights(tmp_path):
    class Stopped(Counting):
        private, step_budget = False, None

    rule, resumed, whole = rule_for(net(), *points(), Stopped), net(), net()
    rule.stop_at = 6
    with pytest.raises(KeyboardInterrupt):
        fit(rule, 0, checkpoint=tmp_path / "state.pt")
    progress = fit(rule_for(resumed, *points()), 0, checkpoint=tmp_path / "state.pt")
    assert progress.losses == fit(rule_for(whole, *points()), 0).losses
    assert same_weights(resumed, whole)
