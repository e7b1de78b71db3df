"""Token formats. Each module has `open_shard(file, head, hints)`, which returns None for others' files."""
