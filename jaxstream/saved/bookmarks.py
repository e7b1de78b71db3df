"""The literals of streams: the version of their order, and the form in which their bookmarks are kept.

The same form goes into a state, into a checkpoint's folder and into the index cache.
"""

import json
from typing import Any

import msgspec

from jaxstream.order.arrays import digest
from jaxstream.saved.schemas import Count

STREAM_ORDER = 1
"""The version of all that `streams/` decides of the order: units, blocks, shuffles and generators."""

FORMAT = "jaxstream-bookmarks"
VERSION = 1

IN_STATE = "bookmarks"
"""The key under which a loader's state may have them."""

HOST_FILE = "bookmarks-{}.json"
"""The name of a host's own, beside the state in the folder that Orbax gives to a loader."""


class SavedBookmarks(msgspec.Struct):
    """Those of one layout of one stream."""

    key: str | None
    """A hash of the code and the files' versions that they were counted with, if one could be made."""
    marks: list[tuple[Count, Count, Count, Count, Count]]
    """Each is a stream, the rows before a block, its number, and the place and offset of its first record."""


def written(layouts: dict[str, SavedBookmarks]) -> dict[str, Any]:
    """Returns plain JSON values. A layout's key is a hash of its description."""
    plain = json.loads(msgspec.json.encode(layouts))
    return {"format": FORMAT, "version": VERSION, "layouts": plain, "checksum": _checksum(plain)}


def read(saved: Any) -> dict[str, SavedBookmarks]:
    """Returns nothing if they are damaged or of a later version. They are only hints, so that costs time alone."""
    try:
        if isinstance(saved, bytes):
            saved = json.loads(saved)
        if (saved["format"], saved["version"], saved["checksum"]) == (FORMAT, VERSION, _checksum(saved["layouts"])):
            return msgspec.convert(saved["layouts"], dict[str, SavedBookmarks])
    except (KeyError, TypeError, ValueError, RecursionError):
        pass
    return {}


def _checksum(layouts: Any) -> str:
    return digest(json.dumps(layouts, sort_keys=True))[:12]
