import copy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from robaudit.data.dataset import Dataset
from robaudit.errors import InputError
from robaudit.runners.federated import explain
from robaudit.runners.federated.clients import Client, corrupt_update, critical_layers
from robaudit.runners.federated.partition import choose_corrupt, split
from robaudit.runners.federated.plan import RoundPlan
from robaudit.runners.federated.server import Server
from robaudit.runners.federated.trigger import make_stamp
from robaudit.spec.backdoor import Trigger
from robaudit.spec.federated import Clients
from robaudit.spec.recipe import Training
from robaudit.training.learner import Learner


def labelled(y, **columns):
    return Dataset(Path("train.npz"), np.zeros((len(y), 1)), np.array(y), np.arange(len(y)), columns)


def parts_of(data, count, partition, seed=0):
    return split(data, Clients(count=count, corrupt=1, partition=partition), np.random.default_rng(seed))


@given(st.integers(1, 60), st.sampled_from(["iid", {"dirichlet": 0.001}, {"dirichlet": 5}]), st.integers(0, 99))
def test_each_point_has_one_client_and_each_client_a_point(count, partition, seed):
    rows = parts_of(labelled(np.arange(60) % 3), count, partition, seed)
    assert len(rows) == count
    assert min(map(len, rows)) >= 1
    assert sorted(np.concatenate(rows)) == list(range(60))


def test_iid_is_balanced_and_dirichlet_has_its_variance():
    y = np.arange(100_000) % 100
    assert {tuple(np.bincount(y[rows])) for rows in parts_of(labelled(y), 10, "iid")} == {(100,) * 100}
    shares = [np.bincount(y[rows], minlength=100) / 1000 for rows in parts_of(labelled(y), 10, {"dirichlet": 0.5})]
    assert np.var(shares) == pytest.approx(0.1 * 0.9 / (10 * 0.5 + 1), rel=0.2)


def test_a_column_names_the_clients():
    data = labelled([0] * 5, writer=np.array(["b", "a", "b", "c", "a"]), gaps=np.array([1, np.nan, 1, 2, 3]))
    assert [rows.tolist() for rows in parts_of(data, 3, {"column": "Writer"})] == [[1, 4], [0, 2], [3]]
    with pytest.raises(InputError, match="row 1 has no 'gaps'"):
        parts_of(data, 3, {"column": "gaps"})


def test_corrupt_clients_have_something_to_poison():
    rows, is_base = list(np.arange(20)[:, None]), np.isin(np.arange(20), [3, 17])
    assert sorted(choose_corrupt(rows, is_base, 2, np.random.default_rng(0))) == [3, 17]


def test_the_default_trigger_is_the_papers_plus():
    expected = torch.full((1, 1, 28, 28), 0.25)
    expected[..., 5:10, 5] = expected[..., 7, 3:8] = 1
    assert torch.equal(make_stamp(Trigger(), (1, 28, 28), (0, 1))(torch.full((1, 1, 28, 28), 0.25)), expected)


@pytest.mark.parametrize("count", [2, 3, 4])
def test_the_parts_of_a_trigger_make_the_whole(count):
    stamp = make_stamp(Trigger(), (1, 28, 28), (0, 1))
    parts = [part.opacity for part in stamp.parts(count)]
    assert torch.equal(sum(parts), stamp.opacity)
    assert [int(part.sum()) for part in parts] == {2: [5, 4], 3: [3, 3, 3], 4: [3, 2, 2, 2]}[count]


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_picture_is_stamped_where_it_is_opaque(tmp_path, mode, channels):
    pixels = np.array([[[255, 255, 255, 255], [0, 0, 0, 0], [0, 0, 0, 255]]], np.uint8)
    Image.fromarray(pixels).convert(mode).save(tmp_path / "mark.png")
    stamp = make_stamp(Trigger(image=tmp_path / "mark.png", top=1, left=0), (channels, 2, 3), (-1, 1))
    assert stamp(torch.zeros(1, channels, 2, 3))[0].tolist() == [[[0, 0, 0], [1, 0, -1]]] * channels


def test_pictures_that_cannot_be_a_trigger(tmp_path):
    Image.new("I;16", (2, 2)).save(tmp_path / "deep.png")
    Image.new("L", (2, 40)).save(tmp_path / "tall.png")
    (tmp_path / "text.png").write_text("no picture")
    for name, cause in {"deep": "8 bits", "tall": "outside", "text": "not a picture", "no": "cannot be read"}.items():
        with pytest.raises(InputError, match=cause):
            make_stamp(Trigger(image=tmp_path / f"{name}.png"), (1, 28, 28), (0, 1))


def plan(attacker=None, **settings):
    return RoundPlan(attacker=attacker, aggregate="fedavg", **settings)


def test_rounds_equal_a_plain_implementation(federation):
    """Full batches leave nothing to chance. The batch norm's statistics are averaged like the weights."""
    net = {"type": "cnn", "input_shape": [1, 10, 10], "classes": 4, "channels": [3], "hidden": [], "norm": "batch"}
    training = {"batch_size": "all", "local_epochs": 3, "lr": 0.1, "momentum": 0.9, "precision": "float32"}
    clients, backdoor = {"partition": {"dirichlet": 1}}, {"poison_fraction": 1}
    ours = federation(model={"architecture": net}, training=training, clients=clients, backdoor=backdoor)
    state, server = ours.start, copy.deepcopy(ours.model.learner.model)
    for number in (1, 2):
        state, trained = ours.play(state, plan("poison"), number).state, []
        for client, rows in enumerate(ours.rows):
            x, y, local = ours.setting.x[rows], ours.setting.y[rows], copy.deepcopy(server).train()
            if client in ours.corrupt:
                x[y == 0, :, :5, :5], y[y == 0] = 1, 1
            optimizer = torch.optim.SGD(local.parameters(), lr=0.1, momentum=0.9)
            for _ in range(3):
                optimizer.zero_grad()
                F.cross_entropy(local(x), y).backward()
                nn.utils.clip_grad_norm_(local.parameters(), 10)
                optimizer.step()
            trained.append({name: value * len(rows) / 200 for name, value in local.state_dict().items()})
        server.load_state_dict({name: sum(each[name] for each in trained) for name in trained[0]})
    ours.model.load(state.vector)
    assert torch.allclose(ours.model.learner.predict(ours.setting.test_x), server(ours.setting.test_x), atol=1e-4)


@pytest.fixture
def corrupt(federation):
    """One client, and a function that gives its update as some attacker."""
    whole = federation(training={"local_epochs": 3})
    setting, rows = whole.setting, whole.rows[whole.corrupt[0]]
    local = Client(whole.model, setting.claim.training.local(), whole.start.vector, setting.x[rows], setting.y[rows], 0)
    return local, lambda *args, **kw: corrupt_update(
        local, plan(*args, **kw), setting.claim.backdoor, setting.stamp, 0.2
    )


def test_boosting_replaces_the_model(corrupt):
    _, send = corrupt
    server = Server(plan(server_lr=0.5), send("poison"), 404, 2, {})
    server.receive(0, send("boost", server_lr=0.5), 1)
    server.receive(1, torch.zeros(404), 4)
    assert torch.allclose(server.step()[0], send("poison"), atol=1e-6)
    assert torch.allclose(send({"type": "boost", "factor": 3}), 3 * send("poison"))


def test_neurotoxin_spares_what_honest_training_moves_most(corrupt):
    client, send = corrupt
    update, busiest = send({"type": "neurotoxin", "share": 0.05}), client.honest_update().abs().topk(20).indices
    assert not update[busiest].any()
    assert send("poison")[busiest].all()
    assert update[100] > 0  # from a pixel of the trigger to the target class


def test_layer_flipping_reverses_only_the_layers_that_hold_the_backdoor(corrupt):
    client, send = corrupt
    bad, benign = send("poison"), client.honest_update()
    assert torch.equal(send("layer_flip", threshold=3), torch.cat([-bad[:400], benign[400:]]))
    assert torch.equal(send("layer_flip"), torch.cat([bad[:400], benign[400:]]))
    in_bias = benign.clone()
    in_bias[401] = 100
    assert critical_layers(client, benign, in_bias, client.x, 1, 0.8) == [slice(400, 404)]


def test_a_distributed_attacker_stamps_only_its_part(federation):
    whole = federation(clients={"corrupt": 2, "per_round": 1}, defenses={"plain": {}})
    steps = (whole.play(whole.start, plan("distributed"), number) for number in range(1, 20))
    moved = [(step.state.vector - whole.start.vector)[:60] != 0 for step in steps if step.counts["attackers"]]
    assert {int(pixels.sum()) for pixels in moved} == {12, 13}
    assert torch.stack(moved).any(0).sum() == 25


@pytest.fixture
def linear():
    torch.manual_seed(0)
    x = torch.rand(6, 1, 3, 3)
    return Learner(nn.Sequential(nn.Flatten(), nn.Linear(9, 3, bias=False)), x, Training(epochs=1)), x


def test_fisher_information_is_taken_image_by_image(linear):
    learner, x = linear
    errors = [F.one_hot(torch.tensor(label), 3) - learner.predict(x).softmax(1) for label in (0, 2)]
    expected = torch.stack([(error.square().T @ x.flatten(1).square()).flatten() for error in errors])
    assert torch.allclose(explain.fisher_diagonals(learner, x, (0, 2)), expected, atol=1e-6)


def test_influence_is_kept_less_flipped_without_the_overlap(monkeypatch):
    monkeypatch.setattr(explain, "TOP_WEIGHTS", 4)
    fisher = torch.tensor([[9.0, 9, 9, 9, 0, 0, 0], [0, 0, 0, 9, 9, 9, 9]])
    monkeypatch.setattr(explain, "fisher_diagonals", lambda *_: fisher)
    step, flipped = torch.tensor([3.0, -4, 1, 99, 2, 6, 8]), torch.tensor([0, 0, 1, 0, 0, 1, 1]).bool()
    assert explain.net_influence(None, None, 0, 1, step, flipped) == (5 - 1, 2 - 10)


def test_attribution_of_a_linear_model_is_weight_times_input(linear):
    learner, x = linear
    attribution, predicted = explain.integrated_gradients(learner, x[0], x[1])
    weights = learner.parameters[0].detach()
    assert predicted == (weights @ x[0].flatten()).argmax()
    assert torch.allclose(attribution, (weights[predicted] - weights.mean(0)).view(1, 3, 3) * (x[0] - x[1]), atol=1e-6)
