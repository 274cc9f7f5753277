"""Requests with a time limit, a rate limit and bounded retries. A failure is an exception, and never an answer."""

import ipaddress
import json
import os
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar
from urllib.parse import urlsplit

from pydantic_core import to_json

from robaudit.errors import InputError, TransportError
from robaudit.execution.cost import do_not_keep
from robaudit.execution.stopping import checkpoint
from robaudit.pipeline.extras import need
from robaudit.spec.endpoint import EndpointSpec
from robaudit.withholding import of_record

T = TypeVar("T")
FIRST_WAIT, LONGEST_WAIT = 0.5, 30.0
LONGEST_RETRY_AFTER = 300.0
MAX_ANSWER_BYTES = 256 * 2**20
_ADVICE = {
    401: "name the variable that holds a token in endpoint.token_env, and check the token",
    403: "check that the token in endpoint.token_env may use this model",
    404: "check the address and the model's name",
    413: "lower endpoint.batch",
    501: "check the address; KServe's own server takes none with /versions/",
}
_JSON_LENGTH = "Inference-Header-Content-Length"


@dataclass(frozen=True)
class Message:
    document: Any
    tail: bytes = b""
    """Tensors that follow the JSON as bytes."""


class _Failure(Exception):
    def __init__(self, cause: str, status: int = 0, wait: float = 0.0) -> None:
        super().__init__(cause)
        self.status, self.wait = status, wait

    @property
    def is_refusal(self) -> bool:
        return self.status == 501 or (0 < self.status < 500 and self.status not in (408, 425, 429))


class Client:
    def __init__(self, url: str, settings: EndpointSpec) -> None:
        self._httpx = need("httpx", "http", "pipeline.model.url:")
        self._url, self._settings = url, settings
        self._token = _token(settings.token_env)
        # No redirect is followed, since the inputs and the token would go with it.
        self._client = self._httpx.Client(
            headers={"Authorization": f"Bearer {self._token}"} if self._token else {},
            timeout=settings.timeout,
            trust_env=not _is_loopback(url),
        )
        weakref.finalize(self, self._client.close)
        self._next_start = 0.0
        self.has_worked = False
        """Until then a refusal is a mistake in the spec; afterwards it may be a server that is starting again."""

    def request(
        self, url: str, body: Message | None, read: Callable[[Message], T], *, optional: bool = False
    ) -> T | None:
        """GET if there is no body. `read` makes sense of the answer. None if an optional request is refused."""
        content, headers = _framed(body) if body else (None, {})
        for attempt in range(self._settings.retries + 1):
            try:
                return self._attempt(url, content, headers, read)
            except _Failure as failure:
                cause, asked = self._without_token(str(failure)), failure.wait
                if not self.has_worked and failure.is_refusal:
                    if optional:
                        return None
                    advice = _ADVICE.get(failure.status, "check the address, the data's shape and the `endpoint` keys")
                    raise InputError(f"pipeline.model.url: {url} answers {cause}; {advice}") from None
            if asked > LONGEST_RETRY_AFTER:
                cause += f", with a wait of {asked:,.0f} s"
                break
            self._next_start = max(self._next_start, time.monotonic() + asked)
            if attempt < self._settings.retries:
                _sleep(min(FIRST_WAIT * 2**attempt, LONGEST_WAIT))
        do_not_keep()
        raise TransportError(
            f"{self._url} gave no answer in {attempt + 1} tries (the last: {cause}); check the server, "
            "and go on with --resume"
        )

    def _attempt(self, url: str, content: bytes | None, headers: dict[str, str], read: Callable[[Message], T]) -> T:
        _sleep(self._next_start - time.monotonic())
        rate = self._settings.requests_per_second
        self._next_start = time.monotonic() + (1 / rate if rate else 0)
        try:
            with self._client.stream("POST" if content else "GET", url, content=content, headers=headers) as response:
                answer = self._body(response)
        except self._httpx.HTTPError as error:
            raise _Failure(f"{type(error).__name__}: {error}") from None
        if (status := response.status_code) != 200:
            said = " ".join(answer[:10_000].decode(errors="replace").split())
            wait = _retry_after(response.headers.get("Retry-After"))
            raise _Failure(f"HTTP {status} {self._quoted(said)}".strip(), status, wait)
        try:
            length = int(response.headers.get(_JSON_LENGTH, len(answer)))
            return read(Message(json.loads(answer[:length]), answer[length:]))
        except InputError as error:
            raise InputError(self._without_token(str(error))) from None
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise _Failure(f"with something else than the protocol's answer ({self._quoted(error)})", status) from None

    def _body(self, response: Any) -> bytes:
        """httpx's own timeout starts again with each byte."""
        body, deadline = bytearray(), time.monotonic() + self._settings.timeout
        for chunk in response.iter_bytes():
            body += chunk
            if len(body) > MAX_ANSWER_BYTES or time.monotonic() > deadline:
                raise _Failure(f"the answer took too long, or passed {MAX_ANSWER_BYTES >> 20} MiB")
        return bytes(body)

    def _quoted(self, said: object) -> str:
        return of_record(self._without_token(str(said))[:300])

    def _without_token(self, text: str) -> str:
        """A server may quote the request's headers in its complaint."""
        for spelling in (self._token, json.dumps(self._token)[1:-1].replace("/", "\\/")) if self._token else ():
            text = text.replace(spelling, "[token]")
        return text


def _framed(body: Message) -> tuple[bytes, dict[str, str]]:
    text = to_json(body.document)  # Many times faster on numbers than the standard library.
    if not body.tail:
        return text, {"Content-Type": "application/json"}
    return text + body.tail, {"Content-Type": "application/octet-stream", _JSON_LENGTH: str(len(text))}


def _token(variable: str | None) -> str:
    token = os.environ.get(variable, "").strip() if variable else ""
    if variable and not (token and token.isascii() and token.isprintable()):
        raise InputError("pipeline.model.endpoint.token_env: that variable is not set to a token of one line; set it")
    return token


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _retry_after(header: str | None) -> float:
    """Seconds, or a date."""
    with suppress(ValueError):
        return max(0.0, float(header or 0))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(header or "").timestamp() - time.time())
    return 0.0


def _sleep(seconds: float) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(left, 1))
        if left > 1:
            checkpoint()
