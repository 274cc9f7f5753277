"""Cuts a message down to robaudit's own words, so that what nobody thought of marking as private is left out too."""

import errno
import importlib.machinery
import os
import re
import signal
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path
from types import CodeType

WITHHELD = "[withheld: the records are not `public`]"
_NO_RECORDS = re.compile(
    r"""
    \b(?:row|line|code|HTTP|model|point|epoch|classes\ 0\ to)\ \d[\d,]*\b(?!\.\d)  # places
    | \bshape\ \([\d, ]*\)
    | (?<![\w.,-])\d[\d,]*(?=\ (?:such\ )?[a-z]{3,}s\b)  # counts
    | \b[A-Z][A-Za-z]*(?:Error|Exception|Exit)\b(?:\ at\ .+?\.py:\d+)?
    """,
    re.VERBOSE,
)
_LEFT_OVER = re.compile(r"[^\W_](?:[^\0]*[^\W_])?")


def in_own_words(message: str, known: Collection[str]) -> str:
    """What stays are the texts in robaudit's source and those in `known`, and places, shapes and counts."""
    rest = list(message)
    spans = [found.span() for found in _NO_RECORDS.finditer(message)]
    for text in (text for text in (*_phrases(), *known) if text and text in message):
        start, end = (r"(?<![\w.-])" * text[0].isalnum(), r"(?![\w-]|\.\w)" * text[-1].isalnum())
        spans += [found.span() for found in re.finditer(start + re.escape(text) + end, message)]
    for first, last in spans:
        rest[first:last] = "\0" * (last - first)
    for found in reversed(list(_LEFT_OVER.finditer("".join(rest)))):
        message = message[: found.start()] + WITHHELD + message[found.end() :]
    return message


@cache
def _phrases() -> frozenset[str]:
    """From the compiled modules, which is quick and imports none."""
    files = Path(__file__).parent.rglob("*.py")
    codes = (importlib.machinery.SourceFileLoader(file.stem, str(file)).get_code(file.stem) for file in files)
    system = [*map(os.strerror, errno.errorcode), *map(signal.strsignal, signal.Signals)]
    # A full stop or a capital may have been put on or taken off since.
    texts = {text.strip(" .") for text in _texts((*codes, *system)) if re.search("[A-Za-z]", text)}
    return frozenset(texts | {text[0].upper() + text[1:] for text in texts})


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, CodeType | tuple | frozenset):
        for item in value.co_consts if isinstance(value, CodeType) else value:
            yield from _texts(item)
