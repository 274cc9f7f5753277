"""What CI finds in the output folder, whatever went wrong."""

import shutil
import subprocess
import sys
from pathlib import Path

import junitparser
import pytest

from robaudit import InputError, render
from robaudit.runners import robustness
from tests import line

PAGES = ("junit.xml", "report.md", "report.html")


@pytest.fixture(autouse=True)
def passed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    line.write_audit()
    assert line.run().exit_code == 0
    assert Path("summary.md").read_text().strip() == Path("out/report.md").read_text().strip()
    assert all("pass" in Path("out", page).read_text().lower() or page == "junit.xml" for page in PAGES)
    Path("summary.md").unlink()


def assert_every_format_tells(cause, out="out"):
    ((case,),) = junitparser.JUnitXml.fromfile(f"{out}/junit.xml")
    assert isinstance(case.result[0], junitparser.Error) and cause in case.result[0].text
    for page in (f"{out}/report.md", f"{out}/report.html", "summary.md"):
        text = Path(page).read_text()
        assert "ERROR" in text and "PASS" not in text and cause in text


@pytest.mark.parametrize(
    ("argument", "cause"),
    [("--set=sed=1", "unknown key"), ("--set=data.path=absent.npz", "absent.npz"), ("--baseline=absent", "absent")],
)
def test_bad_input_replaces_an_earlier_pass_in_every_format(argument, cause):
    assert line.run(argument).exit_code == 2
    assert_every_format_tells(cause)
    with pytest.raises(InputError, match="the last run here failed"):
        render("out")


@pytest.mark.parametrize(
    ("failure", "code", "cause"), [(RuntimeError("boom"), 4, "RuntimeError"), (KeyboardInterrupt, 130, "nterrupted")]
)
def test_so_does_a_crash_and_no_page_stands_while_the_audit_runs(monkeypatch, failure, code, cause):
    standing = []

    def measure(claim, context):
        standing.append([page for page in PAGES if Path("out", page).exists()])
        raise failure

    monkeypatch.setattr(robustness, "measure", measure)
    assert line.run("--set=seed=1").exit_code == code and standing == [[]]
    assert_every_format_tells(cause)


def test_pages_that_were_copied_without_the_list_are_moved_aside():
    shutil.copytree("out", "copy", ignore=shutil.ignore_patterns(".*"))
    assert line.run("--set=sed=1", out="copy").exit_code == 2
    assert_every_format_tells("unknown key", "copy")
    assert Path("copy/junit.xml.previous").read_bytes() == Path("out/junit.xml").read_bytes()


def test_a_file_of_the_users_is_kept_and_the_other_pages_still_go():
    Path("out/report.md").write_text("my notes")
    result = line.run()
    assert result.exit_code == 2 and "was not written by robaudit" in result.stderr
    assert Path("out/report.md").read_text() == "my notes" and not Path("out/report.json").exists()
    assert not Path("out/report.html").exists() or "PASS" not in Path("out/report.html").read_text()


def test_the_pages_of_a_bad_spec_need_no_heavy_import():
    script = (
        "import atexit, sys; from robaudit.cli import main;"
        "atexit.register(lambda: print(sorted({'numpy', 'torch', 'jinja2', 'PIL'} & set(sys.modules)))); main()"
    )
    arguments = ["run", "spec.yaml", "--out", "out", "--set=sed=1"]
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "[]\n")
    assert_every_format_tells("unknown key")
