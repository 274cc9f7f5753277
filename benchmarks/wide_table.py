"""Time and memory of reading a CSV of 20,000 columns, at two lengths. A tiny model and no attack leave only that."""

from benchmarks.harness import publish, run_process  # isort: skip

import sys
import tempfile
from pathlib import Path

import numpy as np

COLUMNS = 20_000
SPEC = f"""\
pipeline:
  model: {{architecture: {{type: linear, input_shape: {COLUMNS}, classes: 2}}}}
  input: {{range: unbounded}}
data: {{path: table.csv}}
claims:
  - {{name: c, kind: calibration}}
"""


def measured(rows: int) -> dict[str, object]:
    rng, cells = np.random.default_rng(0), np.array([f"{number / 1000:.3f}" for number in range(9000)], object)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        with (folder / "table.csv").open("w") as file:
            print(*(f"gene{number}" for number in range(COLUMNS)), "label", sep=",", file=file)
            file.writelines(f"{','.join(rng.choice(cells, COLUMNS))},{row % 2}\n" for row in range(rows))
        (folder / "spec.yaml").write_text(SPEC)
        process = run_process(sys.executable, "-m", "robaudit", "run", folder / "spec.yaml", "--out", folder / "out")
        return {"rows": rows, "MB as CSV": (folder / "table.csv").stat().st_size >> 20} | process


if __name__ == "__main__":
    publish("wide_table", [measured(100), measured(1000)])
