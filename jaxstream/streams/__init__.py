"""Streams of raw data: files that are read, filtered, tokenized and laid out a block at a time, as they are needed."""
