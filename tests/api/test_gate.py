import math

import pytest
import torch

import robaudit
from robaudit.api.options import Options
from robaudit.execution import stopping
from tests.small_zoo import ledger, pipeline, write_spec


def codes(claim):
    return {note.code for note in claim.diagnostics}


def assert_allows(cut, full):
    """Whatever the whole work allows, the part must allow too."""
    for name in ("clean_accuracy", "attacked_accuracy", "certified_accuracy", "worst_class.attacked_accuracy"):
        (low, high), (full_low, full_high) = cut.metrics[name].allowed, full.metrics[name].allowed
        assert low <= full_low <= full_high <= high


@pytest.mark.parametrize("metric", ["attacked_accuracy", "certified_accuracy", "worst_class.attacked_accuracy"])
def test_the_gate_gives_the_verdict_of_the_whole_audit(tmp_path, metric):
    spec = write_spec(tmp_path, 1100)
    full = robaudit.run(spec).claims[0]
    value, passes = full.metrics[metric].value, []
    for bar, verdict in ((0.2, "pass"), (value, "pass"), (value + 1e-6, "refuted"), (0.999, "refuted")):
        claim = robaudit.run(spec, overrides=[f"claims.c.require.{metric}=>= {bar!r}"], gate=True).claims[0]
        if metric != "attacked_accuracy":
            assert_allows(claim, full)
        assert claim.verdict == verdict
        assert ("cut_short" in codes(claim)) == ("cut short by --gate" in claim.statement)
        passes.append(claim.cost.backward_passes)
    assert passes[3] == 0 < passes[0] < passes[1]


def test_the_gate_stops_within_a_shard_and_keeps_nothing_unfinished(tmp_path):
    spec = write_spec(tmp_path, 500, claim={"require": {"attacked_accuracy": ">= 0.92"}})
    cut = robaudit.run(spec, out=tmp_path / "out", gate=True).claims[0]
    assert robaudit.verify(tmp_path / "out").problems == []
    full = robaudit.run(spec, out=tmp_path / "out").claims[0]
    assert (cut.verdict, full.verdict, full.reused) == ("refuted", "refuted", None)
    assert cut.metrics["attacked_accuracy"].allowed[0] == 0 < cut.cost.backward_passes
    assert "cut_short" in codes(cut) - codes(full)


def needle(depth):
    """Class 1 scores 1 - x, less a dent of this depth between 0.4699 and 0.4701, to which no gradient leads."""
    net = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.ReLU(), torch.nn.Linear(4, 1))
    net[0].weight.data, net[0].bias.data = torch.ones(4, 1), -torch.tensor([0, 0.4699, 0.47, 0.4701])
    net[2].weight.data = torch.tensor([[-1, -1e4 * depth, 2e4 * depth, -1e4 * depth]])
    net[2].bias.data = torch.ones(1)
    return net


def audit_needle(depth, gate, **keys):
    claim = {"name": "c", "kind": "robustness", "perturbation": {"norm": "linf", "eps": 0.1}}
    claim |= {"attack": {"method": "pgd"}, "require": {"attacked_accuracy": ">= 1"}}
    spec = {"pipeline": {"input": {"range": [0, 1]}}, "claims": [claim | keys]}
    return robaudit.run(spec, model=needle(depth), data=(torch.full((1, 1), 0.5), [1]), gate=gate).claims[0]


@pytest.mark.parametrize("gate", [False, True])
def test_a_witness_that_only_a_proof_finds_refutes_under_the_gate_too(gate):
    claim = audit_needle(1, gate)
    assert (claim.verdict, claim.details["decided_by"]) == ("refuted", {"branch_and_bound": 1})
    assert audit_needle(1, gate, certify={"method": "none"}).verdict == "pass"


@pytest.mark.parametrize("radii", [1, 2])
def test_proofs_are_skipped_unless_the_verdict_is_narrow_or_open(tmp_path, radii):
    spec = write_spec(tmp_path)
    full = robaudit.run(spec).claims[0]
    standing, eps = full.metrics["attacked_accuracy"].count, 0.05
    suffix = f"@{eps}" if radii == 2 else ""

    def certified(spare, *more):
        overrides = [f"claims.c.require={{attacked_accuracy{suffix}: '>= {(standing - spare - 0.5) / full.n}'}}", *more]
        overrides += [f"claims.c.perturbation.eps=[{eps}, {10 * eps}]"] if suffix else []
        claim = robaudit.run(spec, overrides=overrides, gate=True).claims[0]
        assert claim.verdict == "pass"
        return claim.metrics[f"certified_accuracy{suffix}"].count

    doubted = max(2, math.ceil(0.02 * full.n))
    assert certified(doubted) == 0 < certified(doubted - 1)
    assert certified(standing // 2, "claims.c.attack.method=none") > 0


@pytest.mark.parametrize("checkpoints", [20, 45, 60, 75])
@pytest.mark.parametrize("union", [False, True])
def test_wherever_time_runs_out_the_open_points_count_both_ways(tmp_path, monkeypatch, checkpoints, union):
    sets = [{"norm": "linf", "eps": 0.02}, {"norm": "l2", "eps": 0.1}]
    spec = write_spec(tmp_path, 1100, claim={"perturbation": {"type": "union", "sets": sets}} if union else {})
    full, left = robaudit.run(spec).claims[0], [checkpoints]

    def tick():
        left[0] -= 1
        if left[0] < 0:
            stopping._deadlines[:] = [0.0]

    with stopping.time_limit(1000), stopping.checking(tick):
        cut = robaudit.run(spec).claims[0]
    assert "cut short by the time limit" in cut.statement
    if cut.metrics:
        assert_allows(cut, full)
        assert cut.metrics["attacked_accuracy"].allowed[0] < full.metrics["attacked_accuracy"].value
    else:
        assert cut.verdict == "inconclusive"


def test_the_time_limit_bounds_a_slow_and_a_hung_model_and_spares_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr("robaudit.execution.process.grace", lambda seconds: 4)
    models = {"hung": pipeline(fault="hang"), "slow": pipeline(fault="slow"), "fine": pipeline()}
    claim = {"require": {"attacked_accuracy": ">= 0.5"}, "certify": {"method": "none"}}
    board = robaudit.run_zoo(write_spec(tmp_path, pipelines=models, claim=claim), out=tmp_path / "out", time_limit="3s")
    assert [member.verdict for member in board.members] == ["inconclusive", "inconclusive", "pass"]
    assert [member.rows[0].rank for member in board.members] == [None] * 3
    assert [row.model for group in board.groups for row in group.rows if row.rank] == ["fine"]
    for name in ("hung", "slow"):
        assert "cut short by the time limit" in (tmp_path / "out" / name / "report.md").read_text()
        assert not list((tmp_path / "out" / name).glob(".cache/*"))
        assert robaudit.verify(tmp_path / "out" / name).problems == []
    robaudit.run(write_spec(tmp_path, claim=claim), out=tmp_path / "unlimited")
    assert ledger(tmp_path / "out" / "fine") == ledger(tmp_path / "unlimited")


def test_times_are_read_as_people_write_them():
    assert [Options(time_limit=text).seconds for text in ("90", "5m", "1h 30m", "0.5S")] == [90, 300, 5400, 0.5]
    for text in ("", "0", "-5", "5 minutes", "1h30", "nan", float("nan")):
        with pytest.raises(robaudit.InputError, match="--time-limit"):
            Options(time_limit=text)
