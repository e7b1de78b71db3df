"""Formats of token files, one in each module. Each is found by what it defines, so adding one changes no other file.

A format defines
- `open_shard(file, head, hints)`, which gives a `Shard`, or None if the file is of another format;
- `RANK`: 0 if it knows its files by their names, 1 if by their headers, and 2 if it takes whatever is left;
- `SUFFIXES` and `COMPANIONS`, the endings of its token files and of the files that lie beside them;
- `INDEX`, if one of those companions always goes with a token file. Users may name such a pair by either file or by
  their stem, and an index that lies alone is an error.
"""

from types import ModuleType

from jaxstream.sources.formats import modules_defining


def token_formats() -> list[ModuleType]:
    return sorted(modules_defining(__name__, "open_shard"), key=lambda module: module.RANK)
