"""The main loop of a worker process: `python -m robaudit.execution.worker PIPE FOLDER`."""

import itertools
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from robaudit.errors import AuditError, ExplainedError
from robaudit.execution.cost import accounted
from robaudit.execution.functions import describe_failure
from robaudit.execution.hashing import current_hash, recording_files
from robaudit.execution.link import ask, dumps, here, link, loads, tell
from robaudit.execution.orders import CHUNK_BYTES, Luggage, Order, Outcome
from robaudit.execution.orphans import die_with
from robaudit.execution.stopping import CutShort, time_limit
from robaudit.execution.streams import ignore_output_errors
from robaudit.execution.user_code import watching_user_code
from robaudit.withholding import quoted_in

log = logging.getLogger("robaudit.worker")


class Worker:
    """Keeps the last function, with the model that it loaded, and the files that it needed."""

    def __init__(self, folder: str) -> None:
        self._folder, self._path = str(Path(folder).resolve()), list(sys.path)
        self._files: dict[str, str] = {}
        self._loaded: tuple[str, Callable[[Any], Any], dict[str, str]] | None = None
        self._scope = ExitStack()

    def carry_out(self, order: Order) -> Outcome:
        try:
            if order.luggage:
                self._unpack(order.luggage)
            with time_limit(order.seconds):
                work, files_read = self._load(order.work)
                task = loads(order.task)
                with accounted() as account:
                    value = work(task)
            return Outcome(value, None, account, files_read)
        except (ExplainedError, CutShort, KeyboardInterrupt) as error:
            return Outcome(error=error.quoting(quoted_in(error)) if isinstance(error, ExplainedError) else error)
        except BaseException as error:
            log.debug("a task failed", exc_info=True)
            return Outcome(error=AuditError(describe_failure(error)).quoting(quoted_in(error)))

    def _load(self, digest: str) -> tuple[Callable[[Any], Any], dict[str, str]]:
        if not self._loaded or self._loaded[0] != digest:
            self._loaded = None
            self._scope.close()
            files_read = self._scope.enter_context(recording_files())
            self._scope.enter_context(watching_user_code())
            self._loaded = digest, loads(b"".join(_chunks("work"))), files_read
        return self._loaded[1:]

    def _unpack(self, luggage: Luggage) -> None:
        link.mirror = self._folder
        if luggage.files != self._files:
            self._loaded = None
            self._scope.close()
        for path, _ in self._files.items() - luggage.files.items():
            del self._files[path]
            Path(here(path)).unlink()
        for path, digest in luggage.files.items() - self._files.items():
            copy = Path(here(path))
            copy.parent.mkdir(parents=True, exist_ok=True)
            with copy.open("wb") as file:
                file.writelines(_chunks("file", digest))
            if current_hash(copy) != digest:
                raise AuditError(f"{path} changed during the audit; run it again")
            self._files[path] = digest
        Path(here(luggage.cwd)).mkdir(parents=True, exist_ok=True)
        os.chdir(here(luggage.cwd))
        if not self._loaded:
            sys.path[:] = [*map(here, luggage.import_roots), *self._path]


def _chunks(*request: str) -> Iterator[bytes]:
    for start in itertools.count(0, CHUNK_BYTES):
        yield (chunk := ask(*request, start))
        if len(chunk) < CHUNK_BYTES:
            return


def main() -> None:
    die_with(os.getppid())
    if os.environ.get("ROBAUDIT_DEBUG"):
        logging.basicConfig()
        logging.getLogger("robaudit").setLevel(logging.DEBUG)
    ignore_output_errors()
    link.pipe, worker = Connection(int(sys.argv[1])), Worker(sys.argv[2])
    with suppress(EOFError, ConnectionError):
        while True:
            outcome = worker.carry_out(link.pipe.recv())
            sys.stdout.flush()  # The process ends by being killed.
            tell("done", dumps(outcome))


if __name__ == "__main__":
    main()
