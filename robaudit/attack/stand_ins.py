"""Stand-in gradients (BPDA) for the parts of a model that hide theirs. Forward values stay as they are."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robaudit.attack.surrogate import Surrogate, with_slope
from robaudit.threat.region import per_row

_ROUNDINGS = [getattr(owner, name) for owner in (torch, Tensor) for name in ("round", "floor", "ceil", "trunc")]
_ROUNDINGS_IN_PLACE = [Tensor.round_, Tensor.floor_, Tensor.ceil_, Tensor.trunc_]
_SQUASHINGS = [getattr(owner, name) for owner in (torch, Tensor) for name in ("sigmoid", "tanh", "sign")]
_LAYERS = {torch.conv1d, torch.conv2d, torch.conv3d, F.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm}
_GATES = {"mul", "rmul", "where", "masked_fill", "scatter", "threshold"}
_SATURATED = 8.0
"""A sigmoid whose input is typically this large is a step in all but name."""


class _Reached(Exception):
    """Ends a call of the model at its first layer."""


class StandIns(Surrogate):
    def __init__(self, model: Callable[[Tensor], Tensor], scale: float) -> None:
        """`scale` is how far one coordinate of the input typically moves."""
        super().__init__(model)
        self.used: set[str] = set()
        """A sentence for each kind of substitution that was made."""
        self._scale = scale
        self._input = torch.empty(0)
        self._carriers: dict[torch.Size, Tensor] = {}
        """The latest tensor of each shape that had a gradient."""
        self._first_layer: str = "passed"
        self._logits: Tensor | None = None
        self.rules |= dict.fromkeys(_ROUNDINGS, self._round) | dict.fromkeys(_SQUASHINGS, self._squash)
        self.rules |= dict.fromkeys(_ROUNDINGS_IN_PLACE, self._round_in_place)
        self.rules |= dict.fromkeys([F.softmax, torch.softmax, Tensor.softmax], self._remember_logits)

    def __call__(self, x: Tensor, softness: float = 0.0) -> Tensor:
        self._input, self._carriers, self._logits, self._first_layer = x, {x.shape: x}, None, "ahead"
        scores = super().__call__(x, softness)
        if x.requires_grad and not scores.requires_grad:
            scores = self._bridged(scores)
        return self._unsaturated(scores)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            func in _LAYERS
            and args
            and args[0].shape[:1] == self._input.shape[:1]
            and not isinstance(args[0], torch.nn.Parameter)
        ):
            if self._first_layer == "wanted":
                raise _Reached(args[0])
            has_none = self._input.requires_grad and not args[0].requires_grad and not args[1].requires_grad
            if has_none and args[0].any():  # A recurrent cell's blank state has lost no gradient.
                with torch.enable_grad():
                    args = (self._bridged(args[0]), *args[1:])
            self._first_layer = "passed"
        # The model may run under no_grad, but a call that changes its argument there must not be recorded.
        in_place = getattr(func, "__name__", "").endswith("_")
        with torch.set_grad_enabled(torch.is_grad_enabled() or (self._input.requires_grad and not in_place)):
            result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, Tensor) and result.requires_grad:
            if getattr(func, "__name__", "").strip("_") in _GATES and result.shape in self._carriers:
                with torch.enable_grad():
                    result = self._gate(self._carriers[result.shape], result)
            self._carriers[result.shape] = result
        return result

    def _bridged(self, cut: Tensor) -> Tensor:
        """A tensor that has lost its gradient, tied to the input again."""
        alike = [carrier for shape, carrier in self._carriers.items() if shape.numel() == cut.numel()]
        if alike and cut.is_floating_point():
            self.used.add("the gradient is cut inside the model, and passes the gap as the identity (BPDA)")
            carrier = self._carriers.get(cut.shape, alike[0]).reshape(cut.shape)
            return with_slope(carrier.to(cut.dtype), cut.clone(), 1.0)
        x = self._input
        if self._first_layer != "ahead" or x.ndim != 4 or cut.ndim != 4 or cut.shape[2:] != x.shape[2:]:
            return cut
        self.used.add("the model encodes each pixel without a gradient, and the code's mean slope stands in (BPDA)")
        moved = x - x.detach()
        return cut + sum(self._slope_of_code(channel) * moved[:, channel, None] for channel in range(x.shape[1]))

    def _slope_of_code(self, channel: int) -> Tensor:
        """How the first layer's input follows one channel, by a secant wide enough to span a code's steps."""
        x, ends = self._input, []
        self._first_layer = "wanted"
        for way in (1, -1):
            self._input = x.detach().clone()
            self._input[:, channel] = (x.detach()[:, channel] + way * self._scale).clamp(x.min().item(), x.max().item())
            try:
                with self:
                    self.model(self._input)
            except _Reached as reached:
                ends.append(reached.args[0])
        self._input, self._first_layer = x, "ahead"
        return (ends[0] - ends[1]) / (2 * self._scale)

    def _gate(self, z: Tensor, gated: Tensor) -> Tensor:
        """If `gated` keeps the largest values of z and zeroes the rest, give its jump a width, and so a slope."""
        values, kept = z.detach(), gated.detach() != 0
        keeps_some = kept.any() and not kept.all()  # A recurrent cell's first product, with a blank state, keeps none.
        if z is gated or z.ndim < 2 or not keeps_some or not torch.equal(values * kept, gated.detach()):
            return gated
        for rivals in dict.fromkeys([tuple(range(1, z.ndim)), tuple(range(2, z.ndim)) or (1,), (1,)]):
            least = values.masked_fill(~kept, torch.inf).amin(rivals, keepdim=True)
            if (kept | (values <= least) | (values == 0)).all():
                self.used.add("only the largest activations pass, and a soft threshold gives the gradient (BPDA)")
                spread = (values - least.nan_to_num(posinf=0)).abs().mean(rivals, keepdim=True)
                width = (spread * max(self.softness / 2, 0.03)).clamp(min=1e-20)
                rising = ((values - least) / width).sigmoid()
                return with_slope(z, gated.detach(), rising + values * rising * (1 - rising) / width)
        return gated

    def _round(self, func: Any, x: Tensor, **named: Any) -> Any:
        if not x.requires_grad:
            return NotImplemented
        self.used.add("the model rounds, and the gradient passes the rounding as the identity (BPDA)")
        return with_slope(x, func(x.detach(), **named), 1.0)

    def _round_in_place(self, func: Any, x: Tensor, **named: Any) -> Any:
        return x.copy_(self._round(func, x.clone(), **named)) if x.requires_grad else NotImplemented

    def _squash(self, func: Any, x: Tensor, **named: Any) -> Any:
        if named or not x.requires_grad or x.ndim < 2:
            return NotImplemented
        typical = per_row(x.detach().abs().flatten(1).mean(1), x)
        if func.__name__ != "sign" and typical.median() < _SATURATED:
            return NotImplemented
        self.used.add(f"a {func.__name__} acts as a step, and a wider one gives the gradient (BPDA)")
        width = (typical * max(self.softness, 0.1)).clamp(min=1e-20)
        rising = (x.detach() / width).sigmoid()
        return with_slope(x, func(x.detach()), rising * (1 - rising) / width)

    def _remember_logits(self, func: Any, x: Tensor, *args: Any, **named: Any) -> Any:
        self._logits = x
        return NotImplemented

    def _unsaturated(self, scores: Tensor) -> Tensor:
        """The scores before a final softmax, which turns distant classes into exact zeros."""
        logits = self._logits
        if logits is not None and logits.shape == scores.shape:
            if torch.allclose(logits.softmax(1).to(scores), scores.softmax(1), rtol=0, atol=1e-6):
                if (logits.softmax(1) == 0).any():
                    self.used.add(
                        "the output probabilities underflow, and the attack uses the scores before the softmax"
                    )
                return logits.to(scores)
        elif scores.min() >= 0 and ((scores.sum(1) - 1).abs() < 1e-5).all() and scores.shape[1] > 2:
            return scores.clamp(min=torch.finfo(scores.dtype).tiny).log()
        return scores
