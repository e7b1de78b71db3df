"""What a failed request means: an answer that will not change, an outage to wait for, or a fault to try again."""

import errno
import time
from collections.abc import Iterator, Mapping
from typing import Any

from jaxstream.storage.addresses import scrubbed, shown

_PATIENCE = 600.0
_FIRST_PATIENCE = 20.0  # A port that speaks another protocol drops connections too.

# Each client has its own classes of errors, and most clients are not installed, so these are known by name.
_DROPPED = {
    *("ConnectionResetError", "BrokenPipeError"),
    *("ServerDisconnectedError", "ClientPayloadError"),  # aiohttp
    *("ConnectionClosedError", "IncompleteReadError", "ResponseStreamingError"),  # botocore
    *("RemoteProtocolError", "ReadError"),  # httpx
    "ChunkedEncodingError",  # requests
}
_UNREACHABLE = {
    *("ConnectionError", "TimeoutError", "gaierror"),
    *("ClientConnectionError", "HTTPClientError", "TransportError", "Timeout"),  # Of the same clients, in that order.
}


class Outdated(OSError):
    """The store no longer has the version, or the range, that was asked for."""


class Failure:
    """One failed attempt. It keeps only plain facts, because a client's own error holds the request's headers."""

    def __init__(self, error: Exception, address: str, options: Mapping[str, Any]) -> None:
        causes = list(_causes(error))
        self._url = shown(address)
        self._reason = scrubbed(" ".join(str(error).split()) or "no reply", address, options)[:600]
        self._type = type(error)
        self._has_cause = error.__cause__ is not None
        self._kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
        self._was_reset = any(getattr(cause, "errno", None) == errno.ECONNRESET for cause in causes)
        self._status = _status(error)
        self.retry_after = _retry_after(_headers(error))
        """The seconds that the store has asked us to wait, or 0."""

    def __str__(self) -> str:
        return f"status {self._status}" if self._status else self._type.__name__

    def refusal(self, attempts: int) -> OSError | None:
        """Returns the error to raise if another attempt would end the same way, or else None."""
        if issubclass(self._type, FileNotFoundError) or self._status == 404:
            # The Hub says the same of a private repository, so it adds a hint to log in.
            hint = f": {self._reason}" if self._url.startswith("hf://") and self._has_cause else ""
            return FileNotFoundError(f"{self._url} does not exist{hint}")
        if issubclass(self._type, PermissionError) or self._status in (401, 403, 407):
            return PermissionError(f"access to {self._url} is denied: {self._reason}")
        if self._status in (412, 416):
            return Outdated(f"{self._url} has changed since it was opened")
        return self.last(attempts) if self._status in (400, 405, 410) else None

    def last(self, attempts: int) -> OSError:
        """Returns the error to raise when no attempt is left."""
        return OSError(f"a request for {self._url} failed ({attempts} attempts): {self._type.__name__}: {self._reason}")

    def patience(self, *, answered: bool) -> float:
        """Returns how many seconds the store is worth waiting for, which is 0 unless it is busy or down.

        Unless the host has `answered` before, failing to reach it more likely means that the address is wrong.
        """
        if self._status in (429, 503):
            return _PATIENCE
        if self._was_reset or self._kinds & _DROPPED:
            return _PATIENCE if answered else _FIRST_PATIENCE
        if self._status is None or self._status < 400:
            is_down = bool(self._kinds & _UNREACHABLE)
        else:
            is_down = self._status == 408 or (self._status >= 500 and self._status not in (501, 505))
        return _PATIENCE if is_down and answered else 0


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields the error, and then those that led to it."""
    for _ in range(10):  # Causes can make a cycle.
        if error is not None:
            yield error
            error = error.__cause__ or error.__context__


def boto_reply(error: BaseException) -> dict[str, Any]:
    """Returns botocore's account of the reply that caused an error of s3fs, or nothing for any other error."""
    reply = getattr(error.__cause__, "response", None)
    return reply.get("ResponseMetadata", {}) if isinstance(reply, dict) else {}


def _status(error: BaseException) -> int | None:
    """Returns the HTTP status, wherever each client keeps it."""
    if isinstance(error, OSError) and str(error).startswith("Forbidden"):  # gcsfs
        return 403
    if FileExistsError in (type(error), type(error.__cause__)):
        return 412
    if isinstance(error, TimeoutError) and boto_reply(error):  # S3 gives its `RequestTimeout` the status 400.
        return 408
    places = (
        getattr(error, "status", None),
        vars(error).get("code"),
        getattr(getattr(error, "response", None), "status_code", None),
        boto_reply(error).get("HTTPStatusCode"),
    )
    return next((status for status in places if isinstance(status, int)), None)


def _headers(error: BaseException) -> Mapping[str, str]:
    """Returns the reply's headers, wherever each client keeps them."""
    places = (
        getattr(error, "headers", None),
        getattr(getattr(error, "response", None), "headers", None),
        boto_reply(error).get("HTTPHeaders"),
    )
    return next(filter(None, places), {})


def _retry_after(headers: Mapping[str, str]) -> float:
    """Returns the seconds that `Retry-After` gives, as a number or as a date. It is 0 if absent or malformed."""
    from email.utils import mktime_tz, parsedate_tz  # Slow to import, and local files do without it.

    text = headers.get("retry-after", "")
    try:
        date = parsedate_tz(text)
        seconds = mktime_tz(date) - time.time() if date else float(text)
    except (ValueError, OverflowError):
        return 0
    return seconds if seconds > 0 else 0
