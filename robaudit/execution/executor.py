"""Runs independent tasks, each on one thread, so that results do not depend on where or how many run at once."""

import sys
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from robaudit.execution.cost import count_elsewhere, count_passes, metered
from robaudit.execution.hashing import record_files
from robaudit.execution.orders import Luggage, Supplier
from robaudit.execution.progress import report_progress
from robaudit.execution.stopping import CutShort, checking, seconds_left
from robaudit.execution.store import Store
from robaudit.execution.workers import Workers
from robaudit.withholding import withholding_alike

Task = TypeVar("Task")
Result = TypeVar("Result")
WARM_UP_SECONDS = 1.0
CLUSTER_SECONDS = 4.0
"""About what it takes to start a cluster and to load torch in it. Less work than that stays in this process."""


class _WorthSharing(BaseException):
    pass


@dataclass(frozen=True)
class Executor:
    workers: Workers = field(default_factory=Workers)
    store: Store = field(default_factory=Store)
    luggage: Callable[[], Luggage | None] = lambda: None

    def map(self, work: Callable[[Task], Result], tasks: Sequence[Task], label: str) -> list[Result]:
        """The results in the tasks' order.

        `work` is a module's function, or a partial of one. A task seeds itself, returns plain data and submits no task.
        """
        results = dict(self.completed(work, tasks, label))
        return [results[position] for position in range(len(tasks))]

    def completed(
        self, work: Callable[[Task], Result], tasks: Sequence[Task], label: str
    ) -> Generator[tuple[int, Result], None, None]:
        """Each task's position and result, as it ends. Closing the iterator stops the rest."""
        report_progress(label, 0, len(tasks))
        with single_threaded(), closing(self._run(work, tasks)) as results:
            for done, result in enumerate(results, start=1):
                report_progress(label, done, len(tasks))
                yield result

    def _run(self, work: Callable[[Task], Result], tasks: Sequence[Task]) -> Generator[tuple[int, Result], None, None]:
        done, start = 0, time.monotonic()

        def give_up_if_long() -> None:
            spent, left = time.monotonic() - start, len(tasks) - done
            if min(self.workers.count, left) > 1 and spent >= max(WARM_UP_SECONDS, CLUSTER_SECONDS * (done + 1) / left):
                raise _WorthSharing

        while done < len(tasks) and not self.workers.scheduler:
            try:
                with metered() as cost, checking(give_up_if_long):
                    result = work(tasks[done])
            except _WorthSharing:
                count_passes(forward=-cost.forward_passes, backward=-cost.backward_passes)  # They were start-up.
                break
            yield done, result
            done += 1
        if done < len(tasks):
            yield from self._share(work, tasks, done)

    def _share(self, work: Callable[[Task], Result], tasks: Sequence[Task], first: int) -> Iterator[tuple[int, Result]]:
        supplier = Supplier(withholding_alike(work), self.store, self.luggage())
        errands = (supplier.order(task, seconds_left()) for task in tasks[first:] if seconds_left() != 0)
        with closing(self.workers.run(errands)) as outcomes:
            missing = len(tasks) - first
            for position, outcome in outcomes:
                if isinstance(outcome.error, CutShort):
                    continue
                if outcome.error:
                    raise outcome.error
                count_elsewhere(outcome.account)
                record_files(outcome.files_read)
                missing -= 1
                yield first + position, outcome.value
        if missing:
            raise CutShort


@contextmanager
def single_threaded() -> Iterator[None]:
    """Hold torch, if it is loaded, to one thread: sums round differently with each number of threads."""
    torch = sys.modules.get("torch")
    threads = torch.get_num_threads() if torch else 1
    if torch:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if torch:
            torch.set_num_threads(threads)


@contextmanager
def torch_as_at_start() -> Iterator[None]:
    """Undo the caller's `no_grad`, `inference_mode` and default type, so that a call gives what the command gives."""
    with ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
        yield
