"""The command runs in a child process, and only a code that it came to by itself is passed on.

A model runs in that process, where `os._exit(0)` or a native `exit(0)` ends everything with the code of a pass.
"""

import mmap
import os
import resource
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

from robaudit.execution.orphans import die_with

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
"""A cancelled CI job or a closed terminal ends a run as Ctrl-C does: finished claims are written, private copies go."""
_ECHO_SECONDS = 1.0
_UNFINISHED = 255


def supervised(command: Callable[[], object], on_early_exit: Callable[[int], int]) -> None:
    """`command` ends by SystemExit. If its process exits in another way, `on_early_exit` gives the code for that."""
    told, parent = mmap.mmap(-1, 1), os.getpid()  # Both processes see this byte.
    told[0] = _UNFINISHED
    stops = [stop for stop in _STOPS if signal.getsignal(stop) != signal.SIG_IGN]  # nohup has a say
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, there is no status to wait for.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, stops)
    child = os.fork()
    handler = partial(_pass_on, child) if child else _interrupter()
    for stop in stops:
        signal.signal(stop, handler)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if child:
        _end_like(child, told, on_early_exit)
    die_with(parent)
    try:
        command()
    except SystemExit as end:
        if os.getppid() == parent and isinstance(end.code, int):  # not in a process that a model forked
            told[0] = end.code
        raise


def _pass_on(child: int, number: int, _: object) -> None:
    with suppress(ProcessLookupError):
        os.kill(child, number)


def _interrupter() -> Callable[[int, object], None]:
    """A signal to the whole group arrives twice, once through the parent, and the echo must not spoil the tidying."""
    last = -_ECHO_SECONDS

    def interrupt(*_: object) -> None:
        nonlocal last
        if time.monotonic() - last >= _ECHO_SECONDS:
            last = time.monotonic()
            raise KeyboardInterrupt

    return interrupt


def _end_like(child: int, told: mmap.mmap, on_early_exit: Callable[[int], int]) -> NoReturn:
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    for stop in _STOPS:
        signal.signal(stop, signal.SIG_IGN)
    if told[0] != _UNFINISHED:  # Whatever a thread or an exit handler did afterwards.
        os._exit(told[0])
    if code >= 0:
        os._exit(on_early_exit(code))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The child's core dump is the one to keep.
    if -code != signal.SIGKILL:
        signal.signal(-code, signal.SIG_DFL)
    signal.raise_signal(-code)
    os._exit(128 - code)  # A container's first process does not die of its own signals.
