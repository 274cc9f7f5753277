"""Each feature at a tenth of a usual size, at that size and at ten times it.

`python -m benchmarks.everything [WORD ...]` runs the cases whose name holds one of the words. The smallest size also
goes through the command line, which shows what start-up costs, and the usual one is given to a peer.
"""

from benchmarks.harness import publish, run_process, timed  # isort: skip

import io
import json
import multiprocessing
import resource
import sys
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

import robaudit
import robaudit.api.audit
import robaudit.runners.robustness  # Imported here, so that no case has to do it again.
from benchmarks.everything import server
from benchmarks.everything.cases import CASES, PAGES, Case
from benchmarks.everything.inputs import FOLDER, trained
from benchmarks.everything.samples import MODEL, sampled
from robaudit.report.terminal import show_report


def job(command: str, given: str, out: str) -> tuple[Callable[[], object], list[str]]:
    """The same work as a call of the API, and as arguments of the command line."""
    if command in PAGES:
        return lambda: render(given, command), ["report", given, "--format", command]
    if command == "init":
        model, to = trained("cnn")["model"]["path"], f"{out}/audit.yaml"
        return lambda: robaudit.init(model, given, to=to), ["init", model, given, "--to", to]
    return {
        "run": (lambda: robaudit.run(given, out=out, allow_code=True), ["run", given, "--out", out, "--allow-code"]),
        "run_zoo": (lambda: robaudit.run_zoo(given, out=out), ["run", given, "--out", out]),
        "train": (lambda: robaudit.train(given, out=out), ["train", given, "--out", out]),
        "validate": (lambda: robaudit.validate(given), ["validate", given]),
        "report": (lambda: robaudit.render(given), ["report", given]),
        "verify": (lambda: robaudit.verify(given), ["verify", given]),
        "diff": (lambda: robaudit.diff(given, given), ["diff", given, given]),
        "share": (lambda: robaudit.share(given, out), ["share", given, out]),
    }[command]


def render(folder: str, page: str) -> None:
    if page != "terminal":
        robaudit.render(folder, [page])
        return
    with redirect_stdout(io.StringIO()):
        show_report(robaudit.render(folder, []), Path(folder))


def beside_peer(case: Case, result: object, seconds: float) -> dict[str, str]:
    if isinstance(case.peer, str):
        return {"peer": case.peer and f"see `{case.peer}`", "ours, theirs": ""}
    with warnings.catch_warnings(action="ignore"):
        found = case.peer(case.given(case.usual), result)
    ratio = found.seconds / (found.own_seconds or seconds)
    return {
        "peer": f"{found.peer}: {ratio:,.{0 if ratio >= 10 else 1 if ratio >= 1 else 2}f}x",
        "ours, theirs": found.results,
    }


def write_inputs(name: str) -> list[str]:
    case, paths = CASES[name], []
    for size in (max(1, case.usual // 10), case.usual, 10 * case.usual):
        if isinstance(given := case.given(size), dict):
            (file := FOLDER / f"spec-{len(paths)}.yaml").write_text(json.dumps(given))
        paths.append(str(file) if isinstance(given, dict) else given)
    return paths


def of_children() -> float:
    """A zoo's models run in a worker process."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(name: str, paths: list[str]) -> dict[str, object]:
    case, results, seconds, peaks = CASES[name], [], [], []
    with tempfile.TemporaryDirectory() as scratch:
        process = run_process(sys.executable, "-m", "robaudit", *job(case.command, paths[0], f"{scratch}/command")[1])
        for turn, path in enumerate([paths[0], *paths]):  # The first turn is for imports.
            before = of_children()
            with sampled() as spent:
                result, own = timed(job(case.command, path, f"{scratch}/{turn}")[0])
            results.append(result)
            seconds.append(own + of_children() - before)
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
        if process["exit"] or any(getattr(result, "verdict", "") == "error" for result in results):
            raise RuntimeError(f"{name}: failed; the command exits with {process['exit']}")
        peer = beside_peer(case, results[2], seconds[2])
    total = max(spent.total(), 1e-9)
    outside = 1 - spent.pop(MODEL, 0) / total
    row = {"case": name, "usual size": f"{case.usual:,} {case.unit}"}
    row |= {"command s": f"{process['cpu s']:.1f}", "command MB": round(process["peak MB"])}
    row |= {f"{size} s": f"{time:.3f}" for size, time in zip(("small", "usual", "tenfold"), seconds[1:], strict=True)}
    row |= {
        "growth": f"{seconds[3] / seconds[2]:.1f}",
        "more MB": f"{peaks[2] - peaks[0]:.0f}, {peaks[3] - peaks[0]:.0f}",
    }
    dearest = ", ".join(f"{place} {time / total:.0%}" for place, time in spent.most_common(4))
    return row | {"outside the model": f"{outside:.0%}"} | peer | {"mostly in": dearest}


def apart(work: Callable, *arguments: object):
    """In a fork, which has this process's imports and leaves it no memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(work, *arguments).result()


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    server.address()  # Started here, so that it outlives the forks, and its time is in no case.
    rows = []
    for name in CASES:
        if any(word in name for word in sys.argv[1:] or [""]):
            rows.append(apart(measure, name, apart(write_inputs, name)))
            print(*rows[-1].values(), sep=" | ", file=sys.stderr, flush=True)
    publish("everything", rows)
