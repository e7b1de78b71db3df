"""The table of pieces, and the one gather that turns it into arrays."""
