"""The literals of a loader's saved state."""

import json
import re
from typing import Any

FORMAT = "jaxstream-loader"
VERSION = 2
"""The newest version. Versions 1 and 2 differ only in how they describe skips and masks."""

FILE = "state.json"
"""The name of the state in the folder that Orbax gives to a loader."""

FOLDERS = " folders "
"""In the fingerprint of records that get fields from their folders' names, a hash of those names comes after this."""

FEW_ROWS = " by few rows"
"""The end of the fingerprint of arrays that stay in their store, of which only a few rows are hashed."""


def comparable(now: Any, saved: Any) -> Any:
    """Returns today's description without what the saved one could not have held: release 0.2.0 hashed no folders."""
    if FOLDERS in json.dumps(saved):
        return now
    return json.loads(re.sub(f'{FOLDERS}[0-9a-f]+(?=")', "", json.dumps(now)))
