"""Corpora over a column of ids, in Parquet or Arrow files or a Hugging Face data set."""
