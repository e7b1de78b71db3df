"""What a stream makes of its records: documents of ids if it has a tokenizer, and otherwise records."""

import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import offsets_of
from jaxstream.perprocess import PerProcess
from jaxstream.preparing.documents import mapped_block, results_of, tokenized
from jaxstream.preparing.recipe import Recipe, RecordFunction
from jaxstream.preparing.specials import Spelled
from jaxstream.sources.tables.block import Fields, RecordBlock
from jaxstream.tokenizing.identity import function_identity

RandomFunction = Callable[[dict[str, Any], np.random.Generator], Any]

_WHOLE = Fields((), whole=True)
_LIGHTEST_RECORD = 1024
_OPAQUE = 1 << 16  # What an object weighs that does not say how large it is, such as a picture.


class Made(NamedTuple):
    """What some records gave. The weights decide where a stream's blocks end, so they are part of the data order."""

    numbers: list[int]
    """Each value came from the record of this number."""
    values: list[Any]
    weights: list[int]
    spelled: Spelled = Spelled()


@dataclass(frozen=True)
class Maker(ABC):
    """Runs the user's functions, in the order of these fields. Any thread may call `make`, and one at a time runs."""

    where: RecordFunction | None
    map: RecordFunction | None
    random_map: RandomFunction | None
    lock: "PerProcess[threading.Lock]" = field(default_factory=PerProcess, kw_only=True)

    @property
    def functions(self) -> list[Callable[..., Any]]:
        return [function for function in (self.where, self.map, self.random_map) if function is not None]

    @property
    @abstractmethod
    def fields(self) -> Fields:
        """A table is asked for these fields."""

    def unwatchful(self) -> "Maker":
        """Returns a maker of the same values that does not look for special tokens, which takes time."""
        return self

    def identities(self) -> list[str | None]:
        """Returns texts that change whenever the results might, with None for a part of which nothing can tell."""
        functions = (self.where, self.map, self.random_map)
        return [function_identity(function, with_files=True) for function in functions]

    def make(self, block: RecordBlock, keys: Callable[[list[int]], Array]) -> Made:
        """`keys` gives the seeds of the generators of the records with these numbers."""
        with self.lock.get(threading.Lock):
            numbers = list(range(len(block)))
            if self.where is not None:
                numbers = [number for number, passes in enumerate(results_of(self.where, "where", block)) if passes]
                block = block.take(numbers)
            if self.map is not None:
                block = mapped_block(self.map, "map", block, _WHOLE)
            if self.random_map is not None:
                block = mapped_block(_with_generators(self.random_map, keys(numbers)), "random_map", block, _WHOLE)
            if not numbers:
                return Made([], [], [])
            made = self._finish(block)
            return made._replace(numbers=[numbers[number] for number in made.numbers])

    @abstractmethod
    def _finish(self, block: RecordBlock) -> Made: ...


def _with_generators(function: RandomFunction, keys: Array) -> RecordFunction:
    seeds = iter(keys.tolist())
    return lambda record: function(record, np.random.Generator(np.random.PCG64(next(seeds))))


@dataclass(frozen=True)
class DocumentMaker(Maker):
    """A value is a document's ids, and its loss mask or None. Its weight is its number of ids."""

    recipe: Recipe

    @property
    def fields(self) -> Fields:
        return _WHOLE if self.map or self.random_map else replace(self.recipe.fields, whole=self.where is not None)

    def unwatchful(self) -> Maker:
        return replace(self, recipe=replace(self.recipe, watches_special_tokens=False))

    def identities(self) -> list[str | None]:
        return [*super().identities(), self.recipe.tokenizer.identity(), self.recipe.options_text(None, 0)]

    def _finish(self, block: RecordBlock) -> Made:
        if self.map or self.random_map:
            block = RecordBlock.of(block.records or [], self.recipe.fields, block.where, block.size)
        documents = tokenized(self.recipe, block)
        chunk = documents.chunk
        parts = list(itertools.starmap(slice, itertools.pairwise(offsets_of(chunk.lengths).tolist())))
        values = [(chunk.tokens[part], None if chunk.loss_mask is None else chunk.loss_mask[part]) for part in parts]
        return Made(documents.numbers.tolist(), values, np.maximum(chunk.lengths, 1).tolist(), documents.spelled)


@dataclass(frozen=True)
class RecordMaker(Maker):
    """A value is a record. Its weight is about its number of bytes."""

    @property
    def fields(self) -> Fields:
        return replace(_WHOLE, typed=True)

    def _finish(self, block: RecordBlock) -> Made:
        records = block.records or []
        weights = [max(_weight(record), _LIGHTEST_RECORD) for record in records]
        return Made(list(range(len(records))), records, weights)


def _weight(value: Any) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, Mapping):
        return sum(map(_weight, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(_weight, value))
    if isinstance(value, int | float | None):
        return 8
    return getattr(value, "nbytes", _OPAQUE)
