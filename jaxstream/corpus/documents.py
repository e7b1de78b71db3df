"""Earlier names of offsets."""

from typing import Any

from jaxstream.corpus.offsets import ConcatenatedOffsets
from jaxstream.corpus.scanned import ScannedOffsets as Scanned

__all__ = ["Indexed", "Scanned"]


def Indexed(tape: Any, indexes: Any) -> ConcatenatedOffsets:
    return ConcatenatedOffsets(indexes)
