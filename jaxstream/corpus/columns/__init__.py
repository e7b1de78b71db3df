"""Corpora over a column of ids, in any table: files of records, or a Hugging Face data set."""
