"""Zoos: two workers against one, a repeated run, and memory for ten times the models.

`python -m benchmarks.zoo [workers] [memory]`. The first needs two idle cores, since it measures wall time.
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from safetensors.numpy import save_file

from benchmarks.harness import SHARED, publish, run_process
from benchmarks.reference_nets import catalogue, pipeline_spec, write_points

COMMAND = (sys.executable, "-m", "robaudit", "run")
POINTS = 250


def write_reference_zoo(folder: Path, points: int = POINTS) -> Path:
    """A spec for each reference net, with the threat that it was published under."""
    (specs := folder / "specs").mkdir()
    for name, entry in catalogue().items():
        data = folder / f"{entry['dataset']}.npz"
        if not data.exists():
            write_points(SHARED / "data" / entry["dataset"] / "test.npz", slice(points), data)
        threat = {"norm": entry["threat"]["norm"].lower(), "eps": entry["threat"]["eps"]}
        claims = [{"name": "c", "kind": "robustness", "perturbation": threat}]
        spec = {"pipeline": pipeline_spec(name), "data": {"path": str(data)}, "claims": claims}
        (specs / f"{name}.yaml").write_text(json.dumps(spec))
    return specs


def workers(folder: Path) -> None:
    specs, rows = write_reference_zoo(folder), []
    for case, count in (("one worker", 1), ("two workers", 2), ("two workers, again", 2)):
        out = folder / f"out{count}"
        used = run_process(*COMMAND, specs, "--out", out, "--workers", str(count))
        ledgers = [[file.read_bytes() for file in sorted(own.glob("*/c/points.csv"))] for own in (folder / "out1", out)]
        rows.append({"run": case, "models": len(ledgers[1]), **used, "same ledgers": ledgers[0] == ledgers[1]})
    publish("zoo_workers", [row | {"speed-up": rows[0]["wall s"] / row["wall s"]} for row in rows])


def memory(folder: Path) -> None:
    rng, rows = np.random.default_rng(0), []
    data = write_points(SHARED / "data" / "mnist" / "test.npz", slice(50), folder / "points.npz")
    for count in (20, 200):
        (models := folder / str(count)).mkdir()
        for number in range(count):
            weights = {"1.weight": rng.standard_normal((10, 784), np.float32), "1.bias": np.zeros(10, np.float32)}
            save_file(weights, models / f"{number}.safetensors")
        (models / "net.py").write_text(
            "from torch import nn\nbuild = lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 10))"
        )
        spec = {
            "pipeline": {"model": {"factory": "net.py:build", "weights": "*.safetensors"}, "input": {"range": [0, 1]}},
            "data": {"path": str(data)},
            "claims": [{"name": "c", "kind": "robustness", "perturbation": {"norm": "linf", "eps": 0.002}}],
        }
        (models / "zoo.yaml").write_text(json.dumps(spec))
        rows.append({"models": count} | _with_all_processes(*COMMAND, models / "zoo.yaml", "--out", models / "out"))
    publish("zoo_memory", rows)


def _with_all_processes(*command: str | Path) -> dict[str, float]:
    """The sum of each process's peak, since the driver's growth would hide behind its worker's torch."""
    start, peaks = time.perf_counter(), {}
    driver = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while driver.poll() is None:
        with suppress(psutil.Error):
            for process in (driver, *driver.children(recursive=True)):
                peaks[process.pid] = max(peaks.get(process.pid, 0), process.memory_info().rss / 2**20)
        time.sleep(0.05)
    used = {"exit": driver.returncode, "wall s": time.perf_counter() - start}
    # The first process only waits for the second.
    return used | {"driver MB": list(peaks.values())[1], "all MB": sum(peaks.values())}


if __name__ == "__main__":
    for part in (workers, memory):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as scratch:
                part(Path(scratch))
