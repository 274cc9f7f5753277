"""Whether a claim makes sense for this data and this pipeline. What the spec alone can show is checked there."""

import numpy as np
import torch

from robaudit.data.dataset import Bounds, Dataset
from robaudit.errors import InputError
from robaudit.result.findings import Diagnostic
from robaudit.spec.base import suggest
from robaudit.spec.perturbation import Feature, GeometricSet, NormBall, PatchSet, SingleSet, TabularSet
from robaudit.spec.robustness import RobustnessClaim
from robaudit.threat.box import Box
from robaudit.threat.domain import Domain
from robaudit.threat.region import Region
from robaudit.threat.sets import place
from robaudit.threat.transforms import Transform

_PROBED_CELLS = 27


def check_sets(claim: RobustnessClaim, data: Dataset, bounds: Bounds) -> None:
    for member in claim.sets:
        problem = _wrong_shape(member, data.x.shape[1:]) or _first_wrong_value(member, data, bounds)
        if problem := problem or _allows_no_change(member, data, bounds):
            raise InputError(f"claim {claim.name!r}, perturbation: {problem}")


def _wrong_shape(member: SingleSet, shape: tuple[int, ...]) -> str | None:
    if isinstance(member, PatchSet | GeometricSet) and len(shape) != 3:
        return f"a {member.type} set needs images (channels, height, width), not the shape {shape}; reshape the data"
    if isinstance(member, PatchSet):
        ends = np.add(member.size, member.position or 0)
        if (ends > shape[1:]).any():
            return f"the patch reaches to {ends[0]} x {ends[1]}, past the {shape[1]} x {shape[2]} image; make it fit"
    if isinstance(member, TabularSet):
        if len(shape) != 1:
            return f"a tabular set needs flat rows, but the inputs have shape {shape}; use a norm"
        if (last := max(max(feature.positions) for feature in member.features)) >= shape[0]:
            return f"there is no column {last}; the data has the columns 0 to {shape[0] - 1}"
    return None


def _first_wrong_value(member: SingleSet, data: Dataset, bounds: Bounds) -> str | None:
    parts = data.readable_parts() if isinstance(member, TabularSet) or member.quantize else ()
    return next(filter(None, (_wrong_values(member, part, bounds) for part in parts)), None)


def _wrong_values(member: SingleSet, data: Dataset, bounds: Bounds) -> str | None:
    if isinstance(member, TabularSet):
        return next(filter(None, (_wrong_feature(feature, data) for feature in member.features)), None)
    if member.quantize and bounds:
        domain = Domain(*bounds, quantized=True)
        x = torch.from_numpy(data.x).flatten(1)
        off = (x - domain.snap(x)).abs().amax(1) > 1e-3 * domain.level
        if off.any():
            return (
                f"`quantize: 8bit` needs 8-bit data, but row {data.index[off.numpy()][0]} of {data.source} lies "
                "between levels; add `bit_depth: 8` at the end of data.prepare"
            )
    return None


def _wrong_feature(feature: Feature, data: Dataset) -> str | None:
    x = data.x[:, feature.positions]
    faults = {}
    if feature.range:
        faults["lies outside its range; widen the range"] = (x < np.float32(feature.range[0])) | (
            x > np.float32(feature.range[1])
        )
    if feature.integer:
        faults["is no whole number; remove `integer`"] = x != x.round()
    if feature.one_hot:
        faults["is not one-hot; list all the group's columns"] = ((x != 0) & (x != 1)) | (x.sum(1, keepdims=True) != 1)
    for fault, wrong in faults.items():
        if wrong.any():
            row, column = np.argwhere(wrong)[0]
            name = _column_name(data, feature.positions[column])
            return f"column {name} in row {data.index[row]} of {data.source} {fault}"
    return None


def _column_name(data: Dataset, position: int) -> str:
    columns = data.layout.columns if data.layout else ()
    return next((repr(column.name) for column in columns if position in column.positions), str(position))


def _allows_no_change(member: SingleSet, data: Dataset, bounds: Bounds) -> str | None:
    radii = [eps for eps in member.eps if eps > 0] if isinstance(member, NormBall) else [None]
    if not radii:
        return None
    for part in data.readable_parts(8):
        region = place(member, torch.from_numpy(part.x), bounds, radii[0])
        if _is_meant(region):
            return None
    return "its budget is too small to change any value of the data; raise it"


def _is_meant(region: Region) -> bool:
    """Whether the set changes something, or is openly the identity, as an eps of 0 is."""
    if isinstance(region, Box):
        return bool((region.lower < region.upper).any())
    assert isinstance(region, Transform)
    rendered = (region.render(cell.expand(len(region), -1)) for cell in region.grid(_PROBED_CELLS))
    return not region.ends.any() or any(not torch.equal(x, region.x) for x in rendered)


def targets_of(claim: RobustnessClaim, data: Dataset, classes: int) -> np.ndarray | None:
    success, place_ = claim.success, f"claim {claim.name!r}, success"
    if success.top_k >= classes:
        raise InputError(f"{place_}: top_k {success.top_k} of {classes} classes is always right; use less")
    if success.goal == "untargeted":
        return None
    if (name := success.target_column) and name.lower() not in data.columns:
        advice = suggest(name, data.columns) if data.columns else "save an array with one class for each point"
        raise InputError(f"{place_}: {data.source} has no column {name!r}; {advice}")
    targets = data.columns[name.lower()] if name else np.full(len(data), success.target)
    if len(wrong := np.flatnonzero(~np.isin(targets, np.arange(classes)))):
        where = f" in row {data.index[wrong[0]]} of {data.source}" if name else ""
        raise InputError(f"{place_}: the target {targets[wrong[0]]}{where} is no class; use 0 to {classes - 1}")
    return targets.astype(np.int64)


def range_warning(data: Dataset, bounds: Bounds) -> list[Diagnostic]:
    """Data in [0, 1] under a declared range of [0, 255] is the usual way to claim a far larger eps than is tested."""
    if bounds is None or data.x.ndim < 4:
        return []
    least, most = np.inf, -np.inf
    for part in data.readable_parts(8):
        least, most = min(least, float(part.x.min())), max(most, float(part.x.max()))
        if most - least > (bounds[1] - bounds[0]) / 100:
            return []
    message = f"The data runs from {least:.3g} to {most:.3g} only, far inside pipeline.input.range; check the range."
    return [Diagnostic(code="range_unused", message=message)]


def eps_warning(claim: RobustnessClaim, bounds: Bounds) -> list[Diagnostic]:
    """An eps of 8 where 8/255 was meant allows every input, and so says nothing of the model."""
    radii = [member.eps[0] for member in claim.sets if isinstance(member, NormBall) and member.norm == "linf"]
    if bounds is None or max(radii, default=0) < bounds[1] - bounds[0]:
        return []
    message = (
        f"An Linf eps of {max(radii):g} allows any input of pipeline.input.range. eps is in the units of that range: "
        "on [0, 1], 8 grey levels are 8/255."
    )
    return [Diagnostic(code="eps_spans_range", message=message)]
