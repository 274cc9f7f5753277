"""Keeps what records hold out of messages.

What is written down of a failure is cut to robaudit's own words, unless the data is public. No exception of a model
or a library is quoted in it, nor in a diagnostic. Where a claim is about private records, the terminal is told no more.
"""

import logging
import re
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

from robaudit.errors import AuditError, ExplainedError, first_line
from robaudit.own_words import WITHHELD, in_own_words

Task = TypeVar("Task")
Result = TypeVar("Result")
_READERS = Path(__file__).parent / "data"
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Scope:
    private: bool
    public: bool
    known: Collection[str]
    quoted: set[str] = field(default_factory=set)


_scope: ContextVar[_Scope | None] = ContextVar("scope", default=None)


@contextmanager
def withholding(private: bool = True, *, public: bool = False, known: Collection[str] = ()) -> Iterator[None]:
    """Errors leave the block with a list of what they quote; if the records are `private`, without it.

    `known` are the spec's texts.
    """
    outer = _scope.get()
    scope = _Scope(private, public, known)
    token = _scope.set(scope)
    try:
        yield
    except Exception as error:
        if private:
            log.debug("an error on private records", exc_info=True)
            raise _without_records(error, known) from None
        if isinstance(error, ExplainedError):
            error.quoting(scope.quoted | quoted_in(error))
            if outer and outer.private:
                error.__cause__ = error.__context__ = None
        raise
    finally:
        _scope.reset(token)


before_records = partial(withholding, False, public=True)
"""For work that sees no record, such as loading a model. The terminal is told all of its errors."""


def of_record(quoted: object) -> str:
    """For what a message quotes of a record. That is withheld even if it reads like our own words or a count."""
    if scope := _scope.get():
        if scope.private:
            return WITHHELD
        scope.quoted.add(str(quoted))
    return str(quoted)


def quoted_in(error: BaseException | None) -> set[str]:
    """What the message of this error, or one that tells of it, may hold of the data."""
    return _foreign_texts(error).union(*(link.quoted for link in _chain(error) if isinstance(link, ExplainedError)))


def for_report(message: str) -> str:
    """A note on the exception that is being handled, as evidence may hold it. The terminal gets the whole."""
    scope, error = _scope.get(), sys.exception()
    if not scope or scope.public or not error:
        return message
    kept = without(message, scope.quoted | quoted_in(error))
    if kept != message and not scope.private:
        tell(message)
    return kept


def tell(message: str) -> None:
    log.warning("%s", message if message.isprintable() else message.encode("unicode_escape").decode())


def withholding_alike(work: Callable[[Task], Result]) -> Callable[[Task], Result]:
    """For another process, which is to withhold if this one does."""
    scope = _scope.get() or _Scope(False, True, ())
    return partial(_withheld, scope.private, scope.public, scope.known, work)


def _withheld(
    private: bool, public: bool, known: Collection[str], work: Callable[[Task], Result], task: Task
) -> Result:
    with withholding(private, public=public, known=known):
        return work(task)


def _without_records(error: Exception, known: Collection[str]) -> Exception:
    if not isinstance(error, ExplainedError):
        return AuditError(f"{type(error).__name__}: {WITHHELD}")
    message = without(str(error), _foreign_texts(error))
    frames = (frame for link in _chain(error) for frame, _ in traceback.walk_tb(link.__traceback__))
    if any(Path(frame.f_code.co_filename).is_relative_to(_READERS) for frame in frames):  # Only they see single cells.
        message = in_own_words(message, known)
    error.args = (message,)
    return error


def without(message: str, quoted: Iterable[str]) -> str:
    for text in sorted((text for text in quoted if text and text in message), key=len, reverse=True):
        place = r"(?<!row )(?<!line )" * text.isdecimal()
        pattern = rf"{re.escape(WITHHELD)}|(?<![\w/.-]){place}{re.escape(text)}(?![\w/])"
        message = re.sub(pattern, WITHHELD, message)
    return message


def _foreign_texts(error: BaseException | None) -> set[str]:
    foreign = [link for link in _chain(error) if not type(link).__module__.startswith("robaudit.")]
    texts = [str(link).strip() for link in foreign if str(link).strip()]
    return {*texts, *(text.partition("\n")[0] for text in texts), *(first_line(Exception(text)) for text in texts)}


def _chain(error: BaseException | None) -> list[BaseException]:
    links: list[BaseException] = []
    while error is not None and error not in links:
        links.append(error)
        error = error.__cause__ or error.__context__
    return links
