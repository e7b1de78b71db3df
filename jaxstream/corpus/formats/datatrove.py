"""datatrove and nanotron: X.ds holds the tokens, X.ds.index the documents' ends, X.ds.metadata the width."""

import numpy as np

from jaxstream.corpus.shard import Ends, Hints, Shard, whole_column
from jaxstream.storage.files import DataError, File
from jaxstream.storage.kinds import check_raw_tokens

RANK = 0
SUFFIXES = (".ds",)
COMPANIONS = (".ds.index", ".ds.metadata", ".ds.loss")


def open_shard(file: File, head: bytes, hints: Hints) -> Shard | None:
    if not file.url.lower().endswith(".ds"):
        return None
    check_raw_tokens(file, head, 2)
    dtype = hints.dtype
    tokenizer = None
    metadata = hints.beside(f"{file.url}.metadata")
    if metadata:
        line = metadata.read(0, min(metadata.size, 4096)).decode("utf-8-sig", "replace").partition("\n")[0]
        tokenizer, _, width = line.strip().rpartition("|")
        if width in ("2", "4"):
            dtype = np.dtype(f"<u{width}")
        elif dtype is None:
            raise DataError(f"{metadata.url} does not start with 'tokenizer|2' or 'tokenizer|4'; pass dtype=")
    if dtype is None:
        raise DataError(f"{file.url} has no .metadata file to give its dtype; pass dtype='uint16' or 'uint32'")
    tokens = whole_column(file, 0, dtype)
    index = hints.beside(f"{file.url}.index")
    loss = hints.beside(f"{file.url}.loss")
    ends = Ends(whole_column(index, 0, np.dtype("<i8")), tokens.count) if index else None
    loss_mask = whole_column(loss, 0, np.dtype("u1"), tokens.count) if loss else None
    return Shard("datatrove", tokens, ends, None if ends else hints.delimiter, loss_mask, tokenizer or None)
