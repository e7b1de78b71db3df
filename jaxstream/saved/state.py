"""The literals of a loader's saved state."""

FORMAT = "jaxstream-loader"
VERSION = 2
"""The newest version. Versions 1 and 2 differ only in how they describe skips and masks."""

FILE = "state.json"
"""The name of the state in the folder that Orbax gives to a loader."""
