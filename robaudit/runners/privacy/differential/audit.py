"""The one-run audit: plant canaries, let the trainer run once, and score them."""

import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from robaudit.data.dataset import Dataset, read_dataset
from robaudit.errors import InputError
from robaudit.execution.functions import describe_failure, load_function
from robaudit.execution.seeds import derive_seed
from robaudit.pipeline.load import load_model
from robaudit.pipeline.memory import raise_if_machine_failed
from robaudit.pipeline.steps import Steps, prepare
from robaudit.result.evidence import Columns
from robaudit.runners.privacy.differential import canaries
from robaudit.runners.privacy.differential.canaries import Planted, Stepped
from robaudit.runners.privacy.differential.releases import Releases, Run, gather
from robaudit.spec.differential_privacy import CanaryAudit, DifferentialPrivacyClaim
from robaudit.spec.load import load
from robaudit.spec.mechanism import DpSgd, Gep
from robaudit.spec.pipeline import PipelineSpec
from robaudit.spec.private_training import DpSgdTraining, GepTraining, GradientTraining, MinimiserTraining
from robaudit.spec.recipe import Recipe, Training
from robaudit.stats.accounting import account
from robaudit.training.learner import Learner
from robaudit.training.loop import fit
from robaudit.training.private.build import private_rule, read_given
from robaudit.training.private.rule import PrivateRule

if TYPE_CHECKING:
    from robaudit.runners.context import Context

_ANY_TRAINING = Training(epochs=1, precision="float32")


def run_audit(claim: DifferentialPrivacyClaim, releases: Releases, context: "Context") -> tuple[Columns, Releases]:
    """Each canary's coin and score; and the releases, which are the audited run's own if nothing else is at stake."""
    audit = claim.audit
    assert audit
    seed = derive_seed(context.spec.seed, claim.name, "canaries")
    included = np.random.default_rng(seed).random(audit.canaries) < 0.5
    if audit.recipe:
        recipe = load(Recipe, audit.recipe)
        if recipe.training.privacy is None:
            raise InputError(f"{audit.recipe}: has no `training.privacy`, so there is no guarantee to audit; add it")
        stage = _Stage(audit, recipe.pipeline, recipe.training, included, seed, context.device)
        planted, run = _train_recipe(stage, claim, releases, recipe.training)
        if not (releases.run or releases.declared or context.spec.pipeline):  # Nothing ties that to a spec's model.
            releases = gather(claim, run)
        trained = planted.model
    else:
        assert context.spec.pipeline
        stage = _Stage(audit, context.spec.pipeline, _ANY_TRAINING, included, seed, context.device)
        planted, trained = _train_function(stage, releases.adjacency == "replace_one")
    table = {
        "index": np.arange(audit.canaries),
        "included": included.astype(np.int64),
        "oversized": planted.oversized.astype(np.int64),
        "score": canaries.as_stored(planted.score(trained)),
    }
    return table, releases


class _Stage:
    """The stand-in data and a new model, before any canary is planted."""

    def __init__(
        self,
        audit: CanaryAudit,
        pipeline: PipelineSpec,
        training: Training,
        included: np.ndarray,
        seed: int,
        device: str,
    ) -> None:
        self.audit, self.pipeline, self.included, self.seed = audit, pipeline, included, seed
        bounds = pipeline.input.bounds
        self.data: Dataset = read_dataset(audit.data, bounds, seed, prepare, classes=pipeline.classes)
        self.x, self.y = (torch.from_numpy(array).to(device) for array in (self.data.x, self.data.y))
        self.steps = Steps(pipeline.steps, bounds, "pipeline.steps")
        self.learner = self.learner_of(load_model(pipeline.model, derive_seed(seed, "weights")), training)
        self.data.check_labels(self.learner.classes)

    def learner_of(self, model: nn.Module, training: Training) -> Learner:
        pipeline = self.pipeline
        return Learner(
            model, self.x, training, pipeline.input.bounds, pipeline.steps, pipeline.output == "probabilities"
        )

    def with_gradients(self, clip_norm: float) -> Planted:
        model = Stepped(self.learner.model, self.steps)
        return canaries.gradient_canaries(model, self.x, self.y, self.included, self.audit.clip_norm or clip_norm)

    def mislabelled(self, model: nn.Module, replaces: bool) -> Planted:
        def logits(trained: nn.Module, x: Tensor) -> Tensor:
            if trained is self.learner.model:
                return self.learner.predict(x)
            with torch.no_grad():
                trained.eval()
                device = next(trained.parameters()).device
                return torch.cat([trained(part.to(device)) for part in x.split(self.learner.chunk_size)]).to(x.device)

        rng = np.random.default_rng(derive_seed(self.seed, "labels"))
        return canaries.mislabelled_canaries(model, self.x, self.y, self.included, logits, replaces, rng)


def _train_function(stage: _Stage, replaces: bool) -> tuple[Planted, nn.Module]:
    audit = stage.audit
    assert audit.function
    if audit.access == "white_box":
        planted = stage.with_gradients(1.0)
    else:
        planted = stage.mislabelled(Stepped(stage.learner.model, stage.steps), replaces)
    function = load_function(audit.function)
    before = [parameter.detach().cpu().clone() for parameter in planted.model.parameters()]
    try:
        with redirect_stdout(sys.stderr):  # stdout is for results.
            result = function(planted.model.train(), planted.x, planted.y, **audit.args)
    except Exception as error:
        raise_if_machine_failed(error)
        raise InputError(
            f"{audit.function}: failed with {describe_failure(error)}; it is called as function(model, x, y, **args)"
        ) from error
    trained = result if isinstance(result, nn.Module) else planted.model
    after = [parameter.detach().cpu() for parameter in trained.parameters()]
    if len(before) == len(after) and all(map(torch.equal, before, after)):
        raise InputError(f"{audit.function}: changed no weight; train the model that it is given, or return the result")
    return planted, trained


def _train_recipe(
    stage: _Stage, claim: DifferentialPrivacyClaim, releases: Releases, training: Training
) -> tuple[Planted, Run]:
    assert training.privacy
    replaces = (claim.adjacency or training.privacy.adjacency) == "replace_one"
    given = read_given(stage.pipeline, training, stage.data, stage.learner, stage.seed)
    training, steps = _as_recorded(training, releases)
    if stage.audit.access == "black_box":
        planted, learner = stage.mislabelled(stage.learner.model, replaces), stage.learner
    else:
        planted = _white_box(stage, training)
        # These would change the marks. The model has its steps inside it now, and what was frozen stays so.
        training = training.model_copy(update={"freeze": [], "augment": None, "noise": None, "adversarial": None})
        learner = Learner(planted.model, planted.x, training, None)
    rule = private_rule(learner, planted.x, planted.y, training, given)
    rule.step_budget = steps or rule.step_budget
    _check_covered(rule, claim, releases)
    progress = fit(rule, stage.seed, label=f"{claim.name}: audited run")
    return planted, Run(origin="audit", record=rule.finish(progress.steps_charged)["privacy"])


def _white_box(stage: _Stage, training: Training) -> Planted:
    privacy = training.privacy
    if isinstance(privacy, MinimiserTraining | GradientTraining):
        classes = stage.learner.classes
        return canaries.feature_canaries(stage.steps, stage.x, stage.y, stage.included, classes, privacy.row_norm)
    assert privacy
    return stage.with_gradients(privacy.residual_clip_norm if isinstance(privacy, GepTraining) else privacy.clip_norm)


def _as_recorded(training: Training, releases: Releases) -> tuple[Training, int | None]:
    """Stand-in data has another size, so the recipe is given the manifest's rate, noise and number of steps."""
    privacy, recorded = training.privacy, releases.record.mechanisms if releases.record else []
    if not (recorded and isinstance(recorded[0], DpSgd | Gep) and isinstance(privacy, DpSgdTraining | GepTraining)):
        return training, None
    mechanism = recorded[0]
    same = {"epsilon": None, "noise_multiplier": mechanism.noise_multiplier, "sample_rate": mechanism.sample_rate}
    epochs = -(-mechanism.steps // round(1 / mechanism.sample_rate))
    return training.model_copy(update={"privacy": privacy.model_copy(update=same), "epochs": epochs}), mechanism.steps


def _check_covered(rule: PrivateRule, claim: DifferentialPrivacyClaim, releases: Releases) -> None:
    """Canaries that leak from a more lavish run would say nothing against the claimed one."""
    planned = rule.mechanism(rule.step_budget or rule.training.epochs * rule.steps_per_epoch)
    if planned is None or not releases.mechanisms:
        return
    setting = claim.delta, releases.adjacency, releases.records_per_unit
    audited, claimed = account([planned], *setting).upper, account(releases.mechanisms, *setting).upper
    if audited > 1.01 * claimed:
        raise InputError(
            f"claim {claim.name!r}: on audit.data, audit.recipe spends an epsilon of {audited:.4g}, more than the "
            f"{claimed:.4g} of the claim's mechanism; give it the same noise, sample rate and steps"
        )
