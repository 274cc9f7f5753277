"""The thing that is audited: steps and model as one function from raw inputs to scores."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from robaudit.data.dataset import Bounds
from robaudit.errors import AuditError, InputError, first_line
from robaudit.execution.cost import count_passes
from robaudit.execution.hashing import hash_values
from robaudit.pipeline.calibrator import CalibratorStep
from robaudit.pipeline.card import card_of
from robaudit.pipeline.device import eval_gradients, has_cudnn_rnn
from robaudit.pipeline.fingerprint import hash_structure, hash_weights
from robaudit.pipeline.graph.build import build_graph, check_graph
from robaudit.pipeline.graph.ops import Graph, Unsupported
from robaudit.pipeline.memory import raise_if_machine_failed
from robaudit.pipeline.node_nets import on_graph
from robaudit.pipeline.opaque import Opaque
from robaudit.pipeline.outputs import Head, HeadWatch, as_matrix, as_scores
from robaudit.pipeline.precision import full_precision
from robaudit.pipeline.steps import Steps, is_stepwise, substitutions
from robaudit.spec.pipeline import DecisionSpec, RejectSpec, SmoothingSpec
from robaudit.spec.steps import Step
from robaudit.withholding import of_record

_PROBES = 3


class Pipeline:
    """Takes the model over: puts it in eval mode, freezes it and moves it to the device."""

    def __init__(
        self,
        model: nn.Module,
        bounds: Bounds = (0.0, 1.0),
        steps: Sequence[Step | dict[str, Any]] = (),
        decision: DecisionSpec | None = None,
        reject: RejectSpec | None = None,
        head: Head | None = None,
        device: str = "cpu",
        calibrator: CalibratorStep | None = None,
        smoothing: SmoothingSpec | None = None,
        one_at_a_time: bool = False,
    ) -> None:
        self.device = torch.device(device)
        self.model = model.to(self.device)
        for parameter in model.parameters():  # TorchScript has no method for the whole module.
            parameter.requires_grad = False
        self.model.eval()
        self.bounds = bounds
        self.steps = [Step.model_validate(step) for step in steps]
        self.decision = decision
        self.reject = reject
        self.calibrator = calibrator
        self.smoothing = smoothing
        """A call adds no noise: it scores one noisy input, and its answer is one vote."""
        self.one_at_a_time = one_at_a_time
        self.substitutions = substitutions(self.steps) + (calibrator.substitutions() if calibrator else [])
        self._steps = Steps(self.steps, bounds, "pipeline.steps")
        self.card = card_of(model)
        self.opaque = model if isinstance(model, Opaque) else None
        self._declared_head = self._head = head
        dtypes = {parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}
        self._dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        self._cudnn_rnn = has_cudnn_rnn(model, self.device)
        self._description = self._identify()
        self._width = 0
        self._graphs: dict[tuple[int, ...], Graph | str] = {}
        self._checked: set[tuple[int, ...]] = set()

    def __call__(self, x: Tensor, edges: Tensor | None = None) -> Tensor:
        """Scores of shape (points, classes), whose softmax is the pipeline's probabilities.

        A single logit s becomes (0, s). A model that returns probabilities gives their logarithms. With `edges`,
        the points are all the nodes of a graph.
        """
        with full_precision(self.device):
            scores = self._model_scores(x, edges)
            return self.calibrator(scores, edges) if self.calibrator else scores

    def outputs(self, x: Tensor) -> Tensor:
        """What the model itself returns after the steps, of shape (points, outputs), not read as scores of classes."""
        count_passes(forward=len(x))
        with full_precision(self.device):
            matrix = self._kept(self._outputs(x))
        if matrix.requires_grad:
            matrix.register_hook(partial(_count_backward, len(x)))
        return matrix

    def _model_scores(self, x: Tensor, edges: Tensor | None = None) -> Tensor:
        if self.one_at_a_time and len(x) > 1 and edges is None:
            return torch.cat([self._model_scores(row) for row in x.split(1)])
        count_passes(forward=len(x))
        if self._head is None:
            with HeadWatch() as watch:
                matrix = self._outputs(x, edges)
            self._head = self.opaque.head if self.opaque else watch.head(matrix)
        else:
            matrix = self._outputs(x, edges)
        scores = as_scores(self._kept(matrix), self._head or "logits")
        if scores.requires_grad:
            scores.register_hook(partial(_count_backward, len(x)))
        return scores

    def _kept(self, matrix: Tensor) -> Tensor:
        """A copy, since a model may write its next answer into the same memory."""
        self._width = self._width or matrix.shape[1]
        if matrix.shape[1] != self._width:
            raise InputError(
                f"pipeline.model: gave {self._width} scores for each input, and then {matrix.shape[1]}; "
                "return one for each class, whatever the batch"
            )
        return matrix.clone()

    def _outputs(self, x: Tensor, edges: Tensor | None = None) -> Tensor:
        with eval_gradients(self._cudnn_rnn):
            # The copy keeps our input safe from a model that works in place.
            return as_matrix(on_graph(self.model, self._steps(x).to(self._dtype, copy=True), edges), len(x))

    def check_fits(self, x: Tensor | NDArray[np.float32], edges: Tensor | None = None) -> int:
        """The number of classes. Raises InputError if inputs like the first of x do not fit a step or the model."""
        sample = torch.tensor(np.asarray(x[:2].cpu() if isinstance(x, Tensor) else x[:2]), dtype=torch.float32)
        try:
            with torch.no_grad():
                classes = self(sample.to(self.device), edges).shape[1]
        except (InputError, AuditError):
            raise
        except Exception as error:
            raise_if_machine_failed(error)
            raise InputError(self._misfit(sample, error)) from error
        if self.decision is not None and self.decision.positive >= classes:
            raise InputError(
                f"pipeline.decision.positive: there is no class {self.decision.positive}; "
                f"the model has the classes 0 to {classes - 1}"
            )
        return classes

    def _misfit(self, sample: Tensor, error: Exception) -> str:
        shape, reaching = tuple(sample.shape[1:]), tuple(self._steps(sample).shape[1:])
        after = f" ({reaching} after the steps)" if reaching != shape else ""
        fix = "give data of the shape that the model was built for, or add a resize step"
        if len(shape) == 3 and shape[2] in (1, 3) and shape[0] not in (1, 3):
            fix = "the data looks channels last, so set `channels_last: true` in data"
        elif len(shape) == 2:
            fix = "grey images need a channel axis, which `channels_last: true` in data adds; otherwise " + fix
        if self.device.type == "cuda" and "cuda" in str(error).lower():
            fix = "it does not run on a GPU; keep its tensors in parameters or buffers, or use --device cpu"
        cause = of_record(first_line(error))
        return f"pipeline.model: inputs of shape {shape}{after} do not fit the model: {cause}; {fix}"

    def graph(self, input_shape: Sequence[int], *, checked: bool = True) -> Graph:
        """Steps and model in the form that certifiers read. Raises Unsupported with the reason if there is none.

        The check against the real pipeline takes seconds on a large net. Without it, a graph serves only to plan.
        """
        shape = tuple(input_shape)
        try:
            if shape not in self._graphs:
                self._graphs[shape] = self._traced_graph(shape)
            graph = self._graphs[shape]
            if checked and isinstance(graph, Graph) and shape not in self._checked:
                with full_precision(self.device):
                    check_graph(graph, self._model_scores, self.model, self._probes(shape))
                self._checked.add(shape)
        except Unsupported as error:
            graph = self._graphs[shape] = str(error)
        if isinstance(graph, str):
            raise Unsupported(graph)
        return graph

    def _probes(self, shape: tuple[int, ...]) -> Tensor:
        low, high = self.bounds or (-1.0, 1.0)
        probes = torch.rand(_PROBES, *shape, generator=torch.Generator().manual_seed(0)) * (high - low) + low
        return probes.to(self.device)

    def _traced_graph(self, shape: tuple[int, ...]) -> Graph:
        if self.opaque:  # A trace would take its outputs for constants.
            raise Unsupported(f"the model runs {self.opaque.where}, where its operators cannot be seen")
        if self.smoothing:
            raise Unsupported("a smoothed pipeline is certified only by smoothing")
        for position, step in enumerate(self.steps):
            if is_stepwise(step):
                raise Unsupported(f"pipeline.steps[{position}] ({step.name}) has no bound rule")
        if self.calibrator:
            self.calibrator.check_provable(bool(self.decision or self.reject))
        probes = self._probes(shape)
        if self._head is None:
            self.check_fits(probes)
        levels = [
            self.decision.threshold if self.decision else 0.5,
            self.reject.below_confidence if self.reject else 0.5,
        ]
        with full_precision(self.device):  # A model may compute its weights as it runs.
            return build_graph(self._outputs, probes[:1], self.returns_probabilities, 1 - max(0.5, *levels))

    @property
    def returns_probabilities(self) -> bool:
        """Whether the scores are the logarithms of the model's outputs. Known after the first call."""
        return self._head == "probabilities"

    @property
    def own_prepare(self) -> list[Step]:
        """How a hub model brings images to size, unless the steps see to that."""
        return [] if any(step.resize or step.center_crop for step in self.steps) else list(self.card.prepare)

    @property
    def fingerprint(self) -> str:
        return self._description["fingerprint"]

    def describe(self) -> dict[str, Any]:
        """The report's entry: everything that decides the pipeline's answers, and one hash over it."""
        return dict(self._description)

    def _identify(self) -> dict[str, Any]:
        parts: dict[str, Any] = {
            "graph": hash_structure(self.model),
            "weights": hash_weights(self.model),
            "range": "unbounded" if self.bounds is None else [float(end) for end in self.bounds],
            "steps": [step.model_dump(mode="json") for step in self.steps],
            "output": self._declared_head or "auto",
            "calibrator": self.calibrator and self.calibrator.describe(),
            "decision": self.decision and self.decision.model_dump(mode="json"),
            "reject": self.reject and self.reject.model_dump(mode="json"),
        }
        if self.smoothing:
            parts["smoothing"] = self.smoothing.model_dump(mode="json")
        if self.one_at_a_time:
            parts["one_at_a_time"] = True
        if self.card.origin:
            parts["origin"] = self.card.origin
        if self.own_prepare:
            parts["prepare"] = [step.model_dump(mode="json") for step in self.own_prepare]
        return {"fingerprint": hash_values(parts), **parts}


def _count_backward(points: int, _: Tensor) -> None:
    count_passes(backward=points)
