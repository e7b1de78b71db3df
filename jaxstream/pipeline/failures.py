"""`on_error="mask"`: which errors are a record's own fault, and how many of them are too many."""

import logging
from collections import deque

from jaxstream import rules
from jaxstream.storage.files import DataError

_SHARE = 0.25  # A run stops if more than this share of a function's recent calls has failed.
_RECENT = 1000
_FEWEST_CALLS = 100  # The share is taken of at least this many, so that a bad start is not mistaken for a rate.
_FEW_ROWS = 4  # This many bad records never stop a run, however small the data is.
_REMEMBERED = 10_000  # How many bad records are logged only the first time that they come.
_CLIENTS = "urllib.", "urllib3.", "http.", "requests.", "httpx.", "aiohttp.", "botocore.", "google.api_core.", "gcsfs."

log = logging.getLogger("jaxstream")


def is_the_records_fault(error: Exception) -> bool:
    """Returns whether an error comes from the record itself, and so would come on every host and on every day.

    A failed read does not, even inside the function. The system's errors have a number, and network clients have their
    own classes. Decoders raise OSError too, but with no number.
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
        self._name = name
        self._allowed = rules.allowed()
        self._fewest_calls = min(_FEWEST_CALLS, rows)
        self._recent: deque[bool] = deque(maxlen=_RECENT)
        self._failed_rows: set[str] = set()

    def note(self, failed: bool) -> None:
        self._recent.append(failed)

    @rules.remembering
    def report(self, error: Exception, row: str) -> None:
        """Logs that a row is lost, or refuses to go on if it is one of too many."""
        is_new = row not in self._failed_rows
        if len(self._failed_rows) < _REMEMBERED:
            self._failed_rows.add(row)
        recent = list(self._recent)
        failed = sum(recent)
        if len(self._failed_rows) > _FEW_ROWS and failed > _SHARE * max(len(recent), self._fewest_calls):
            try:
                rules.refuse(
                    "failures",
                    f"{self._name} has failed on {failed} of its last {len(recent)} rows, and on {row} it raised "
                    f"{error!r:.300}. More than {_SHARE:.0%} is too many for on_error='mask' to hide; mend the "
                    "function or the data",
                )
            except rules.Refused as refusal:
                raise refusal from error
        if is_new:
            log.warning("%s is a filler row, because %s raised %.300r", row, self._name, error)
