"""The output folder. It keeps a list of what robaudit wrote there, and replaces or deletes nothing else."""

import fcntl
import hashlib
import itertools
import json
import logging
import os
import re
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from robaudit.errors import AuditError, InputError
from robaudit.execution.files import write_atomically

_LIST = ".robaudit.json"
_LOCK_TRIES = 20
REPORT = "report.json"
LEADERBOARDS = ("leaderboard.csv", "leaderboard.md", "leaderboard.html")


def safe_name(name: str) -> str:
    """A file name that stays inside its folder, whatever the text."""
    return re.sub(r"[^\w-]+", "_", name, flags=re.ASCII)[:80].strip("-") or "_"


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()  # A model's code may change the working directory.
        self._written: dict[str, str] = {}
        """The hash of each file; or two, where a run ended while it replaced the file."""
        self._damaged = False
        self._current: set[str] = set()
        self._members: list[str] = []
        if os.path.lexists(path / _LIST):
            try:
                listed = json.loads((path / _LIST).read_bytes())
                self._written = {name: str(digest) for name, digest in listed["written_by_robaudit"].items()}
                self._members = [safe_name(name) for name in listed.get("models", ())]
            except (OSError, ValueError, KeyError, TypeError, AttributeError):
                self._damaged = True  # That is told only once the earlier report is out of the way.

    @property
    def has_report(self) -> bool:
        return REPORT in self._current

    def has_written(self, name: str) -> bool:
        return name in self._written

    def members(self) -> list[Path]:
        """The models' folders, if a zoo has been audited here."""
        return [path for name in self._members if (path := self.path / name).is_dir() and not path.is_symlink()]

    def set_members(self, names: list[str]) -> None:
        self._members = names
        self.prepare()

    def retire_report(self) -> None:
        """Move an earlier report aside, before anything can fail, so that a crash never leaves a stale pass."""
        report = self.path / REPORT
        if not os.path.lexists(report):
            return
        if REPORT not in self._written and not _reads_as_report(report):
            raise InputError(f"{report}: was not written by robaudit; move it, or choose another --out")
        name = next(filter(self._may_write, (f"{stem}.json" for stem in numbered("report.previous"))))
        self._written[name] = self._written.get(REPORT, "")
        with self._writing(InputError):
            report.replace(self.path / name)  # First, since it works on a full disk too.
            self._save_list()

    def prepare(self) -> None:
        """Fail now, not after hours of work, if the folder cannot be written."""
        with self._writing(InputError):
            self._save_list()

    def reserve(self, *names: str) -> None:
        for name in names:
            if not self._may_write(name):
                raise InputError(f"{self.path / name}: was not written by robaudit; move it, or choose another --out")

    def write_files(self, files: dict[str, bytes]) -> None:
        """Write files whose names are fixed."""
        self.reserve(*files)
        for name, content in files.items():
            self._write(name, content)

    def write_evidence(self, claim: str, files: dict[str, bytes]) -> dict[str, str]:
        """Write a claim's files to a folder in which they replace nobody's. Returns their paths by name."""
        taken = {name.partition("/")[0].lower() for name in self._current}
        folder = next(
            folder
            for folder in numbered(safe_name(claim))
            if folder.lower() not in taken and all(self._may_write(f"{folder}/{name}") for name in files)
        )
        for name, content in files.items():
            self._write(f"{folder}/{name}", content)
        return {Path(name).stem: f"{folder}/{name}" for name in files}

    def write_report(self, content: bytes, inputs: Collection[str]) -> None:
        """Write the report, and remove the evidence of earlier runs, unless this run read it."""
        for name in [name for name in self._written if "/" in name and name not in self._current]:
            file = self.path / name
            if self._is_ours(name) and str(file.resolve()) not in inputs:
                del self._written[name]
                with suppress(OSError):  # The folder stays if anything else is in it.
                    file.unlink()
                    file.parent.rmdir()
        self._write(REPORT, content)

    def _write(self, name: str, content: bytes) -> None:
        digest = hashlib.sha256(content).hexdigest()
        with self._writing(AuditError):
            self._written[name] = f"{digest} {self._digest(name) or ''}".strip()
            self._save_list()
            write_atomically(self.path / name, content)
        self._current.add(name)

    def _may_write(self, name: str) -> bool:
        file = self.path / name
        if file.parent != self.path and (file.parent.is_symlink() or file.parent.is_file()):
            return False
        return not os.path.lexists(file) or self._is_ours(name)

    def _is_ours(self, name: str) -> bool:
        return self._digest(name) in self._written.get(name, "").split()

    def _digest(self, name: str) -> str | None:
        file = self.path / name
        plain = file.is_file() and file.resolve() == self.path.resolve() / name and not Path(name).is_absolute()
        return hashlib.sha256(file.read_bytes()).hexdigest() if plain else None

    def _save_list(self) -> None:
        if self._damaged:
            raise InputError(f"{self.path / _LIST}: is damaged or not robaudit's; delete it, or choose another --out")
        listed = {"written_by_robaudit": self._written} | ({"models": self._members} if self._members else {})
        write_atomically(self.path / _LIST, json.dumps(listed, indent=1).encode())

    @contextmanager
    def _writing(self, failure: type[Exception]) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            advice = "mend that and run again, or choose another --out"
            raise failure(f"{self.path}: cannot be written ({error.strerror}); {advice}") from None


@contextmanager
def locked(path: Path) -> Iterator[OutputFolder]:
    """The folder, for this run alone. The system drops the lock with the process, however that ends."""
    with ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            handle = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise InputError(f"{path}: cannot be written ({error.strerror}); choose another --out") from None
        stack.callback(os.close, handle)
        try:
            _lock(handle)
        except BlockingIOError:
            raise InputError(f"{path}: another run is writing here; wait for it, or choose another --out") from None
        except OSError:  # as on NFS, which locks only what is open for writing
            logging.getLogger(__name__).warning("%s cannot be locked, so give each run a folder of its own", path)
        yield OutputFolder(path)


def _lock(handle: int) -> None:
    """A run that has just been killed holds its lock until its memory is given back."""
    for _ in range(_LOCK_TRIES):
        with suppress(BlockingIOError):
            return fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.05)
    raise BlockingIOError


def holds_results(path: Path) -> bool:
    return any(os.path.lexists(path / name) for name in (REPORT, _LIST))


def numbered(stem: str) -> Iterator[str]:
    return itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))


def _reads_as_report(path: Path) -> bool:
    """A report that was copied here without the list is still a stale report."""
    try:
        return "robaudit" in json.loads(path.read_bytes())["versions"]
    except (OSError, ValueError, KeyError, TypeError):
        return False
