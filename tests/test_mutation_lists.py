"""The lists of `scripts/mutate` name code, tests and faults that still exist."""

import ast
import tomllib
from fnmatch import fnmatchcase
from pathlib import Path

from scripts.mutate.faults import faults_in, functions
from tests.conftest import ROOT

GROUPS = tomllib.loads((ROOT / "scripts/mutate/groups.toml").read_text()).values()
CODE = [(Path("robaudit", path), patterns.split()) for group in GROUPS for path, patterns in group["code"].items()]


def names_in(path):
    return [name for name, _ in functions(ast.parse((ROOT / path).read_text()))]


def test_each_pattern_matches_a_function_and_each_test_exists():
    wanted = [(path, [pattern.removeprefix("!") for pattern in patterns]) for path, patterns in CODE]
    for test in (test for group in GROUPS for test in group["tests"]):
        file, _, name = test.partition("[")[0].partition("::")
        wanted.append((Path("tests", file), [name or "test_*"]))
    missing = []
    for path, patterns in wanted:
        names = names_in(path)
        missing += [(path, pattern) for pattern in patterns if not any(fnmatchcase(name, pattern) for name in names)]
    assert not missing


def test_each_harmless_fault_can_still_be_planted(monkeypatch):
    """After an edit, remove the lines that this names, and run their group for the faults that took their place."""
    monkeypatch.chdir(ROOT)
    listed = [line for line in Path("scripts/mutate/harmless.txt").read_text().splitlines() if line[:1] not in "#"]
    assert set(listed) - {fault.name for code in CODE for fault in faults_in(*code)} == set()
    assert len(set(listed)) == len(listed)
