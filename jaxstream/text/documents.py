"""From records to documents of ids."""

import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from jaxstream.sources.shardwriter import Chunk
from jaxstream.text import masks
from jaxstream.text.encoding import Tokenizer
from jaxstream.text.inputs import Fields, with_text
from jaxstream.text.readers import Records
from jaxstream.text.tokenizers import Words

_OTHER_SPACE = re.compile(r"[^\S \t\n\r\v\f]")


@dataclass
class Tally:
    """What one task has seen. `first_other_spaces` is the first of its documents that aligners split otherwise."""

    documents: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    first_other_spaces: int | None = None


@dataclass(frozen=True)
class Recipe:
    """Every option that decides a record's tokens, bar the tokenizer. Its repr says whether two runs agree."""

    field: str
    prompt_field: str | None
    eos_id: int | None
    skip_empty: bool
    skip_missing: bool

    @property
    def fields(self) -> Fields:
        return Fields((self.field,) if self.prompt_field is None else (self.prompt_field, self.field))

    def encode(self, tokenizer: Tokenizer, records: Records, tally: Tally) -> Chunk:
        read = len(records)
        records = with_text(records, self.fields.required, self.skip_missing)
        tally.counts["skipped_missing"] += read - len(records)
        filled = [i for i, text in enumerate(records.columns[self.field]) if text and not text.isspace()]
        tally.counts["skipped_empty" if self.skip_empty else "kept_empty"] += len(records) - len(filled)
        if self.skip_empty:
            records = records.take(filled)
        texts = records.columns[self.field]
        if isinstance(tokenizer, Words):
            _note_other_spaces(texts, tally)
        if self.prompt_field is None:
            chunk = Chunk(*tokenizer.encode(texts))
        else:
            chunk = masks.completions(tokenizer, records.columns[self.prompt_field], texts)
        tally.documents += len(records)
        return chunk if self.eos_id is None else _closed(chunk, self.eos_id)


def _note_other_spaces(texts: list[str], tally: Tally) -> None:
    """A vocabulary splits at any space, and an aligner only at ASCII ones, as `bytes.split` does."""
    for number, text in enumerate(texts, tally.documents):
        if _OTHER_SPACE.search(text) and text.split() != [word.decode() for word in text.encode().split()]:
            tally.counts["other_spaces"] += 1
            tally.first_other_spaces = number if tally.first_other_spaces is None else tally.first_other_spaces


def _closed(chunk: Chunk, eos_id: int) -> Chunk:
    ends = np.cumsum(chunk.lengths)
    tokens = chunk.tokens.astype(np.promote_types(chunk.tokens.dtype, np.min_scalar_type(eos_id)), copy=False)
    mask = None if chunk.loss_mask is None else np.insert(chunk.loss_mask, ends, True)
    return Chunk(np.insert(tokens, ends, eos_id), chunk.lengths + 1, mask)
