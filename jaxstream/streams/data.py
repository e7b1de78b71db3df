"""A stream's files and what is made of their records, whatever the layout, and the probe by which states know that."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from jaxstream import rules
from jaxstream.corpus.formats.native import CorpusFolder
from jaxstream.preparing.recipe import Recipe
from jaxstream.saved.manifests import Manifest
from jaxstream.sources.generators import DrawWatch
from jaxstream.storage.addresses import shown
from jaxstream.storage.client import Store
from jaxstream.storage.folder import Folder
from jaxstream.streams.held import BlockRecords, BlockTokens
from jaxstream.streams.making import Maker
from jaxstream.streams.units import Units
from jaxstream.streams.walk import Document, Walk

# The probe is the first documents of the first epoch, up to so many tokens or bytes, from at most so many units.
_PROBED_TOKENS = 1 << 16
_PROBED_BYTES = 1 << 19
_PROBED_UNITS = 8


@dataclass(frozen=True)
class _TokenizerInMemory(Folder):
    """Stands for the folder in which a prepared corpus would keep its tokenizer's file."""

    content: bytes | None

    def read(self, name: str) -> bytes | None:
        return self.content


class StreamData:
    """Making it reads the probe, so that most faults of the options and the functions show at once.

    Attributes:
        made_with: What a corpus would keep of the tokenizer, or None if there is none.
        probe: A source of the first few documents or records.
        probe_digest: A hash of them, by which a state knows the functions and the tokenizer. Their code would not do,
            since it changes with Python.
    """

    def __init__(self, units: Units, maker: Maker, recipe: Recipe | None, seed: int, streams: int) -> None:
        self.units = units
        self.maker = maker
        self.seed = seed
        self.streams = streams
        others = f" and {len(units.files) - 1:,} more files" if len(units.files) > 1 else ""
        self.name = f"stream({shown(units.files[0].url)!r}{others}, seed={seed}, streams={streams})"
        self.made_with = None if recipe is None else _made_with(recipe, units.store)
        watch = DrawWatch(f"a function of {self.name}", maker.functions)
        documents = watch.run(self._probed)
        self.probe = self.source(documents)
        self.probe_digest = self.probe.digest()
        is_tried_again = bool(maker.functions) and rules.applies("impure")
        if is_tried_again and self.source(self._probed()).digest() != self.probe_digest:
            watch.refuse("gives other results each time that it gets the same records")

    def walk(self, place: int, offset: int, slice_bytes: int) -> Walk:
        """Only the probe is judged for special tokens. A verdict on later ones would depend on where a run resumed."""
        maker = self.maker.unwatchful()
        return Walk(self.units, maker, self.seed, place, offset, stride=self.streams, slice_bytes=slice_bytes)

    def _probed(self) -> list[Document]:
        walk = Walk(self.units, self.maker, self.seed, 0, 0, stride=1, slice_bytes=_PROBED_TOKENS)
        documents = walk.take(_PROBED_BYTES if self.made_with is None else _PROBED_TOKENS, _PROBED_UNITS)
        walk.check_special_tokens()
        return documents

    def source(self, documents: Sequence[Document]) -> BlockRecords | BlockTokens:
        """Returns a source that holds these documents or records in memory."""
        numbers = [document.number for document in documents]
        values = [document.value for document in documents]
        if self.made_with is None:
            return BlockRecords(self.units, self.maker.fields, numbers, values)
        return BlockTokens(self.name, self.units, self.maker.fields, numbers, values, self.made_with)


def _made_with(recipe: Recipe, store: Store) -> CorpusFolder:
    """Returns what a prepared corpus would say of the tokenizer, so that a mixture can compare the two."""
    saved = recipe.tokenizer.saved
    return CorpusFolder(_TokenizerInMemory("", store, saved and saved[1]), cast(Manifest, recipe.tokenizer_details()))
