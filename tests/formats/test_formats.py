"""Every release opens the specs and results of every earlier format version, whole.

If one of these fails, mend the code. `write.py` wrote the fixtures, and a released one is never written again.
"""

import json
import shutil
from typing import get_args

import pytest
from typer.testing import CliRunner

import robaudit
from robaudit.api.share import NEUTRAL_ROOT
from robaudit.cli import app
from robaudit.spec.audit import AnyClaim, Spec
from robaudit.spec.load import load
from robaudit.spec.recipe import Recipe
from tests.conftest import ROOT
from tests.formats.write import FORMATS, specs_in

SPECS = [spec for folder in sorted(FORMATS.glob("[0-9]*")) for spec in specs_in(folder.resolve())]
each_spec = pytest.mark.parametrize("spec", SPECS, ids=lambda spec: f"{spec.parent.name}/{spec.stem}")


def result_of(spec):
    return spec.parent / "results" / spec.stem


def stored(spec):
    return json.loads((result_of(spec) / "report.json").read_text())


def known_part(new, old):
    """`new` without the keys that were added since `old`."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: known_part(new[key], old[key]) for key in new.keys() & old.keys()}
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return list(map(known_part, new, old))
    return new


@each_spec
def test_the_spec_means_what_it_meant(spec):
    resolved = load(Spec, spec).model_dump_json(by_alias=True, exclude_none=True)
    then = stored(spec)["spec"]
    assert known_part(json.loads(resolved.replace(str(spec.parent), NEUTRAL_ROOT)), then) == then


@each_spec
def test_the_report_is_read_whole_and_rendered(spec, tmp_path):
    result, then = shutil.copytree(result_of(spec), tmp_path / "result"), stored(spec)
    shown = CliRunner().invoke(app, ["report", str(result)])
    assert shown.exit_code == 0, shown.output
    for text in [shown.output, *((result / page).read_text() for page in ("report.html", "report.md", "junit.xml"))]:
        assert all(claim["name"] in text for claim in then["claims"])
    assert known_part(json.loads(robaudit.render(result, []).model_dump_json()), then) == then


@each_spec
def test_the_result_verifies(spec):
    found = robaudit.verify(result_of(spec), root=spec.parent)
    assert (found.problems, found.skipped) == ([], [])
    assert all(any(line.startswith(claim["name"]) for line in found.checked) for claim in stored(spec)["claims"])


@each_spec
def test_the_result_can_be_compared(spec):
    found = robaudit.diff(result_of(spec), result_of(spec))
    assert (found.exit_code, len(found.claims)) == (0, len(stored(spec)["claims"]))
    assert all(claim.shifts for claim in found.claims)


def test_an_old_result_is_a_baseline_for_a_new_audit(tmp_path):
    spec = FORMATS.resolve() / "1/robustness.yaml"
    drop = ["claims.linf.require.attacked_accuracy.drop=<= 0", *["claims.1=null"] * 4]
    (claim,) = robaudit.run(spec, baseline=result_of(spec), overrides=drop).claims
    assert (claim.baseline.review, claim.checks[-1].verdict) == (None, "pass")


@pytest.mark.parametrize("recipe", sorted(FORMATS.glob("*/*recipe.yaml")), ids=lambda path: path.stem)
def test_the_recipe_still_describes_its_manifest(recipe):
    then = json.loads((recipe.parent / recipe.stem.replace("recipe", "net") / "manifest.json").read_text())["training"]
    assert known_part(load(Recipe, recipe).training.model_dump(mode="json"), then) == then


def test_every_kind_of_claim_has_a_fixture():
    kinds = {get_args(claim.model_fields["kind"].annotation)[0] for claim in get_args(get_args(AnyClaim)[0])}
    assert {claim["kind"] for spec in SPECS for claim in stored(spec)["claims"]} == kinds


def test_no_fixture_names_this_machine():
    files = [file for file in FORMATS.glob("[0-9]*/**/*") if file.is_file()]
    assert not [file for file in files if f"{ROOT.resolve()}/tests".encode() in file.read_bytes()]
