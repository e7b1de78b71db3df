"""Bytes: local and remote files, byte ranges read ahead, and caches on disk."""
