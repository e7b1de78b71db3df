"""`on_error="mask"`: which errors are a record's own fault, and how many of them are too many."""

import logging
from collections import deque

from jaxstream.storage.files import DataError

# A run stops if this share of a function's recent calls has failed, once there have been at least a few.
_SHARE, _RECENT, _FEWEST = 0.9, 1000, 32
_CLIENTS = "urllib.", "urllib3.", "http.", "requests.", "httpx.", "aiohttp.", "botocore.", "google.api_core.", "gcsfs."

log = logging.getLogger("jaxstream")


def is_the_records_fault(error: Exception) -> bool:
    """Not so a failed read, even one inside the function: it may fail on one host alone, or only today.

    The system's errors have a number. Decoders raise OSError too, but with none. Network clients have their own.
    """
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        if isinstance(cause, DataError | MemoryError | ConnectionError | TimeoutError | FileNotFoundError):
            return False
        if isinstance(cause, OSError) and cause.errno is not None:
            return False
        if any(f"{kind.__module__}.".startswith(_CLIENTS) for kind in type(cause).__mro__):
            return False
        seen.append(cause)
        cause = cause.__cause__
    return True


class Failures:
    """How one function's latest calls in this process have gone. It decides no batch, only whether the run stops."""

    def __init__(self, name: str, rows: int) -> None:
        self._name, self._fewest = name, min(_FEWEST, rows)
        self._recent: deque[bool] = deque(maxlen=_RECENT)

    def note(self, failed: bool) -> None:
        self._recent.append(failed)

    def report(self, error: Exception, row: str) -> None:
        recent = list(self._recent)
        if len(recent) >= self._fewest and sum(recent) >= _SHARE * len(recent):
            raise RuntimeError(
                f"{self._name} has failed on {sum(recent)} of its last {len(recent)} rows, too many for "
                f"on_error='mask' to hide; mend the function or the data. On {row} it raised {error!r:.300}"
            ) from error
        log.warning("%s is a filler row, because %s raised %.300r", row, self._name, error)
