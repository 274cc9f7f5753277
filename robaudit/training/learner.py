"""A model in training: the steps before it, what is frozen, and the fastest way to run it here."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from robaudit.data.dataset import Bounds
from robaudit.errors import InputError
from robaudit.execution.cost import count_passes
from robaudit.execution.functions import describe_failure
from robaudit.pipeline.device import eval_gradients, has_bfloat16, has_cudnn_rnn, send
from robaudit.pipeline.kernels import channels_last
from robaudit.pipeline.memory import halving, in_parts, keep_freed_blocks, raise_if_machine_failed, room
from robaudit.pipeline.outputs import Head, HeadWatch, as_matrix, as_scores
from robaudit.pipeline.precision import full_precision
from robaudit.pipeline.steps import Steps
from robaudit.spec.base import suggest
from robaudit.spec.recipe import Training
from robaudit.spec.steps import Step

# A CPU is fastest on chunks whose activations fit its cache.
_CHUNK_ACTIVATIONS = 1 << 22
_SMALLEST_CHUNK = 32
# Each chunk also casts every weight and adds to every gradient, which must stay a small part of its work.
_ACTIVATIONS_PER_WEIGHT = 13
# `room` is for a pass's largest tensor, while all of them are counted here.
_ACTIVATIONS_PER_LARGEST = 8

Result = TypeVar("Result")


class Learner:
    """Trains `model` in place, on the device of `sample`, which is a batch of its inputs.

    Parameters keep their memory and their layout, so they may be views of one flat vector.
    """

    def __init__(
        self,
        model: nn.Module,
        sample: Tensor,
        training: Training,
        bounds: Bounds = (0.0, 1.0),
        steps: Sequence[Step] = (),
        probabilities: bool = False,
    ) -> None:
        self.device = sample.device
        self.model = model.to(self.device).eval()
        self.bounds = bounds
        self.parameters = _trainable(model, training.freeze)
        self._steps = Steps(steps, bounds, "pipeline.steps")
        self._frozen_norms = [
            module
            for name, module in model.named_modules()
            if isinstance(module, _BatchNorm) and _is_frozen(name, module, training.freeze)
        ]
        self.mixes_records = any(
            isinstance(module, _BatchNorm) and (module not in self._frozen_norms or module.running_mean is None)
            for module in model.modules()
        )
        """Whether a batch norm makes one record's output depend on the others in its batch."""
        self._cudnn_rnn = has_cudnn_rnn(model, self.device)
        self._dtype = self.parameters[0].dtype
        self.channels_last = self.bfloat16 = False
        self._head: Head = "probabilities" if probabilities else "logits"
        self.classes, activations = self._probe(sample[:2])
        weights = sum(parameter.numel() for parameter in self.parameters)
        budget = min(4 * _CHUNK_ACTIVATIONS, max(_CHUNK_ACTIVATIONS, _ACTIVATIONS_PER_WEIGHT * weights))
        budget = budget if sample.is_cpu else _ACTIVATIONS_PER_LARGEST * room(self.device, budget)
        self.chunk_size = max(_SMALLEST_CHUNK, budget // activations)
        """So many inputs at a time run fastest on a CPU, or fit a GPU's memory."""
        self._speed_up(sample[:2], training.precision)
        keep_freed_blocks()

    def __call__(self, x: Tensor) -> Tensor:
        """Float32 logits for inputs in the units of `bounds`."""
        count_passes(forward=len(x))
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16):
            return as_scores(self._outputs(x), self._head)

    def inputs(self, x: Tensor) -> Tensor:
        """What the model itself is given for x."""
        if not x.is_floating_point():
            return x
        layout = torch.channels_last if self.channels_last else torch.preserve_format
        # The copy keeps the data safe from a model that works in place.
        return self._steps(x).to(self._dtype, memory_format=layout, copy=True)

    def chunks(self, x: Tensor) -> list[slice]:
        """Even parts of a batch. On a CPU only images gain from them; a net on a graph would run whole for each."""
        count = -(-len(x) // self.chunk_size) if x.ndim == 4 or not x.is_cpu else 1
        return [slice(len(x) * part // count, len(x) * (part + 1) // count) for part in range(count)]

    def within_memory(self, step: Callable[[], Result], rows: int) -> Result:
        """Take a step on so many rows. If a GPU's memory runs out, chunks are halved for good, and it is taken anew."""
        if self.device.type == "cpu":
            return step()

        def in_chunks_of(size: int) -> Result:
            if size < rows:
                self.chunk_size = size
            return step()

        with full_precision(self.device):
            return halving(in_chunks_of, min(self.chunk_size, rows))

    def train(self) -> None:
        """Switch dropout and batch statistics on, but for frozen batch norms."""
        self.model.train()
        for module in self._frozen_norms:
            module.eval()

    @contextmanager
    def fixed(self) -> Iterator[None]:
        """Within a step: the model as it is audited, in eval mode and with no gradient for its weights."""
        self.model.eval()
        for parameter in self.parameters:
            parameter.requires_grad_(False)
        try:
            yield
        finally:
            for parameter in self.parameters:
                parameter.requires_grad_(True)
            self.train()

    @contextmanager
    def one_layout(self) -> Iterator[None]:
        """Within the block a flattened image gets its gradient with channels last. Mixed layouts are slow on a CPU."""
        modules = self.model.modules() if self.channels_last and self.device.type == "cpu" else ()
        with ExitStack() as hooks:
            for module in modules:
                if isinstance(module, nn.Flatten):
                    hooks.enter_context(module.register_forward_pre_hook(_keep_layout))
            yield

    def predict(self, x: Tensor) -> Tensor:
        """The logits of any number of inputs, in eval mode and full precision."""

        def scores(part: Tensor) -> Tensor:
            # The copy is for a model that writes each answer into the same memory.
            return as_scores(self._outputs(send(part, self.device)), self._head).clone()

        count_passes(forward=len(x))
        self.model.eval()
        with torch.no_grad(), full_precision(self.device):
            return in_parts(scores, x, self.chunk_size)

    def _outputs(self, x: Tensor) -> Tensor:
        with eval_gradients(self._cudnn_rnn and not self.model.training):
            return as_matrix(self.model(self.inputs(x)), len(x))

    def _probe(self, sample: Tensor) -> tuple[int, int]:
        """Learn the model's head. Returns the number of classes, and of activations for one input."""
        sizes = [sample.numel()]

        def note(module: nn.Module, inputs: object, output: object) -> None:
            sizes.append(output.numel() if isinstance(output, Tensor) else 0)

        hooks = [module.register_forward_hook(note) for module in self.model.modules() if not list(module.children())]
        try:
            with torch.no_grad(), full_precision(self.device), HeadWatch() as watch:
                matrix = self._outputs(sample)
        except InputError:
            raise
        except Exception as error:
            raise_if_machine_failed(error)
            raise InputError(
                f"pipeline.model: inputs of shape {tuple(sample.shape[1:])} do not fit the model "
                f"({describe_failure(error)}); give it data of the shape that it was built for, channels first"
            ) from error
        finally:
            for hook in hooks:
                hook.remove()
        if self._head == "logits":
            self._head = watch.head(matrix) or "logits"
        return max(2, matrix.shape[1]), max(1, sum(sizes) // len(sample))

    def _speed_up(self, sample: Tensor, precision: str) -> None:
        convolutional = sample.ndim == 4 and any(isinstance(module, nn.Conv2d) for module in self.model.modules())
        self.channels_last = convolutional
        if convolutional and not self._runs(sample):  # A model that calls view() needs the usual layout.
            self.channels_last = False
        # Features of a table and probabilities near 1 need more than bfloat16's eight bits.
        suits = convolutional and self._head == "logits" and has_bfloat16(self.device)
        self.bfloat16 = precision == "bfloat16" or (precision == "auto" and suits)
        if self.bfloat16 and not self._runs(sample):
            if precision == "bfloat16":
                raise InputError("training.precision: the model does not run in bfloat16; use float32")
            self.bfloat16 = False

    def _runs(self, sample: Tensor) -> bool:
        try:
            with torch.no_grad(), full_precision(self.device):
                self(sample)
        except (RuntimeError, TypeError) as error:
            raise_if_machine_failed(error)
            return False
        return True


def _keep_layout(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    for x in inputs:
        if x.ndim == 4 and x.requires_grad:
            x.register_hook(channels_last)


def _named_by(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns)


def _is_frozen(name: str, norm: nn.Module, patterns: Sequence[str]) -> bool:
    own = list(norm.parameters())
    return not any(parameter.requires_grad for parameter in own) if own else _named_by(name, patterns)


def _trainable(model: nn.Module, freeze: Sequence[str]) -> list[nn.Parameter]:
    """Freeze what the patterns name; what the model has frozen itself stays frozen."""
    names = list(model.state_dict())
    for pattern in freeze:
        if not any(_named_by(name, [pattern]) for name in names):
            modules = dict.fromkeys(name.rpartition(".")[0] or name for name in names)
            raise InputError(
                f"training.freeze: the model has no weights named {pattern!r}; {suggest(pattern, modules)}"
            )
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if _named_by(name, freeze):
            parameter.requires_grad_(False)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise InputError("pipeline.model: has no weights that may change; freeze less of it")
    return parameters
