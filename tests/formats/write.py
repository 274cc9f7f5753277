"""Write the fixtures of the present format version: `python -m tests.formats.write`.

Whatever exists is left alone, so a released fixture never changes. To add one, put its spec in the version's folder.
"""

import json
import tempfile
from pathlib import Path

import numpy as np

import robaudit
from robaudit.api.share import NEUTRAL_ROOT
from robaudit.execution.hashing import hash_bytes, hash_values
from robaudit.result.report import Report
from tests.report.gallery import extraction

FORMATS = Path(__file__).parent


def specs_in(folder):
    return [file for file in sorted(folder.glob("*.yaml")) if not file.stem.endswith("recipe")]


def write_inputs(folder):
    """Synthetic images of three classes, two nets, two properties, and a language model with its texts."""
    rng = np.random.default_rng(0)
    centres = rng.normal(0, 0.7, (3, 1, 6, 6))
    for name in ("train", "test"):
        y = np.arange(90, dtype=np.uint8) % 3
        x = 128 + 36 * (centres[y] + rng.normal(size=(90, 1, 6, 6)))
        np.savez(folder / name, x=x.clip(0, 255).astype(np.uint8), y=y)
    for recipe, name in (("recipe", "net"), ("private_recipe", "private_net")):
        robaudit.train(folder / f"{recipe}.yaml", out=folder / name)
        (folder / name / ".robaudit.json").unlink()
    centre = (128 + 36 * centres[0].ravel()) / 255
    for name, radius in (("narrow", 0.01), ("wide", 0.25)):
        lines = [f"(declare-const {v}_{i} Real)" for v, count in (("X", 36), ("Y", 3)) for i in range(count)]
        for i, value in enumerate(centre):
            lines += [f"(assert (>= X_{i} {value - radius:.3f}))", f"(assert (<= X_{i} {value + radius:.3f}))"]
        lines.append("(assert (or (and (>= Y_1 Y_0)) (and (>= Y_2 Y_0))))")
        (folder / f"{name}.vnnlib").write_text("\n".join(lines) + "\n")
    extraction(folder)


def write_result(spec, result):
    """The report and its evidence, without the pages and the cache."""

    def neutral(path):
        return Path(out, path).read_bytes().replace(bytes(spec.parent), NEUTRAL_ROOT.encode())

    with tempfile.TemporaryDirectory() as out:
        robaudit.run(spec, out=out)
        report = json.loads(neutral("report.json"))
        for hashes in (claim["evidence_hashes"] for claim in report["claims"]):
            for path in hashes:
                (result / path).parent.mkdir(parents=True, exist_ok=True)
                (result / path).write_bytes(neutral(path))
                hashes[path] = hash_bytes(neutral(path))
    report["spec_hash"] = hash_values(report["spec"])
    (result / "report.json").write_text(json.dumps(report, indent=1, ensure_ascii=False) + "\n")


def main():
    folder = (FORMATS / str(Report.model_fields["schema_version"].default)).resolve()
    if not (folder / "train.npz").exists():
        write_inputs(folder)
    for spec in specs_in(folder):
        if not (result := folder / "results" / spec.stem).exists():
            write_result(spec, result)
            print(f"Wrote {result}")


if __name__ == "__main__":
    main()
