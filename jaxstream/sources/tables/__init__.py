"""Record files as blocks of columns: the one reader behind `prepare`, `records` and `open_tokens(column=)`."""
