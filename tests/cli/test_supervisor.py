"""However the command's process ends, the caller sees no code that the command did not come to."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests import line

CLI = Path(__file__).parents[2] / "robaudit/cli"
PROGRAM = """
import atexit, ctypes, os, signal, sys, time
from robaudit.cli.supervisor import supervised

def wait():
    try:
        print("ready", flush=True)
        time.sleep(60)
    except KeyboardInterrupt:
        time.sleep(0.2)  # An echo of the signal would end the tidying.
        print("tidied")
        sys.exit(130)

{before}
supervised(lambda: exec(sys.argv[1]), lambda code: 40 + code)
"""


def start(statement, before=""):
    # Without its package's own start-up, which this has no use for.
    bare = f"import sys; sys.modules['robaudit.cli'] = cli = type(sys)('cli'); cli.__path__ = [{str(CLI)!r}]"
    words = [sys.executable, "-c", bare + PROGRAM.format(before=before), statement]
    return subprocess.Popen(words, stdout=subprocess.PIPE, text=True, start_new_session=True)


@pytest.mark.parametrize(
    ("statement", "code"),
    [
        ("sys.exit(0)", 0),
        ("sys.exit(3)", 3),
        ("os._exit(0)", 40),
        ("os._exit(1)", 41),
        ("ctypes.CDLL(None).exit(0)", 40),
        ("ctypes.CDLL(None)._exit(0)", 40),
        ("os.execlp('true', 'true')", 40),
        ("os.fork() or sys.exit(0); os.wait(); os._exit(0)", 40),
        ("atexit.register(os._exit, 0); sys.exit(1)", 1),
        ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL),
        ("os.kill(os.getpid(), signal.SIGUSR1)", -signal.SIGUSR1),
    ],
)
def test_the_exit_code(statement, code):
    with start(statement) as process:
        assert process.wait() == code


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_interrupts_once(send, stop):
    with start("wait()", f"signal.signal({stop:d}, signal.SIG_DFL)") as process:
        process.stdout.readline()
        send(process.pid, stop)
        assert (process.communicate()[0], process.returncode) == ("tidied\n", 130)


def test_nohup_has_a_say():
    with start("os.killpg(0, signal.SIGHUP); sys.exit(0)", "signal.signal(signal.SIGHUP, signal.SIG_IGN)") as process:
        assert process.wait() == 0


@pytest.mark.parametrize("platform", [sys.platform, "darwin"])
def test_the_work_ends_with_a_command_that_is_killed(platform):
    with start("wait()", f"sys.platform = {platform!r}") as process:
        process.stdout.readline()
        process.kill()
        assert process.communicate(timeout=30)[0] == ""  # The pipe closes only when the child is gone too.


def test_a_model_that_ends_the_process_fails_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line.write_audit()
    assert line.run().exit_code == 0
    Path("nets.py").write_text("import os\ndef build():\n    os._exit(0)")
    words = ["run", "spec.yaml", "--out", "out", "--set", "pipeline.model={factory: 'nets.py:build'}"]
    ended = subprocess.run([sys.executable, "-m", "robaudit", *words], capture_output=True, text=True)
    assert ended.returncode == 4 and "exit code 0 before the work was done" in ended.stderr
    assert not Path("out/report.json").exists() and "<error" in Path("out/junit.xml").read_text()
