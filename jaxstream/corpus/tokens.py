"""The source behind a corpus: one tape of tokens, in any format, local or remote, with documents marked on it."""

import copy
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np

from jaxstream.checks import Array
from jaxstream.corpus.formats.native import CorpusFolder
from jaxstream.corpus.meanings import first_clash
from jaxstream.corpus.offsets import ConcatenatedOffsets, Offsets
from jaxstream.corpus.scanned import ScannedOffsets
from jaxstream.corpus.shard import CHUNK, Even, Shard
from jaxstream.order.arrays import digest, offsets_of
from jaxstream.saved.manifests import Manifest
from jaxstream.sources.hashing import sampled
from jaxstream.sources.loaded import Items
from jaxstream.sources.source import Source
from jaxstream.storage.client import Store
from jaxstream.storage.files import DataError
from jaxstream.storage.tape import Tape


class Content:
    """Hashes of a set of shards, which are computed on first use and shared by every view of them."""

    def __init__(self, shards: list[Shard], store: Store) -> None:
        self._shards = shards
        self._store = store
        self.files = list(dict.fromkeys(file for shard in shards for file in shard.files))

    @cached_property
    def fingerprint(self) -> str:
        """It comes from the manifest's checksums where there are some, and otherwise from samples of each file."""
        return digest(*sampled(self.files, self._store), *(shard.label for shard in self._shards))

    def cache_key(self) -> str:
        """Samples can miss an edit, and a stale index would be wrong data, so file versions count too."""
        return digest(self.fingerprint, *(str(file.version) for file in self.files if not file.checksums))


class Tokens(Source):
    """A record is a document. Tokens are numbered from 0 through the documents, in a view as in a whole corpus.

    Attributes:
        ids: The special tokens, by the names `eos_id`, `bos_id` and `pad_id`.
        folders: The corpora among the shards that jaxstream wrote, with their manifests.
        documents: Where the documents start. By default the shards say.
        usual_delimiter: The token that marks the documents in every shard, if there is one.
        delimiter: The same, if every document here has it, so that they can be told apart with no index.
        by_delimiter: Whether the files have no index, so that only a scan of the tokens finds the documents.
        draws: The random splits that led to this view, in words.
        nesting: How many calls of `concat` lie one inside the other behind this corpus.
    """

    def __init__(
        self,
        name: str,
        shards: list[Shard],
        ids: dict[str, int | None],
        store: Store,
        documents: Offsets | None = None,
        *,
        folders: Sequence[CorpusFolder] = (),
        members: Sequence["Tokens"] = (),
    ) -> None:
        self.name = name
        self.shards = shards
        self.ids = ids
        self.store = store
        self.folders = folders
        self.draws: tuple[str, ...] = ()
        self.nesting = 0
        self._whole: Tokens | None = None
        self._members = members
        self.content = Content(shards, store)
        self.tape = Tape([shard.tokens for shard in shards])
        has_loss_mask = _all_or_none(shards, "a loss mask", [shard.loss_mask is not None for shard in shards])
        loss_masks = [shard.loss_mask for shard in shards if shard.loss_mask is not None]
        self.loss_mask = Tape(loss_masks) if has_loss_mask else None
        delimiters = {shard.delimiter for shard in shards}
        self.usual_delimiter = delimiters.pop() if len(delimiters) == 1 else None
        self.by_delimiter = documents is None and any(shard.by_delimiter for shard in shards)
        self.documents = self._offsets_of_shards() if documents is None else documents
        self.delimiter = self.usual_delimiter
        if members and self.delimiter:
            harmless = 0 if self.delimiter.leads else self.count - 1  # The corpus's own end marks that document.
            if set(self.undelimited) - {harmless}:
                self.delimiter = None

    def _offsets_of_shards(self) -> Offsets:
        if self.by_delimiter and self.usual_delimiter:
            return ScannedOffsets(self.tape, self.usual_delimiter, self.content.cache_key, self.store)
        if _all_or_none(self.shards, "a delimiter in place of an index", [s.by_delimiter for s in self.shards]):
            raise DataError(f"the files of {self.name} mark their documents in different ways; open them apart")
        indexes = [s.index or Even(s.files[0], s.tokens.count, min(s.tokens.count, 1)) for s in self.shards]
        return ConcatenatedOffsets(indexes, self.store)

    @property
    def manifests(self) -> list[Manifest]:
        return [folder.manifest for folder in self.folders]

    @property
    def skipped_records(self) -> bool:
        """Whether `prepare` left some records out, so that a document's number need not be that of its line."""
        reports = (manifest.get("prepared", {}) for manifest in self.manifests)
        return any(counts.get("skipped_empty") or counts.get("skipped_missing") for counts in reports)

    @property
    def whole(self) -> "Tokens":
        """The corpus that this is a view of."""
        return self if self._whole is None else self._whole

    @property
    def members(self) -> Sequence["Tokens"]:
        """The corpora, as they were opened, that make up the whole."""
        return self._members or [self.whole]

    @cached_property
    def key(self) -> str:
        """It is the same for whole corpora that were opened alike from the same files. No file is read."""
        places = (f"{s.tokens.url} {s.tokens.count} {s.tokens.dtype} {s.delimiter}{s.columns}" for s in self.shards)
        return digest(*places, self.documents.whole.label)

    @cached_property
    def undelimited(self) -> list[int]:
        """A token of each document of the whole that lacks the delimiter: files may stop or start mid-document."""
        if self._members:
            starts = offsets_of([member.count for member in self._members]).tolist()
            return [start + n for start, member in zip(starts, self._members, strict=False) for n in member.undelimited]
        delimiter = self.usual_delimiter
        if delimiter is None or not self.by_delimiter or not self.tape.count:
            return []
        edge = 0 if delimiter.leads else self.tape.count - 1
        return [] if self.tape.take(np.array([edge]))[0] == delimiter.id else [edge]

    def view(self, documents: Offsets) -> "Tokens":
        """Returns the corpus of a slice or a selection of `self.documents`."""
        view = copy.copy(self)
        view._whole = self.whole
        view.documents = documents
        delimiter = self.usual_delimiter
        if documents.renumbered and delimiter:
            view.delimiter = delimiter
            if self.whole.undelimited:
                lacking = documents.holding(documents.whole.locate(np.array(self.whole.undelimited)))
                if (lacking != (0 if delimiter.leads else documents.count - 1)).any():
                    view.delimiter = None
        return view

    @property
    def renumbered(self) -> bool:
        """Whether users know these documents by the whole corpus's numbers. A plain split's parts count from 0."""
        return self.documents.renumbered

    @property
    def numbering(self) -> Hashable:
        """It is equal for corpora in which a number names the same document."""
        return self.whole.key, (self.whole if self.renumbered else self).documents.label

    def numbered(self, documents: Array) -> Array:
        """Returns the numbers by which users know these documents."""
        return self.documents.in_whole(documents) if self.renumbered else documents

    def holding(self, numbers: Array) -> Array:
        """Returns the documents that users know by one of these numbers."""
        return self.documents.holding(numbers)

    def __len__(self) -> int:
        return self.documents.count

    @property
    def count(self) -> int:
        """The number of tokens."""
        return self.documents.tokens

    @property
    def fingerprint(self) -> str:
        return self.content.fingerprint + self.documents.label

    def cache_key(self) -> str:
        return self.content.cache_key() + self.documents.label

    def offset_chunks(self) -> Iterator[tuple[int, Array]]:
        """Yields (first document, offsets) over all documents, a bounded number at a time, and at least once."""
        for first in range(0, max(len(self), 1), CHUNK):
            yield first, self.documents.starts(np.arange(first, min(first + CHUNK, len(self)) + 1))

    def read(self, starts: Array, counts: Array) -> Array:
        """Returns a copy of these ranges of tokens, end to end."""
        return self.tape.read(*self.documents.on_tape(starts, counts)[1:])

    def trained(self, starts: Array, counts: Array) -> Array:
        """Returns whether each token of these ranges is trained on."""
        if self.loss_mask is None:
            return np.ones(counts.sum(), bool)
        return self.loss_mask.read(*self.documents.on_tape(starts, counts)[1:]) != 0

    def take(self, places: Array) -> Array:
        return self.tape.take(self.documents.on_tape(places, np.ones_like(places))[1])

    def records(self, indices: Array, fields: Collection[str] | None = None) -> Items:
        starts, stops = self.documents.bounds(indices)
        return Items(np.split(self.read(starts, stops - starts), np.cumsum(stops - starts))[:-1])

    def files_between(self, start: int, stop: int) -> list[str]:
        """Returns the files that hold these tokens, which are of one document."""
        first = int(self.documents.on_tape(np.array([start]), np.array([stop - start]))[1][0])
        return self.tape.files_between(first, first + stop - start)

    def __repr__(self) -> str:
        return f"Corpus({self.name!r}, {self.count:,} tokens{self.documents.label})"


def clashing_tokenizers(corpora: Iterable[tuple[str, Tokens]]) -> str | None:
    """Returns the reason to refuse these (description, corpus) pairs, if they give one id to different tokens."""
    return first_clash((what, folder) for what, corpus in corpora for folder in corpus.folders)


def _all_or_none(shards: list[Shard], what: str, has: list[bool]) -> bool:
    """Returns whether the shards have something, and raises if only some of them do."""
    if any(has) and not all(has):
        one, other = (shards[has.index(value)].tokens.url for value in (True, False))
        raise DataError(f"{one} has {what} and {other} does not; open them apart and mix them")
    return any(has)
