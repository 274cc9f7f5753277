"""What a model was trained with: its manifest and weights, and the columns that it takes."""

from collections.abc import Sequence
from pathlib import Path

from robaudit.data.layout import Layout
from robaudit.data.table import column_key, is_table
from robaudit.errors import InputError
from robaudit.execution.hashing import hash_file
from robaudit.spec.data import DataSpec
from robaudit.spec.manifest import Manifest, TableRecord, is_manifest, read_manifest
from robaudit.spec.pipeline import ModelSpec


def read_trained(path: Path) -> tuple[Manifest, Path]:
    """The manifest and its weights file, which is refused unless it is the very one that the run wrote."""
    manifest = read_manifest(path)
    hash_file(path)
    weights = path.with_name(manifest.weights.file)
    if not weights.is_file():
        raise InputError(f"{path}: its weights, {weights.name}, are not beside it; copy both files together")
    if hash_file(weights) != manifest.weights.hash:
        raise InputError(
            f"{weights}: is not the file that {path.name} describes (the hashes differ); "
            "copy both files from one run, or train again"
        )
    return manifest, weights


def trained_table(model: ModelSpec) -> TableRecord | None:
    return read_manifest(model.path).pipeline.table if model.path and is_manifest(model.path) else None


def encoded_as(spec: DataSpec, record: TableRecord | None) -> DataSpec:
    """A table is read as the one that the model was trained on, whatever its own order of columns and categories."""
    if record is None or not is_table(spec.path):
        return spec
    trained = {column_key(name): listed for name, listed in record.categories.items()}
    agrees = {
        "features": list(map(column_key, spec.features)) in ([], list(map(column_key, record.features))),
        "categories": all(trained.get(column_key(name)) == listed for name, listed in spec.categories.items()),
        "encoding": spec.encoding in ("one_hot", record.encoding) or not trained,  # A report spells the default out.
    }
    if wrong := [key for key, agreed in agrees.items() if not agreed]:
        raise InputError(f"{spec.path}: `{wrong[0]}` differs from what the model is trained with; remove that key")
    return spec.model_copy(update=dict(record))


def with_features(spec: DataSpec, names: Sequence[str]) -> DataSpec:
    """`names` are those in the model's file. The spec's own may call the columns otherwise, but not move them."""
    if not names or not is_table(spec.path):
        return spec
    if moved := _first_moved(spec.features, names):
        raise InputError(f"{spec.path}: `features` has {moved!r} in another place than the model; remove that key")
    return spec if spec.features else spec.model_copy(update={"features": list(names)})


def taken_otherwise(layout: Layout, record: TableRecord | None, names: Sequence[str]) -> str | None:
    """A column that a model with this record, or else these names, takes in another place or encoding."""
    if record is None:
        return _first_moved(layout.names, names)
    for name in record.features:
        own = record.categories.get(name, [])
        column = layout.find(name)
        if column and (own != list(column.categories) or (own and column.one_hot != (record.encoding == "one_hot"))):
            return name
    return _first_moved(layout.names, record.features)


def _first_moved(names: Sequence[str], others: Sequence[str]) -> str | None:
    """Lists of different lengths cannot be compared, as when one has a name for each category of a column."""
    known = set(map(column_key, others))
    pairs = zip(names, others, strict=True) if len(names) == len(others) else ()
    return next((a for a, b in pairs if column_key(a) != column_key(b) and column_key(a) in known), None)
