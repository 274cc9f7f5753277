"""The Python functions that a spec names. A spec is trusted as a Makefile is."""

import importlib
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from robaudit.errors import InputError
from robaudit.execution.hashing import hash_file, hash_values
from robaudit.execution.user_code import enter_folder, sources
from robaudit.spec.base import suggest
from robaudit.withholding import of_record

_OUT_OF_MEMORY = re.compile(r"MemoryError|(out of|allocate|not enough) memory")
"""A cause that may be told even where the message is withheld."""


def load_function(reference: str) -> Callable[..., Any]:
    """The function of `file.py:name` or `package.module:name`. The file may import the modules beside it."""
    source, _, name = reference.rpartition(":")
    try:
        module = _run_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{source}: importing it failed with {describe_failure(error)}; mend that") from error
    function = getattr(module, name, None)
    if not callable(function):
        names = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise InputError(f"{source}: has no function {name!r}; {suggest(name, names) if names else 'define it'}")
    return function


def hash_function(reference: str) -> str:
    """A hash of the function's file and of the local modules that it imports, for the key of a stored result."""
    return hash_values(reference.rpartition(":")[2], sorted(map(hash_file, sources(reference).files)))


def describe_failure(error: BaseException) -> str:
    """One line on an exception in a user's code, with the innermost place outside installed libraries."""
    not_the_user_s = ("<", str(Path(__file__).parent.parent), sysconfig.get_path("stdlib"))
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if "site-packages" not in frame.filename and not frame.filename.startswith(not_the_user_s)
    ]
    place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    message = str(error).strip().partition("\n")[0]
    known = " (the memory ran out)" if _OUT_OF_MEMORY.search(f"{type(error).__name__} {message}") else ""
    return f"{type(error).__name__}{place}: {of_record(message)}{known}"


def _run_file(path: Path) -> ModuleType:
    name = "robaudit_user_" + hash_values(path, hash_file(path))[-16:]
    enter_folder(path.parent)
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module
