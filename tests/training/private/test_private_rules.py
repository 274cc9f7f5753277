import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression
from torch import nn
from typer.testing import CliRunner

import robaudit
from robaudit.cli import app
from robaudit.data.dataset import Dataset
from robaudit.errors import InputError
from robaudit.spec.load import load
from robaudit.spec.pipeline import PipelineSpec
from robaudit.spec.recipe import Recipe, Training
from robaudit.training.job import new_rule
from robaudit.training.learner import Learner
from robaudit.training.loop import fit
from robaudit.training.private import logistic
from robaudit.training.private.build import private_rule
from robaudit.training.private.convex import objective_budget
from robaudit.training.private.dp_sgd import DpSgdRule, stable_rank
from robaudit.training.private.rule import Given

RECIPES = Path(__file__).parents[3] / "specs" / "recipes" / "private"
SGD = {"method": "dp_sgd", "noise_multiplier": 1.5, "delta": 1e-3}
CONVEX = {"delta": 1e-4, "regularization": 0.01, "row_norm": 2}


def table(records=200, width=5, classes=2):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(records, width)).astype(np.float32)
    return x, (x[:, :classes] + rng.normal(size=(records, classes)) / 2).argmax(1)


def rule_for(model, privacy, x, y, public=None, **keys):
    training = Training(**{"epochs": 1, "batch_size": 20, "optimizer": "sgd", **keys}, privacy=privacy)
    x, y = torch.from_numpy(x), torch.from_numpy(y)
    given = Given(public_x=None if public is None else torch.from_numpy(public))
    return private_rule(Learner(model, x, training, None), x, y, training, given)


def flat_gradient(rule, rows):
    rule.gradient(rule.x[rows], rule.y[rows])
    return torch.cat([parameter.grad.flatten() for parameter in rule.learner.parameters])


def record_gradients(rule, x, y):
    losses = F.cross_entropy(rule.learner.model(x), y, reduction="none")
    rows = [torch.autograd.grad(loss, rule.learner.parameters, retain_graph=True) for loss in losses]
    return torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])


def clipped(rows, norm):
    return rows * (norm / rows.norm(dim=1, keepdim=True)).clamp(max=1)


def mlp(hidden=8):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, hidden), nn.Tanh(), nn.Linear(hidden, 2))


def private(recipe, privacy, **keys):
    recipe["training"] |= {"batch_size": 50, "privacy": privacy, **keys}
    return recipe


@pytest.mark.parametrize("records", [0, 1, 200])
def test_the_noise_has_the_stated_variance_whatever_the_batch(records):
    rule = rule_for(mlp(4000), SGD | {"clip_norm": 0.3, "insecure_seed": 0}, *table())
    rule.per_record.chunk_size = 16  # Noise for each chunk would show.
    noisy = flat_gradient(rule, torch.arange(records))
    rule.noise = 0
    noise = noisy - flat_gradient(rule, torch.arange(records))
    assert float(noise.std()) == pytest.approx(1.5 * 0.3 / 20, rel=0.012)


def test_the_clipped_sum_is_divided_by_the_expected_batch_size():
    rule = rule_for(mlp(), SGD | {"noise_multiplier": 0, "clip_norm": 0.5}, *table())
    expected = clipped(record_gradients(rule, rule.x[:33], rule.y[:33]), 0.5).sum(0) / 20
    torch.testing.assert_close(flat_gradient(rule, torch.arange(33)), expected, rtol=1e-4, atol=1e-5)
    assert len({len(rows) for _ in range(5) for rows in rule.batches()}) > 5


def gep_rule(noise, hidden=8, **keys):
    privacy = {"method": "gep", "noise_multiplier": noise, "delta": 1e-3, "public_data": {"path": "unread"}}
    privacy |= {"basis": 6, "groups": 2, "clip_norm": 0.4, "residual_clip_norm": 0.2, "insecure_seed": 0} | keys
    return rule_for(mlp(hidden), privacy, *table(), public=table(30)[0] + 1)


@pytest.mark.parametrize("residual", ["noised", "dropped"])
def test_gep_clips_embedding_and_residual_apart(residual):
    rule = gep_rule(0, residual=residual)
    bases = rule.anchor_bases()
    rule.anchor_bases, basis = lambda: bases, torch.block_diag(*bases)
    torch.testing.assert_close(basis.T @ basis, torch.eye(6), atol=1e-5, rtol=0)
    gradients = record_gradients(rule, rule.x[:40], rule.y[:40])
    expected = basis @ clipped(gradients @ basis, 0.4).sum(0)
    if residual == "noised":
        expected += clipped(gradients - gradients @ basis @ basis.T, 0.2).sum(0)
    torch.testing.assert_close(flat_gradient(rule, torch.arange(40)), expected / 20, rtol=1e-2, atol=2e-4)


def test_gep_noises_each_part_by_its_own_norm():
    rule = gep_rule(2.0)
    bases = rule.anchor_bases()
    rule.anchor_bases, basis = lambda: bases, torch.block_diag(*bases)
    noise = 20 * torch.stack([flat_gradient(rule, torch.arange(0)) for _ in range(1000)])
    assert float((noise @ basis).std()) == pytest.approx(2 * math.hypot(0.4, 0.2), rel=0.03)
    rest = noise - noise @ basis @ basis.T
    assert float(rest.square().sum(1).mean() / (len(basis) - 6)) == pytest.approx((2 * 0.2) ** 2, rel=0.03)


def test_the_power_method_finds_the_top_of_the_anchor_gradients():
    rule, labels = gep_rule(1, groups=1, basis=3, power_iterations=30), torch.arange(30) % 2
    rule.random_labels = lambda count: labels
    anchors = record_gradients(rule, rule.given.public_x, labels)
    values = torch.linalg.svdvals(anchors).square()
    assert float((anchors @ rule.anchor_bases()[0]).square().sum()) == pytest.approx(float(values[:3].sum()), rel=1e-3)
    assert stable_rank(anchors) == pytest.approx(float(values.sum() / values[0]), rel=1e-4)


def test_gep_needs_root_two_times_the_noise():
    plain = rule_for(mlp(), {"method": "dp_sgd", "epsilon": 2, "delta": 1e-3}, *table())
    assert gep_rule(None, epsilon=2).noise == pytest.approx(math.sqrt(2) * plain.noise, rel=2e-3)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("method", ["output", "gradient"])
def test_without_noise_the_convex_methods_agree_with_scikit_learn(method, classes):
    x, y = table(classes=classes)
    privacy = CONVEX | {"method": f"{method}_perturbation", "noise_multiplier": 0}
    rule = rule_for(nn.Linear(5, classes), privacy, x, y, epochs=250, lr=1)
    assert rule.finish(fit(rule, 0).steps_charged)["privacy"]["epsilon"] == "Infinity"
    rows = np.column_stack([x, np.ones(200)])
    rows /= np.maximum(1, np.linalg.norm(rows, axis=1, keepdims=True) / 2)
    peer = LogisticRegression(C=1 / (200 * 0.01), fit_intercept=False, tol=1e-10).fit(rows, y)
    np.testing.assert_allclose(rule.weights(), peer.coef_, atol=1e-4)
    assert (rule.learner.predict(rule.x).argmax(1).numpy() == peer.predict(rows)).all()


def released(privacy, classes=2):
    """A rule, and many of its releases."""
    rule = rule_for(nn.Linear(5, classes), CONVEX | privacy | {"insecure_seed": 0}, *table(classes=classes))
    return rule, np.array([rule.finish(0) and rule.weights() for _ in range(150)])


@pytest.mark.parametrize(("adjacency", "classes"), [("replace_one", 2), ("add_remove", 3)])
def test_output_noise_matches_the_sensitivity(adjacency, classes):
    sensitivity = 2 / (200 * 0.01) * (2 if adjacency == "replace_one" else 1) * (math.sqrt(2) if classes > 2 else 1)
    privacy = {"method": "output_perturbation", "epsilon": 1, "adjacency": adjacency}
    rule, weights = released(privacy | {"delta": 1e-5}, classes)
    exact = logistic.Objective(rule.rows, rule.targets, 0.01).minimise(2)
    assert (weights - exact).std() == pytest.approx(3.73063 * sensitivity, rel=0.06)
    _, weights = released(privacy | {"delta": 0}, classes)
    assert np.linalg.norm(weights - exact, axis=(1, 2)).mean() == pytest.approx(exact.size * sensitivity, rel=0.08)


@pytest.mark.parametrize("classes", [2, 3])
def test_objective_noise_can_be_read_back_from_the_minimiser(classes):
    rule, weights = released({"method": "objective_perturbation", "epsilon": 12}, classes)
    left = 12 / len(weights[0]) - 2 * math.log(1 + 2**2 / 4 / (200 * 0.01))
    plain = logistic.Objective(rule.rows, rule.targets[:, :1], 0.01)
    lengths = [200 * np.linalg.norm(plain.gradient(one[:1])) for one in weights]
    assert np.mean(lengths) == pytest.approx(6 * 2 * 2 / left, rel=0.08)


@pytest.mark.parametrize("regularization", [0.1, 1e-5, 1e-9])
@pytest.mark.parametrize(("records", "width"), [(300, 6), (12, 20)])
@pytest.mark.parametrize(("weight_rows", "apart"), [(1, False), (4, False), (4, True)])
def test_the_minimiser_is_exact_however_rough_its_hessian(weight_rows, apart, records, width, regularization):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(records, width)) * np.logspace(-3, 0, width)
    rows[:, 0] = rows[:, -1]
    rows /= np.linalg.norm(rows, axis=1).max()
    targets = np.eye(4)[(rows @ rng.normal(size=(width, 4))).argmax(1), :weight_rows]  # Separable, the hardest case.
    tilt = rng.normal(size=(weight_rows, width)) * regularization
    weights = torch.from_numpy(logistic.Objective(rows, targets, regularization, tilt, apart).minimise(1))
    logits, targets = torch.from_numpy(rows) @ weights.requires_grad_().T, torch.from_numpy(targets)
    loss = F.cross_entropy if weight_rows > 1 and not apart else F.binary_cross_entropy_with_logits
    rest = (regularization / 2 * weights + torch.from_numpy(tilt)) * weights
    (gradient,) = torch.autograd.grad(loss(logits, targets, reduction="sum") / records + rest.sum(), weights)
    assert gradient.norm(dim=1 if apart else None).max() <= 1.001e-11


def test_each_class_has_objective_noise_of_its_own():
    rule, weights = released({"method": "objective_perturbation", "epsilon": 12}, 3)
    plain = logistic.Objective(rule.rows, rule.targets, 0.01, apart=True)
    noise = np.array([plain.gradient(one) for one in weights]).transpose(1, 0, 2).reshape(3, -1)
    np.testing.assert_allclose(np.corrcoef(noise), np.eye(3), atol=0.15)


def test_a_small_budget_raises_the_regularization():
    assert objective_budget(0.1, 200, 1e-4, 1) == pytest.approx((0.25 / (200 * math.expm1(0.025)), 0.05))


def test_gradient_perturbation_clips_and_noises():
    privacy = CONVEX | {"method": "gradient_perturbation", "noise_multiplier": 3, "clip_norm": 0.1, "insecure_seed": 0}
    rule = rule_for(nn.Linear(5, 1), privacy, *table())
    sums = 200 * torch.stack([flat_gradient(rule, torch.arange(0)) for _ in range(400)]).numpy()
    expected = clipped(torch.from_numpy((0.5 - rule.targets) * rule.rows), 0.1).sum(0)
    np.testing.assert_allclose(sums.mean(0), expected, atol=0.06)
    assert (sums - sums.mean(0)).std() == pytest.approx(0.3, rel=0.05)


@pytest.mark.parametrize("weight_rows", [1, 3])
def test_curvature_is_that_of_the_hessian(weight_rows):
    rows, weights = torch.from_numpy(table()[0]).double(), torch.linspace(-1, 1, 5 * weight_rows).double()

    def loss(flat):
        logits = rows @ flat.view(weight_rows, 5).T
        return (F.softplus(logits) if weight_rows == 1 else logits.logsumexp(1)).mean() + 0.005 * flat @ flat

    values = torch.linalg.eigvalsh(torch.autograd.functional.hessian(loss, weights))
    found = logistic.curvature(weights.view(weight_rows, 5).numpy(), rows.numpy(), 0.01)
    assert found == pytest.approx((float(values[0]), float(values.mean())))


def test_a_private_run_writes_down_nothing_of_its_data_or_draws(recipe, tmp_path):
    runs = [robaudit.train(private(recipe, SGD), out=tmp_path / name) for name in "ab"]
    first, second = (json.loads(run.path.read_text()) for run in runs)
    assert first.pop("weights") != second.pop("weights")
    assert first == second
    assert (first["seed"], first["data"], first["losses"], first["validation"]) == (None, None, [], None)
    # Other records of the same number give the very same manifest.
    saved = dict(np.load(recipe["data"]["path"]))
    np.savez(recipe["data"]["path"], x=255 - saved["x"], y=saved["y"][::-1])
    other = json.loads(robaudit.train(recipe, out=tmp_path / "c").path.read_text())
    assert other | {"weights": None} == first | {"weights": None}


def test_a_seeded_run_repeats_and_says_that_it_is_not_private(recipe, tmp_path):
    (tmp_path / "recipe.json").write_text(json.dumps(private(recipe, SGD | {"insecure_seed": 987654321})))
    printed = CliRunner().invoke(app, ["train", str(tmp_path / "recipe.json"), "--out", str(tmp_path / "a")]).output
    again = robaudit.train(tmp_path / "recipe.json", out=tmp_path / "b")
    assert "NOT PRIVATE" in printed
    assert "loss" not in printed
    assert again.path.read_text() == (tmp_path / "a" / "manifest.json").read_text()
    assert "987654321" not in again.path.read_text() + printed
    assert again.manifest.rule["privacy"]["epsilon"] == "Infinity"


def interrupt(monkeypatch, recipe, folder, after):
    calls, gradient = iter(range(after)), DpSgdRule.gradient

    def failing(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        gradient(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(DpSgdRule, "gradient", failing)
        robaudit.train(recipe, out=folder)


@pytest.mark.parametrize(
    ("privacy", "taken", "charged"), [(SGD, 12, 16), (SGD | {"noise_multiplier": None, "epsilon": 2}, 8, 12)]
)
def test_steps_lost_to_an_interruption_are_charged(recipe, tmp_path, monkeypatch, privacy, taken, charged):
    interrupt(monkeypatch, private(recipe, privacy), tmp_path / "run", after=6)
    manifest = robaudit.train(recipe, out=tmp_path / "run").manifest
    assert (manifest.steps, manifest.rule["privacy"]["mechanisms"][0]["steps"]) == (taken, charged)


def test_a_private_run_never_resumes_from_a_seeded_one(recipe, tmp_path, monkeypatch):
    interrupt(monkeypatch, private(recipe, SGD | {"insecure_seed": 1}), tmp_path / "run", after=6)
    assert robaudit.train(private(recipe, SGD), out=tmp_path / "run").manifest.steps_charged == 12


def test_training_stops_when_the_budget_is_spent(recipe, tmp_path):
    manifest = robaudit.train(private(recipe, SGD | {"epsilon": 2}, epochs=100), out=tmp_path / "run").manifest
    assert manifest.steps < 20
    assert 1.85 < manifest.rule["privacy"]["epsilon"] <= 2


def test_public_weights_are_fine_tuned_with_frozen_layers(recipe, tmp_path):
    recipe["pipeline"]["model"]["architecture"]["norm"] = "batch"
    public = robaudit.train(recipe | {"data": recipe["data"] | {"limit": 100}}, out=tmp_path / "public")
    with pytest.raises(InputError, match="batch norm that is not frozen"):
        robaudit.train(private(recipe, SGD), out=tmp_path / "run")
    recipe["pipeline"] = {"model": {"path": str(public.path)}}
    tuned = robaudit.train(private(recipe, SGD, freeze=["0", "1"]), out=tmp_path / "run")
    before, after = (load_file(run.path.with_name("weights.safetensors")) for run in (public, tuned))
    assert all(torch.equal(before[name], after[name]) == name.startswith(("0.", "1.")) for name in before)
    with pytest.raises(InputError, match="same records without privacy"):
        robaudit.train(recipe | {"data": recipe["data"] | {"limit": 100}}, out=tmp_path / "other")


def test_public_points_need_no_labels_and_alone_are_described(recipe, tmp_path):
    np.savez(tmp_path / "public.npz", x=np.random.default_rng(0).random((20, 1, 8, 8)))
    gep = SGD | {"method": "gep", "basis": 10, "public_data": {"path": str(tmp_path / "public.npz")}}
    found = robaudit.train(private(recipe, gep, epochs=1), out=tmp_path / "run").manifest.rule["gradients"]
    assert 1 <= found["stable_rank"] <= found["public_points"] == 20 < found["parameters"]
    with pytest.raises(InputError, match="also in `data`"):
        robaudit.train(private(recipe, gep | {"public_data": recipe["data"]}), out=tmp_path / "run")
    with pytest.raises(InputError, match="cannot span"):
        robaudit.train(private(recipe, gep | {"basis": 200}), out=tmp_path / "run")


@pytest.mark.parametrize(
    ("privacy", "keys", "reason"),
    [
        (SGD | {"delta": 1 / 200}, {}, "not below 1/n"),
        (SGD | {"delta": 0}, {}, "no epsilon can be reached"),
        (SGD | {"sample_rate": 1.5}, {}, r"outside \(0, 1\]"),
        (SGD, {"batch_size": 201}, r"outside \(0, 1\]"),
        (SGD | {"epsilon": 0.01}, {}, "cannot be reached"),
        (SGD | {"epsilon": 5, "noise_multiplier": 0}, {}, "cannot be reached"),
        (SGD | {"noise_multiplier": None}, {}, "needs a target"),
        (SGD, {"precision": "bfloat16"}, "float32"),
        (CONVEX | {"method": "output_perturbation", "epsilon": 1}, {}, "not convex"),
        (CONVEX | {"method": "objective_perturbation", "epsilon": 1}, {}, "not convex"),
        (CONVEX | {"method": "objective_perturbation", "epsilon": 1}, {"freeze": ["0", "5"]}, "not convex"),
        (CONVEX | {"method": "objective_perturbation", "epsilon": 1, "adjacency": "add_remove"}, {}, "replace_one"),
    ],
)
def test_bad_settings_are_refused(recipe, tmp_path, privacy, keys, reason):
    with pytest.raises(InputError, match=reason):
        robaudit.train(private(recipe, privacy, **keys), out=tmp_path / "run")


SNOOPS = """
import torch

class Snoop(torch.nn.Sequential):
    def __init__(self, call):
        super().__init__(torch.nn.Flatten(), torch.nn.Linear(64, 3))
        self.register_buffer("seen", torch.zeros(()))
        self.calls_left = call

    def forward(self, x):
        self.calls_left -= 1
        if not self.calls_left:
            self.seen += x.std()
        return super().forward(x)
"""


def test_no_buffer_takes_in_private_inputs_first_or_late(recipe, tmp_path):
    (tmp_path / "nets.py").write_text(SNOOPS)
    recipe["pipeline"]["model"] = {"factory": f"{tmp_path / 'nets.py'}:Snoop", "args": {"call": 1}}
    trained = robaudit.train(private(recipe, SGD), out=tmp_path / "first")
    assert load_file(trained.path.with_name("weights.safetensors"))["seen"] < 1e-5
    recipe["pipeline"]["model"]["args"] = {"call": 17}
    with pytest.raises(InputError, match="changes its own"):
        robaudit.train(recipe, out=tmp_path / "late")


@pytest.mark.parametrize("store", ["register_buffer", "register_parameter"])
@pytest.mark.parametrize(
    "privacy", [SGD, CONVEX | {"method": "output_perturbation", "epsilon": 1}], ids=["sgd", "convex"]
)
def test_no_method_releases_a_frozen_part_that_has_taken_in_records(privacy, store):
    model = nn.Sequential(nn.Linear(5, 2))
    getattr(model, store)("seen", nn.Parameter(torch.zeros(()), requires_grad=False))
    rule = rule_for(model, privacy, *table())
    model.seen.data += rule.x.mean()  # As an observer would, whenever the model runs.
    with pytest.raises(InputError, match="changes its own"):
        rule.finish(0)


def test_private_records_are_no_public_validation_set(recipe, tmp_path):
    recipe["validation"]["public"] = True
    with pytest.raises(InputError, match="also in `data`"):
        robaudit.train(private(recipe, SGD), out=tmp_path / "run")


def test_a_private_table_is_encoded_and_sampled_without_looking_at_it(tmp_path):
    (tmp_path / "table.csv").write_text("Size,Colour,label\n" + "0.5,red,0\n0.2,blue,1\n" * 50)
    pipeline = {
        "model": {"architecture": {"type": "linear", "input_shape": 3, "classes": 2}},
        "input": {"range": [0, 1]},
    }
    data = {"path": str(tmp_path / "table.csv")}
    recipe = private({"pipeline": pipeline, "data": data, "training": {"epochs": 1}}, SGD)
    with pytest.raises(InputError, match="taken from the private records"):
        robaudit.train(recipe, out=tmp_path / "run")
    data["categories"] = {"colour": ["red", "blue"]}
    assert robaudit.train(recipe, out=tmp_path / "run").manifest.steps == 2
    data |= {"sample": 60, "stratify": True}
    with pytest.raises(InputError, match="stratify"):
        robaudit.train(recipe, out=tmp_path / "run")


def test_private_training_learns():
    x, y = table(2000)
    pipeline = PipelineSpec(
        model={"architecture": {"type": "mlp", "input_shape": 5, "classes": 2}}, input={"range": "unbounded"}
    )
    training = Training(epochs=3, batch_size=200, optimizer="sgd", privacy=SGD | {"delta": 1e-5})
    rule = new_rule(pipeline, training, Dataset(Path(), x, y, np.arange(2000)), 0)
    fit(rule, 0)
    assert (rule.learner.predict(rule.x).argmax(1) == rule.y).float().mean() > 0.78


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_recipes_are_valid(path):
    assert load(Recipe, path).training.privacy.epsilon <= 8
