"""Turns a block of records into documents of ids. Nothing here knows where the records come from or where they go."""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxstream import rules
from jaxstream.checks import Array
from jaxstream.corpus.shardwriter import Chunk
from jaxstream.order.arrays import offsets_of
from jaxstream.preparing.recipe import Recipe, RecordFunction
from jaxstream.preparing.specials import Spelled, spelled_in_conversations, spelled_in_texts
from jaxstream.sources.tables.block import TEXT, Fields, RecordBlock
from jaxstream.sources.tables.extents import SKIP_MISSING, with_text
from jaxstream.sources.tables.paths import Missing
from jaxstream.storage.files import DataError
from jaxstream.tokenizing import lossmasks
from jaxstream.tokenizing.chat.messages import LostContent, NoText, conversation_of
from jaxstream.tokenizing.chat.rendering import Chat
from jaxstream.tokenizing.chat.templates import BadConversation


@dataclass(frozen=True)
class Tokenized:
    """The documents that one block of records gave."""

    chunk: Chunk
    numbers: Array
    """Each document came from the record of this number in the block."""
    kept: dict[str, list[Any]]
    """The documents have these values of the kept fields, with `Missing` where a record lacks one."""
    counts: Counter[str]
    """This counts the records that were left out, or were otherwise of note, under the manifest's names."""
    spelled: Spelled


def tokenized(recipe: Recipe, block: RecordBlock) -> Tokenized:
    """Filters, maps and tokenizes records that were read with `recipe.fields_to_read`."""
    records = _Remaining(block)
    if recipe.where is not None:
        passes = results_of(recipe.where, "where", records.block)
        records.take([number for number, result in enumerate(passes) if result], "filtered_out")
    if recipe.map is not None:
        records.block = _mapped(recipe, recipe.map, records.block)
        records.counts["mapped"] += len(records.block)
    chunk, spelled = _texts(recipe, records) if recipe.chat is None else _conversations(recipe, recipe.chat, records)
    if not recipe.has_loss_mask:
        chunk = Chunk(chunk.tokens, chunk.lengths)
    kept = {str(name): records.block.columns[name] for name in recipe.keep}
    return Tokenized(chunk, records.numbers, kept, records.counts, spelled)


class _Remaining:
    """The records of a block that have not been left out so far."""

    def __init__(self, block: RecordBlock) -> None:
        self.block = block
        self.numbers = np.arange(len(block))
        self.counts: Counter[str] = Counter()

    def take(self, kept: list[int], reason: str | None) -> None:
        """Keeps only these records. The others are counted under `reason`, if there is one."""
        if len(kept) < len(self.numbers):
            if reason is not None:
                self.counts[reason] += len(self.numbers) - len(kept)
            self.block = self.block.take(kept)
            self.numbers = self.numbers[kept]


def results_of(function: RecordFunction, name: str, block: RecordBlock) -> list[Any]:
    results = []
    for number, record in enumerate(block.records or ()):
        try:
            results.append(function(record))
        except Exception as error:
            error.add_note(f"jaxstream was giving `{name}` the record at {block.where(number).removesuffix(',')}")
            raise
    return results


def mapped_block(function: RecordFunction, name: str, block: RecordBlock, fields: Fields) -> RecordBlock:
    """Returns the block of the results of the function that the user knows by this `name`."""
    results = results_of(function, name, block)
    for number, result in enumerate(results):
        if not isinstance(result, Mapping):
            raise TypeError(
                f"{name} gives {result!r:.60} for {block.where(number).removesuffix(',')}; it must return a record, "
                f"such as {{{(*fields.required, TEXT)[0]!r}: ...}}. To leave records out, use where"
            )
    where = block.where
    return RecordBlock.of(list(map(dict, results)), fields, lambda i: f"what {name} gives for {where(i)}", block.size)


def _mapped(recipe: Recipe, function: RecordFunction, block: RecordBlock) -> RecordBlock:
    """A kept field that a result lacks is taken from its record."""
    mapped = mapped_block(function, "map", block, recipe.fields)
    for name in recipe.keep:
        pairs = zip(mapped.columns[name], block.columns[name], strict=True)
        mapped.columns[name] = [old if isinstance(new, Missing) else new for new, old in pairs]
    return mapped


def _texts(recipe: Recipe, records: _Remaining) -> tuple[Chunk, Spelled]:
    if len(with_text(records.block, recipe.text_fields, recipe.skip_missing)) < len(records.block):
        rows = zip(*(records.block.columns[field] for field in recipe.text_fields), strict=True)
        usable = [number for number, row in enumerate(rows) if all(isinstance(value, str) for value in row)]
        records.take(usable, "skipped_missing")
    filled = [number for number, text in enumerate(records.block.columns[recipe.field]) if text and not text.isspace()]
    if recipe.skip_empty:
        records.take(filled, "skipped_empty")
    else:
        records.counts["kept_empty"] += len(records.block) - len(filled)

    tokenizer = recipe.tokenizer
    columns = [records.block.columns[field] for field in recipe.text_fields]
    suffix = recipe.suffix
    ended = None
    if len(columns) == 1 and len(suffix) == 1 and not recipe.read_as_ids:
        ended = tokenizer.encode_ended(columns[0], suffix[0])
    if ended is not None:
        chunk = Chunk(*ended)
        suffix = ()
    elif len(columns) == 1:
        chunk = Chunk(*tokenizer.encode(columns[0]))
    else:
        chunk = lossmasks.completions(tokenizer, *columns)
    spelled = spelled_in_texts(tokenizer, columns, records.block.size) if recipe.watches_special_tokens else Spelled()
    return _framed(chunk, recipe.prefix, suffix, may_have_them=bool(recipe.read_as_ids)), spelled


def _conversations(recipe: Recipe, chat: Chat, records: _Remaining) -> tuple[Chunk, Spelled]:
    block = records.block
    documents = []
    used = []
    for number in range(len(block)):
        record = {name: column[number] for name, column in block.columns.items()}
        try:
            conversation = conversation_of(record, recipe.field, recipe.prompt_field)
            trained = chat.trained(conversation)
            if not trained and recipe.skip_empty:
                records.counts["skipped_empty"] += 1
                continue
            documents.append(chat.render(conversation, trained))
        except NoText as error:
            if not recipe.skip_missing:
                raise DataError(f"{block.where(number)} {error}; {SKIP_MISSING}") from None
            records.counts["skipped_missing"] += 1
            continue
        except LostContent as error:
            raise rules.Refused("lost-content", f"{block.where(number)} {error}") from None
        except BadConversation as error:
            raise DataError(f"{block.where(number)} {error}") from None
        except RecursionError:
            raise DataError(f"{block.where(number)} has a value that is nested too deeply") from None
        used.append(number)
        if not trained and not chat.makes_prompt(conversation):
            records.counts["no_answer"] += 1
    records.take(used, None)
    try:
        chunk = lossmasks.conversations(recipe.tokenizer, documents)
    except lossmasks.LostMarker as error:
        raise DataError(
            f"{records.block.where(error.args[0])} gets a special token from the chat template that the tokenizer "
            "does not read as one there, so its answers cannot be placed; use the model's own template"
        ) from None
    spelled = spelled_in_conversations(documents) if recipe.watches_special_tokens else Spelled()
    return _framed(chunk, recipe.prefix, (), may_have_them=True), spelled


def _framed(chunk: Chunk, prefix: tuple[int, ...], suffix: tuple[int, ...], may_have_them: bool) -> Chunk:
    """Adds the ids around each document. If it `may_have_them`, one that starts or ends so already gets none there."""
    every = np.ones(len(chunk.lengths), bool)
    starts = _lacking(chunk, prefix[0], at_end=False) if may_have_them and prefix else every
    ends = _lacking(chunk, suffix[-1], at_end=True) if may_have_them and suffix else every
    for id in reversed(prefix):
        chunk = _inserted(chunk, starts, id, at_end=False)
    for id in suffix:
        chunk = _inserted(chunk, ends, id, at_end=True)
    return chunk


def _lacking(chunk: Chunk, id: int, at_end: bool) -> Array:
    """Returns whether each document fails to start, or to end, with this id."""
    edges = offsets_of(chunk.lengths)
    places = edges[1:] - 1 if at_end else edges[:-1]
    lacking = chunk.lengths == 0
    lacking[~lacking] = chunk.tokens[places[~lacking]] != id
    return lacking


def _inserted(chunk: Chunk, chosen: Array, id: int, at_end: bool) -> Chunk:
    """Adds `id` to the chosen documents: at the end, where it is trained on, or at the start, where it is not."""
    edges = offsets_of(chunk.lengths)
    places = (edges[1:] if at_end else edges[:-1])[chosen]
    tokens = chunk.tokens.astype(np.promote_types(chunk.tokens.dtype, np.min_scalar_type(id)), copy=False)
    loss_mask = None if chunk.loss_mask is None else np.insert(chunk.loss_mask, places, at_end)
    if len(tokens) < 512 * len(places):
        return Chunk(np.insert(tokens, places, id), chunk.lengths + chosen, loss_mask)
    # Long documents are copied whole, which is several times as fast.
    stretches = [tokens.data[start:stop] for start, stop in itertools.pairwise([0, *places.tolist(), len(tokens)])]
    data = np.array(id, tokens.dtype).tobytes().join(stretches)
    return Chunk(np.frombuffer(data, tokens.dtype), chunk.lengths + chosen, loss_mask)
