"""Audit claims about ML models: attack them, prove them, and report exactly what holds."""

import importlib
from typing import TYPE_CHECKING, Any

from robaudit.errors import AuditError, InputError
from robaudit.version import __version__

if TYPE_CHECKING:
    from robaudit.api.diff import diff
    from robaudit.api.init import init
    from robaudit.api.render import render
    from robaudit.api.run import run
    from robaudit.api.run_zoo import run_zoo
    from robaudit.api.share import share
    from robaudit.api.train import train
    from robaudit.api.validate import validate
    from robaudit.api.verify import verify
    from robaudit.result.report import Report

__all__ = [
    "AuditError",
    "InputError",
    "Report",
    "__version__",
    "diff",
    "init",
    "render",
    "run",
    "run_zoo",
    "share",
    "train",
    "validate",
    "verify",
]

# Imported on first use, so that `robaudit --help` starts at once.
_LAZY = {name: f"robaudit.api.{name}" for name in __all__ if name.islower() and name != "__version__"}
_LAZY["Report"] = "robaudit.result.report"


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'robaudit' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
