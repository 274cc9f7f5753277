"""Where CPU time goes, by sampling the stack."""

import signal
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_stack

MODEL = "model"
_PASSES = {"Module._call_impl", "Replica.__call__", "_engine_run_backward"}
"""A call of a torch module, one of the attack's copy of it, and a backward pass."""


@contextmanager
def sampled() -> Iterator[Counter]:
    """Seconds in `MODEL`, and outside it for each innermost function of robaudit."""
    seconds, last = Counter(), time.process_time()

    def note(_, frame) -> None:
        # A signal waits for a long native call to return, so a sample stands for all the time since the one before.
        nonlocal last
        codes = [each.f_code for each, _ in walk_stack(frame)]
        own = (
            f"{code.co_filename.rpartition('/')[2]}:{code.co_name}"
            for code in codes
            if "/robaudit/" in code.co_filename
        )
        now = time.process_time()
        seconds[MODEL if any(code.co_qualname in _PASSES for code in codes) else next(own, "")] += now - last
        last = now

    signal.signal(signal.SIGPROF, note)
    signal.setitimer(signal.ITIMER_PROF, 0.005, 0.005)
    try:
        yield seconds
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
