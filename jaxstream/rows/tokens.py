"""What windows and packed rows have in common."""

from functools import cached_property
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.order.arrays import digest
from jaxstream.rows.base import Rows
from jaxstream.rows.plan import Spec
from jaxstream.sources.corpus import Corpus, as_corpus
from jaxstream.text.vocabulary import Vocabulary, word_continues

MAX_SEQ_LEN = 2**24


class TokenRows(Rows):
    def __init__(self, corpus: Corpus, seq_len: int, pad_id: int, subwords: Vocabulary | None) -> None:
        self.corpus = as_corpus("corpus", corpus)
        self.seq_len = checks.integer("seq_len", seq_len, 1, MAX_SEQ_LEN)
        self.pad_id = checks.pad_id(pad_id)
        if not isinstance(subwords, Vocabulary | None):
            raise TypeError(f"subwords must be the corpus's Vocabulary, not {subwords!r}")
        self._continues = None if subwords is None else word_continues(subwords)

    @cached_property
    def _spec(self) -> dict[str, Spec]:
        ids, weights = Spec((self.seq_len,), np.dtype(np.int32)), Spec((self.seq_len,), np.dtype(np.float32))
        spec = {"inputs": ids, "targets": ids, "weights": weights, "segment_ids": ids, "positions": ids}
        return spec if self._continues is None else {**spec, "subword_weights": weights}

    @property
    def _documents(self) -> int:
        return len(self.corpus)

    @property
    def _filler(self) -> dict[str, Any]:
        return {"inputs": self.pad_id, "targets": self.pad_id}

    def _described(self, kind: str, **options: Any) -> dict[str, Any]:
        options["subwords"] = None if self._continues is None else digest(self._continues)
        return {
            "rows": kind,
            "data": self.corpus.fingerprint,
            "tokens": self.corpus.num_tokens,
            "seq_len": self.seq_len,
            "pad_id": self.pad_id,
            **{name: value for name, value in options.items() if value is not None},
        }
