"""The reference models that the spec gives."""

import numpy as np

from robaudit.data.row_keys import row_keys
from robaudit.errors import InputError
from robaudit.pipeline.fingerprint import hash_weights
from robaudit.result.evidence import Columns
from robaudit.runners.context import Context
from robaudit.runners.privacy.membership.queries import Queries
from robaudit.spec.load import load
from robaudit.spec.manifest import is_manifest
from robaudit.spec.membership import MembershipClaim
from robaudit.spec.pipeline import PipelineSpec


def ask_references(claim: MembershipClaim, context: Context, queries: Queries, classes: int) -> list[Columns]:
    """A given model stands in the audited pipeline, unless its own manifest says how it takes its inputs."""
    own, data = context.spec.pipeline, queries.data
    assert own
    keys = row_keys(data.x, data.y) if claim.references else np.empty(0)

    def ask(number: int) -> Columns:
        reference, place = claim.references[number], f"{claim.name}.references[{number}]"
        spec = {"model": reference.model, "input": own.input.model_dump()}
        spec |= {} if is_manifest(reference.model.path) else {"steps": own.steps, "output": own.output}
        try:
            pipeline = context.load_beside(load(PipelineSpec, spec))
            outputs = pipeline.check_fits(data.x)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        if outputs != classes:
            raise InputError(f"{place}: has {outputs} classes, but the audited model has {classes}; give a like model")
        if hash_weights(pipeline.model) == hash_weights(context.pipeline.model):
            raise InputError(f"{place}: is the audited model itself; give one that was trained on other records")
        margins = queries.margins(pipeline)
        if not np.isfinite(margins).all():
            raise InputError(f"{place}: returns NaN or infinity for some records; give another model")
        trained_on = context.load_data(reference.trained_on) if reference.trained_on else data[:0]
        return {"margins": margins, "seen": np.isin(keys, row_keys(trained_on.x, trained_on.y))}

    # In this process, so that the report gets the hashes of their files.
    return [ask(number) for number in range(len(claim.references))]
