"""Wrappers that only say how a module is run: on several GPUs, or compiled. The module itself is what is audited."""

from torch import nn

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def unwrapped(model: nn.Module) -> nn.Module:
    """Compiling draws entropy and starts again for each batch size, and neither wrapper can be traced for a proof."""
    while inner := _inner(model):
        model = inner[0]
    model._compiled_call_impl = None  # what `model.compile()` sets
    return model


def _inner(model: nn.Module) -> list[nn.Module]:
    """A hook on the wrapper is part of what it computes."""
    is_wrapper = type(model) in _PARALLEL or type(model).__name__ == "OptimizedModule"  # slow to import
    return list(model.children()) if is_wrapper and not (model._forward_hooks or model._forward_pre_hooks) else []
