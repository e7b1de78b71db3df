"""Earlier names of offsets."""

from typing import Any

from jaxstream.corpus.offsets import Concatenated
from jaxstream.corpus.scanned import Scanned

__all__ = ["Indexed", "Scanned"]


def Indexed(tape: Any, indexes: Any) -> Concatenated:
    return Concatenated(indexes)
