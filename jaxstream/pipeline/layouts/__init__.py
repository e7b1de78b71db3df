"""The leaves of a definition. Each module fills the table of pieces in its own way."""
