"""The two ways in which an audit stops without a verdict."""

from collections.abc import Iterable
from typing import Self


class ExplainedError(Exception):
    """One whose message is written for the user."""

    published: str | None = None
    """What pages say instead, where data may have been read."""
    quoted: frozenset[str] = frozenset()
    """The parts of the message that come from the data, and so stay out of reports and pages."""

    def quoting(self, texts: Iterable[str]) -> Self:
        self.quoted = self.quoted.union(texts)
        return self


class InputError(ExplainedError):
    """A bad spec, data file, model file or command line (exit 2). The message gives place, cause and fix."""


class AuditError(ExplainedError):
    """The audit itself failed (exit 4), so nothing that it found may be trusted."""


class TransportError(AuditError):
    """An endpoint gave no answer. That says nothing of the model."""


def first_line(error: BaseException) -> str:
    """Of a library's exception, to quote in a message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]


def install_command(extra: str) -> str:
    """By path, since robaudit is not on PyPI."""
    return f"pip install '.[{extra}]' in robaudit's checkout"
