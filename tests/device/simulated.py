"""A stand-in for a CUDA device. It computes on the CPU, but refuses what CUDA refuses and counts where the host waits.

A tensor is on the device if its storage is marked, so views and parameters follow. Every call of torch from Python
passes through here. What runs inside a backward pass does not, apart from tensor hooks.
"""

import sys
from collections import Counter
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
import torch
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode

import robaudit
from robaudit.pipeline.graph.trace import _Tracer

PACKAGE = str(Path(robaudit.__file__).parent)
HostGenerator = torch.Generator

READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__format__", "equal", "allclose"}
READS |= {"nanmedian"}
SIZED_BY_VALUES = {"nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount", "isin"}
DRAWS = {"rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "normal", "multinomial"}
DRAWS |= {"bernoulli", "normal_", "uniform_", "bernoulli_", "exponential_", "dropout", "dropout2d"}
PRODUCTS = {"linear", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "addmm", "addmm_", "baddbmm", "einsum"}
CONVOLUTIONS = {"conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "convolution_backward"}
RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
ANY_DEVICES = {"_has_compatible_shallow_copy_type", "expand_as", "view_as", "reshape_as", "broadcast_tensors"}
NO_HOST_SCALARS = {"cat", "stack", "index_select", "gather", "scatter", "index_add_", "index_copy_", "lerp", *PRODUCTS}
NO_HOST_SCALARS |= {"searchsorted", "clamp", "clamp_", "addcmul", "addcmul_", "nextafter"}


class Refused(BaseException):
    """What CUDA would refuse. No Exception, so that it cannot be taken for a model's error and survived."""


def _holder(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor if tensor.is_sparse else tensor.untyped_storage()


def _place(tensor):
    return getattr(_holder(tensor), "simulated_device", None)


def _tensors(values, found):
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            _tensors(value, found)
    return found


def _mark(result, device):
    with torch._C.DisableTorchFunction():
        for tensor in _tensors([result], []):
            _holder(tensor).simulated_device = device
    return result


def _named(device):
    """None stands for the host."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else None


class _AnyGenerator(type(HostGenerator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, HostGenerator)


class Generator(HostGenerator, metaclass=_AnyGenerator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.simulated_device = _named(device)
        return generator


class SimulatedCuda(TorchFunctionMode):
    def __init__(self, free, most_rows):
        super().__init__()
        self.free = free
        """The bytes that it reports."""
        self.most_rows = most_rows
        """A float32 linear layer or convolution on more rows than this runs out of memory."""
        self.waits, self.in_tf32 = Counter(), Counter()
        """By the place in robaudit: where the host waited, and where a product was allowed to use TF32."""
        self.calls = self.exhausted = self.widest = self.largest_sent = 0
        self.generators = tuple(Generator(number) for number in range(2))

    def start(self):
        torch.cuda.default_generators = self.generators

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").partition(".")[0]
        if name in ("__get__", "__set__"):
            return self._attribute(func, args)
        if name == "pin_memory":
            if args[0].is_cuda:
                raise Refused("a tensor on the device was to be pinned")
            return args[0].clone()
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, *args, **kwargs)
        with torch._C.DisableTorchFunction():
            tensors = _tensors(kwargs.values(), _tensors(args, []))
            places = [_place(tensor) for tensor in tensors]
        device = next(filter(None, places), None)
        if name in ("tensor", "as_tensor", "new_tensor"):
            return self._make(func, name, args, kwargs, device)
        if kwargs.get("device") is not None and name != "_parse_to" and torch.device(kwargs["device"]).type != "meta":
            device, kwargs, tensors, places = _named(kwargs["device"]), kwargs | {"device": "cpu"}, [], []
        generator = kwargs.get("generator")
        if generator is not None and (getattr(generator, "simulated_device", None) is None) != (device is None):
            raise Refused(f"{name} on {device or 'cpu'} was given a generator of another device")
        if device is None or name in ANY_DEVICES:
            return func(*args, **kwargs)
        self.calls += 1
        self._check(name, args, kwargs, tensors, places, device)
        if name == "__reduce_ex__":
            return _mark, (args[0].detach().clone(), device)
        if name in ("div", "__truediv__") and isinstance(args[1], int | float) and not kwargs and args[1]:
            func, args = Tensor.mul, (args[0], 1 / args[1])  # As CUDA does, at the cost of the last bit.
        if name == "register_hook":
            return func(args[0], self._as_hook(args[1], device))
        with self._drawing(device) if name in DRAWS and generator is None else self._casting():
            result = func(*args, **kwargs)
        if name == "grid_sample" and result.dtype == torch.float64:
            result = result * (1 + 2**-52)  # Another kernel rounds otherwise.
        return result if name == "copy_" else _mark(result, device)

    def _attribute(self, func, args):
        name = getattr(func.__self__, "__name__", "")
        if name not in ("device", "is_cpu", "is_cuda", "grad"):
            return func(*args)
        with torch._C.DisableTorchFunction():
            device = _place(args[0])
            if name == "grad" and len(args) > 1 and args[1] is not None and _place(args[1]) != device:
                raise Refused("a gradient was assigned from another device")
        if device is None:
            return func(*args)
        return _mark(func(*args), device) if name == "grad" else {"device": device, "is_cpu": False}.get(name, True)

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        with torch._C.DisableTorchFunction():
            target = source = _place(tensor)
            like = _place(args[0]) if args and isinstance(args[0], Tensor) else False
        if name in ("cpu", "cuda"):
            args, kwargs = (args[0] if args else name,), {}
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        if device is not None:
            target = _named(device) if like is False else like
        if target != source and not (target and non_blocking):
            self._note(self.waits)
        layout = layout or torch.preserve_format
        moved = tensor.to(dtype=dtype or tensor.dtype, copy=copy or target != source, memory_format=layout)
        if target is None:
            return moved
        self.start()
        self.largest_sent = max(self.largest_sent, 0 if source else moved.numel())
        return _mark(moved, target)

    def _make(self, func, name, args, kwargs, source):
        target = source if kwargs.get("device") is None else _named(kwargs["device"])
        if name != "new_tensor" and isinstance(args[0], Tensor):
            return self._move("to", args[0], target or "cpu", kwargs.get("dtype"), copy=name == "tensor")
        if source or target:
            self._note(self.waits)
        if target is None:
            return func(*args, **kwargs)
        self.start()
        return _mark(func(*args, **kwargs | {"device": "cpu"}).clone(), target)

    def _check(self, name, args, kwargs, tensors, places, device):
        if name in ("numpy", "__array__"):
            raise Refused("a tensor on the device was read as an array without .cpu()")
        if name in ("__getitem__", "__setitem__"):
            self._check_index(args, places[0], device)
        elif name == "copy_":
            if places[0] != places[1] and not (places[0] and kwargs.get("non_blocking")):
                self._note(self.waits)
        elif name not in ("grad", "backward") and len(set(places)) > 1:
            in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
            strays = [tensor for tensor, place in zip(tensors, places, strict=True) if place != device]
            if any(stray.ndim for stray in strays) or name in NO_HOST_SCALARS or (in_place and not places[0]):
                raise Refused(f"{name} was given tensors on {[str(place or 'cpu') for place in places]}")
        repeats = name == "repeat_interleave" and (len(args) == 1 or len(tensors) > 1) and "output_size" not in kwargs
        if name in READS or name in SIZED_BY_VALUES or repeats:
            self._note(self.waits)
        if name in RECURRENT and torch.backends.cudnn.enabled and not args[-3] and args[0].requires_grad:
            raise Refused("cudnn RNN backward can only be called in training mode")
        if name in PRODUCTS or name in CONVOLUTIONS:
            self._check_product(name, tensors[0])

    def _check_index(self, args, own, device):
        parts = args[1] if isinstance(args[1], tuple) else (args[1],)
        with torch._C.DisableTorchFunction():
            indices = [(part, _place(part)) for part in parts if isinstance(part, Tensor)]
            value = args[2] if len(args) > 2 and isinstance(args[2], Tensor) else None
            crosses = value is not None and value.ndim and _place(value) != own
        listed = any(isinstance(part, list) or type(part).__name__ == "ndarray" for part in parts)
        if not own and any(place and index.ndim for index, place in indices):
            raise Refused("a tensor on the host was indexed from the device")
        if crosses and (listed or any(index.ndim for index, _ in indices)):
            raise Refused("values from another device were assigned through an index")
        fills = len(args) > 2 and value is None and len(indices) == 1
        masks = not fills and any(index.dtype == torch.bool for index, _ in indices)
        # A number is copied to the device first, unless one mask makes it a masked_fill.
        masked_fill = fills and indices[0][0].dtype == torch.bool
        number = len(args) > 2 and value is None and any(index.ndim for index, _ in indices) and not masked_fill
        if (
            crosses
            or listed
            or masks
            or number
            or any((place == device) != bool(index.ndim) for index, place in indices)
        ):
            self._note(self.waits)

    def _check_product(self, name, x):
        if not x.is_floating_point():
            raise Refused(f"{name} has no kernel for {x.dtype}")
        if x.dtype != torch.float32:
            return
        setting = torch.backends.cuda.matmul if name in PRODUCTS else torch.backends.cudnn.conv
        if setting.fp32_precision == "tf32":
            self._note(self.in_tf32)
        if name in ("linear", "conv2d"):
            if len(x) > self.most_rows:
                self.exhausted += 1
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
            self.widest = max(self.widest, len(x))

    def _note(self, counter):
        frame = sys._getframe()
        while frame and (not frame.f_code.co_filename.startswith(PACKAGE) or "__torch_" in frame.f_code.co_name):
            frame = frame.f_back
        counter[f"{frame.f_code.co_filename[len(PACKAGE) + 1 :]}:{frame.f_lineno}" if frame else "elsewhere"] += 1

    def _as_hook(self, hook, device):
        def on_device(gradient):
            with self:
                return hook(_mark(gradient, device))

        return on_device

    def _casting(self):
        return torch.autocast("cpu", torch.bfloat16) if torch.is_autocast_enabled("cuda") else nullcontext()

    @contextmanager
    def _drawing(self, device):
        """From the device's own generator, which leaves the host's as it is."""
        host, own = torch.default_generator, self.generators[device.index]
        state = host.get_state()
        host.set_state(own.get_state())
        try:
            yield
        finally:
            own.set_state(host.get_state())
            host.set_state(state)


@contextmanager
def simulated_cuda(free=16 << 30, most_rows=float("inf")):
    """Within the block torch has the devices cuda:0 and cuda:1."""
    cuda, record, wrap = SimulatedCuda(free, most_rows), _Tracer._record, Tensor._make_wrapper_subclass

    def record_here(*args):
        with cuda:  # A dispatch mode runs beneath the call that has taken this one off the stack.
            return record(*args)

    def wrap_here(*args, device, **kwargs):
        return _mark(wrap(*args, **kwargs), _named(device))

    answers = {
        "is_available": True,
        "is_initialized": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 2,
        "current_device": 0,
        "get_device_capability": (8, 0),
        "memory_reserved": 0,
        "memory_allocated": 0,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, answer in answers.items():
            patch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        patch.setattr(torch.cuda, "mem_get_info", lambda _: (cuda.free, cuda.free))
        patch.setattr(torch.cuda, "_lazy_init", cuda.start)
        patch.setattr(torch.cuda, "default_generators", ())
        patch.setattr(torch, "Generator", Generator)
        patch.setattr(_Tracer, "_record", record_here)
        patch.setattr(Tensor, "_make_wrapper_subclass", staticmethod(wrap_here), raising=False)
        with cuda:
            yield cuda
