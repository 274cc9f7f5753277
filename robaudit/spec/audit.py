"""A whole spec: the shared inputs and the claims."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, ValidationInfo, model_validator

from robaudit.spec.base import FieldError
from robaudit.spec.calibration import CalibrationClaim
from robaudit.spec.class_names import with_class_numbers
from robaudit.spec.differential_privacy import DifferentialPrivacyClaim
from robaudit.spec.extraction import ExtractionClaim
from robaudit.spec.federated import FederatedClaim
from robaudit.spec.inputs import Inputs
from robaudit.spec.manifest import is_manifest
from robaudit.spec.membership import MembershipClaim
from robaudit.spec.robustness import RobustnessClaim
from robaudit.spec.vnnlib import VnnlibClaim

AnyClaim = Annotated[
    CalibrationClaim
    | DifferentialPrivacyClaim
    | ExtractionClaim
    | FederatedClaim
    | MembershipClaim
    | RobustnessClaim
    | VnnlibClaim,
    Field(discriminator="kind"),
]


class Spec(Inputs):
    claims: list[AnyClaim] = Field(min_length=1)
    """What is audited. Each claim gets its own verdict."""

    @model_validator(mode="before")
    @classmethod
    def _without_input_range(cls, spec: Any) -> Any:
        """Text has no range, and a property has its own boxes: a spec of only such claims need not declare one."""
        match spec:
            case {"pipeline": {"model": {"path": str() | Path() as path}}} if is_manifest(Path(path)):
                pass  # It has its own.
            case {"pipeline": dict(pipeline), "claims": list(claims)} if claims and all(
                isinstance(claim, dict) and claim.get("kind") in ("extraction", "vnnlib") for claim in claims
            ):
                return spec | {"pipeline": {"input": {"range": "unbounded"}} | pipeline}
        return spec

    @model_validator(mode="before")
    @classmethod
    def _classes_by_number(cls, spec: Any, info: ValidationInfo) -> Any:
        return with_class_numbers(spec, info.context) if isinstance(spec, dict) else spec

    @model_validator(mode="after")
    def _claims_fit_inputs(self) -> Self:
        names: set[str] = set()
        for position, claim in enumerate(self.claims):
            if claim.name in names:
                raise FieldError(f"two claims are named {claim.name!r}; rename one", "claims", position, "name")
            names.add(claim.name)
            if self.pipeline and self.pipeline.smoothing and _would_skip_smoothing(claim, self):
                problem = f"a {claim.kind} claim would audit the model without pipeline.smoothing; give it another spec"
                raise FieldError(problem, "claims", position, "kind")
            if self.pipeline and self.pipeline.gives_only_labels and _needs_scores(claim, self):
                problem = "the endpoint returns labels, so only top-1 robustness under `labels` access can be audited"
                raise FieldError(problem, "claims", position)
            try:
                claim.check_inputs(self)
            except FieldError as error:
                raise FieldError(str(error), "claims", position, *error.path) from None
        return self


def _needs_scores(claim: AnyClaim, inputs: Inputs) -> bool:
    if isinstance(claim, RobustnessClaim):
        return claim.access.level not in ("labels", "transfer") or claim.success.top_k > 1 or _asks_confidence(claim)
    return claim.uses_pipeline(inputs)


def _asks_confidence(claim: RobustnessClaim) -> bool:
    return any(name.startswith(("clean_ece", "witness_confidence")) for name in claim.require or ())


def _would_skip_smoothing(claim: AnyClaim, inputs: Inputs) -> bool:
    """Only robustness claims draw the noise. Saved predictions and the privacy of training do not depend on it."""
    if isinstance(claim, CalibrationClaim):
        return claim.uses_pipeline(inputs)
    return not isinstance(claim, RobustnessClaim | DifferentialPrivacyClaim)
