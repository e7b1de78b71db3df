"""Index -> static-shape arrays: windows, packed rows, records, and their shuffles, repeats and mixtures."""
