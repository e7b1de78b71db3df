"""From records to documents of ids."""

import itertools
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.corpus.shardwriter import Chunk
from jaxstream.order.arrays import offsets_of
from jaxstream.sources.text.inputs import SKIP_MISSING, Fields, with_text
from jaxstream.sources.text.records import Missing, Records
from jaxstream.storage.files import DataError
from jaxstream.tokenizing import masks
from jaxstream.tokenizing.chat import Chat
from jaxstream.tokenizing.encoding import Tokenizer
from jaxstream.tokenizing.messages import NoText, is_sharegpt, listed, messages_of, tools_of
from jaxstream.tokenizing.templates import Message, Refusal
from jaxstream.tokenizing.tokenizers import Words

_OTHER_SPACE = re.compile(r"[^\S \t\n\r\v\f]")


@dataclass
class Tally:
    """What one task has seen. `first_other_spaces` is the first of its documents that aligners split otherwise."""

    documents: int = 0
    trained_tokens: int = 0
    lengths: Counter[int] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)
    kept_values: Counter[str] = field(default_factory=Counter)
    first_other_spaces: int | None = None


@dataclass(frozen=True)
class Recipe:
    """Every option that decides a record's tokens, bar the tokenizer.

    With `chat`, `field` holds messages.
    """

    field: str
    prompt_field: str | None
    chat: Chat | None
    masked: bool
    bos_id: int | None
    eos_id: int | None
    add_bos: bool
    add_eos: bool
    skip_empty: bool
    skip_missing: bool
    keep: tuple[str, ...]

    @property
    def text_fields(self) -> tuple[str, ...]:
        return (self.field,) if self.prompt_field is None else (self.prompt_field, self.field)

    @property
    def fields(self) -> Fields:
        return Fields(self.text_fields + self.keep, ("tools", "system") if self.chat else ())

    def encode(self, tokenizer: Tokenizer, records: Records, tally: Tally) -> tuple[Chunk, dict[str, list[Any]]]:
        """The documents, and their values of each field that is kept."""
        chunk, used = (self._texts if self.chat is None else self._conversations)(tokenizer, records, tally)
        kept = {name: [None if isinstance(v, Missing) else v for v in used.columns[name]] for name in self.keep}
        tally.kept_values.update({name: len(values) - values.count(None) for name, values in kept.items()})
        chunk = chunk if self.masked else Chunk(chunk.tokens, chunk.lengths)
        tally.documents += len(chunk.lengths)
        tally.trained_tokens += len(chunk.tokens) if chunk.loss_mask is None else int(np.count_nonzero(chunk.loss_mask))
        tally.lengths.update(chunk.lengths.tolist())
        return chunk, kept

    def _texts(self, tokenizer: Tokenizer, records: Records, tally: Tally) -> tuple[Chunk, Records]:
        read = len(records)
        records = with_text(records, self.text_fields, self.skip_missing)
        tally.counts["skipped_missing"] += read - len(records)
        filled = [i for i, text in enumerate(records.columns[self.field]) if text and not text.isspace()]
        tally.counts["skipped_empty" if self.skip_empty else "kept_empty"] += len(records) - len(filled)
        if self.skip_empty:
            records = records.take(filled)
        texts = records.columns[self.field]
        if isinstance(tokenizer, Words):
            _note_other_spaces(texts, tally)
        eos_id, every = self.eos_id if self.add_eos else None, np.ones(len(texts), bool)
        if self.prompt_field is not None:
            chunk = masks.completions(tokenizer, records.columns[self.prompt_field], texts)
        elif eos_id is not None and (ended := tokenizer.encode_ended(texts, eos_id)):
            chunk, eos_id = Chunk(*ended), None
        else:
            chunk = Chunk(*tokenizer.encode(texts))
        if self.add_bos and self.bos_id is not None:
            chunk = _inserted(chunk, every, self.bos_id, at_end=False)
        return chunk if eos_id is None else _inserted(chunk, every, eos_id, at_end=True), records

    def _messages(self, records: Records, number: int) -> tuple[list[Message], int]:
        """A record's messages, and how many of them are the prompt's."""
        value, system = listed(records.columns[self.field][number]), records.columns["system"][number]
        own = messages_of(value, self.field, None if self.prompt_field is None else "assistant")
        prompt = []
        if self.prompt_field is not None:
            value = listed(records.columns[self.prompt_field][number])
            prompt = messages_of(value, self.prompt_field, "user")
            # Many sets of pairs have the prompt both apart and in each side, where a system turn may come first.
            for at in range(1 + (bool(own) and own[0]["role"] == "system")):
                if own[at : at + len(prompt)] == prompt:
                    prompt, own = own[: at + len(prompt)], own[at + len(prompt) :]
                    break
        if not prompt and not own:
            raise NoText(f"has no messages in {self.field!r}")
        if isinstance(system, str) and system and is_sharegpt(value) and (prompt or own)[0]["role"] != "system":
            prompt = [{"role": "system", "content": system}, *prompt]
        return prompt + own, len(prompt)

    def _conversations(self, tokenizer: Tokenizer, records: Records, tally: Tally) -> tuple[Chunk, Records]:
        assert self.chat is not None
        documents, used = [], []
        for number in range(len(records)):
            try:
                messages, first = self._messages(records, number)
                trained = self.chat.trained(messages, first)
                if not trained and (self.skip_empty or not self.chat.makes_prompts):
                    tally.counts["skipped_empty" if self.skip_empty else "no_answer"] += 1
                if trained or not self.skip_empty:
                    documents.append(self.chat.render(messages, tools_of(records.columns["tools"][number]), trained))
                    used.append(number)
            except Refusal as error:
                if not (isinstance(error, NoText) and self.skip_missing):
                    remedy = f"; {SKIP_MISSING}" * isinstance(error, NoText)
                    raise DataError(f"{records.where(number)} {error}{remedy}") from None
                tally.counts["skipped_missing"] += 1
        try:
            chunk = masks.conversations(tokenizer, documents)
        except masks.LostMarker as error:
            raise DataError(
                f"{records.where(used[error.args[0]])} gets a special token from the chat template that the tokenizer "
                "does not read as one there, so its answers cannot be placed; use the model's own template"
            ) from None
        return self._with_one_bos(chunk, tokenizer, tally), records.take(used)

    def _with_one_bos(self, chunk: Chunk, tokenizer: Tokenizer, tally: Tally) -> Chunk:
        if self.bos_id is None:
            return chunk
        lacking = chunk.lengths == 0
        lacking[~lacking] = chunk.tokens[offsets_of(chunk.lengths)[:-1][~lacking]] != self.bos_id
        if tokenizer.adds_bos and not self.add_bos:
            tally.counts["no_bos"] += int(lacking.sum())
        return _inserted(chunk, lacking, self.bos_id, at_end=False) if self.add_bos else chunk


def _note_other_spaces(texts: list[str], tally: Tally) -> None:
    """A vocabulary splits at any space, and an aligner only at ASCII ones, as `bytes.split` does."""
    for number, text in enumerate(texts, tally.documents):
        if _OTHER_SPACE.search(text) and text.split() != [word.decode() for word in text.encode().split()]:
            tally.counts["other_spaces"] += 1
            tally.first_other_spaces = number if tally.first_other_spaces is None else tally.first_other_spaces


def _inserted(chunk: Chunk, chosen: Array, id: int, at_end: bool) -> Chunk:
    """With `id` added to the chosen documents: at the end, where it is trained on, or at the start, where it is not."""
    places = offsets_of(chunk.lengths)[slice(1, None) if at_end else slice(-1)][chosen]
    tokens = chunk.tokens.astype(np.promote_types(chunk.tokens.dtype, np.min_scalar_type(id)), copy=False)
    mask = None if chunk.loss_mask is None else np.insert(chunk.loss_mask, places, at_end)
    if len(tokens) < 512 * len(places):
        return Chunk(np.insert(tokens, places, id), chunk.lengths + chosen, mask)
    # Long documents are copied whole, which is several times as fast.
    added, edges = np.array(id, tokens.dtype).tobytes(), [0, *places.tolist(), len(tokens)]
    data = added.join([tokens.data[start:stop] for start, stop in itertools.pairwise(edges)])
    return Chunk(np.frombuffer(data, tokens.dtype), chunk.lengths + chosen, mask)
