"""What reports and pages may say of a failure: nothing of the records, a credential or this machine's folders."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from pydantic import BaseModel

from robaudit.errors import ExplainedError
from robaudit.execution.functions import describe_failure
from robaudit.execution.inputs import parts
from robaudit.own_words import in_own_words
from robaudit.spec.audit import Spec
from robaudit.spec.claim import Claim
from robaudit.spec.data import DataSpec
from robaudit.withholding import quoted_in, tell, without

_CREDENTIALS = re.compile(r"(?<=\w:/)(/?)[^/\s]*@"), re.compile(r"(?<=\w:/)([^\s?]*\?)\S*[^\s:;,.)'\"]")
"""Of an address, which has lost a slash if it was taken for a path."""


def is_public(spec: Spec, claim: Claim) -> bool:
    """Whether the claim reads no record that is not marked `public`."""
    data = (part for part in parts([spec.data, claim]) if isinstance(part, DataSpec))
    return not (spec.predictions or claim.has_private_records()) and all(part.public for part in data)


def texts_of(spec: BaseModel) -> frozenset[str]:
    """Its keys, names and paths, which the report shows anyway."""
    found: set[str] = set()
    for part in parts(spec):
        if isinstance(part, BaseModel | dict):
            found.update(map(str, dict(part)))
        elif isinstance(part, Path):
            found.update((str(part), part.name))
        elif isinstance(part, str):
            found.update((part, part.rpartition(":")[0]))
    return frozenset(found)


def of_claim(spec: Spec, claim: Claim, message: str, quoted: Iterable[str]) -> str:
    """For a claim whose audit failed, and may have read data by then."""
    return _of_no_machine(message if is_public(spec, claim) else in_own_words(without(message, quoted), texts_of(spec)))


def of_run(error: BaseException, overrides: Sequence[str] = ()) -> str:
    """For a run without a report."""
    if not isinstance(error, ExplainedError):
        return _of_no_machine(without(describe_failure(error), quoted_in(error)))
    message = error.published or without(str(error), quoted_in(error))
    for override in overrides:  # Its value may be a token that was refused for being one.
        message = message.replace(f"--set {override}", f"--set {override.partition('=')[0]}")
    return _of_no_machine(message)


def tell_the_rest(whole: str, published: str) -> None:
    if published != _of_no_machine(whole):
        tell(whole)


def _of_no_machine(message: str) -> str:
    for folder, short in ((str(Path.cwd()), ""), (os.environ.get("HOME", ""), "~/")):
        if folder.strip("/"):
            message = re.sub(rf"(?<![\w/]){re.escape(folder)}/", short, message)
    for credential in _CREDENTIALS:
        message = credential.sub(r"\1", message)
    return message
