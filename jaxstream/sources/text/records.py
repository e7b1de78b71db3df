"""The former names of what is now in `sources/tables`."""

from jaxstream.sources.tables.block import BATCH
from jaxstream.sources.tables.block import RecordBlock as Records
from jaxstream.sources.tables.paths import Missing

__all__ = ["BATCH", "Missing", "Records"]
