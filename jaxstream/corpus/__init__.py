"""Corpora: documents of token ids, their views, and their files."""
