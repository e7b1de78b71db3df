"""The source behind a corpus: one tape of tokens, in any format, local or remote, with documents marked on it."""

import copy
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.corpus.documents import Documents, Indexed, Part, Scanned
from jaxstream.corpus.shard import CHUNK, Even, Shard
from jaxstream.corpus.views import Selection
from jaxstream.order.arrays import digest, offsets_of
from jaxstream.sources.hashing import sampled
from jaxstream.sources.source import Source
from jaxstream.storage.client import Store
from jaxstream.storage.files import DataError
from jaxstream.storage.tape import Tape


class Content:
    """Hashes of a set of shards, computed on first use and shared by every view of them."""

    def __init__(self, shards: list[Shard], store: Store) -> None:
        self._shards, self._store = shards, store
        self.files = list(dict.fromkeys(file for shard in shards for file in shard.files))

    @cached_property
    def fingerprint(self) -> str:
        """From the manifest's checksums where there are some, and otherwise from samples of each file."""
        layout = (f"{s.tokens.dtype} {s.index is None and s.delimiter}{s.columns}" for s in self._shards)
        return digest(*sampled(self.files, self._store), *layout)

    def cache_key(self) -> str:
        """Samples can miss an edit, and a stale index would be wrong data, so file versions count too."""
        return digest(self.fingerprint, *(str(file.version) for file in self.files if not file.checksums))


class Tokens(Source):
    """A record is a document. Tokens are numbered from 0 through the documents, in a view as in a whole corpus.

    `delimiter` is set if the documents can be told apart by a token of their own, with no index. If whole
    corpora were joined, they are the `members`, and `documents` are given. `draws` describes the random splits that
    led to a view.
    """

    fetches_by_plan = True

    def __init__(
        self,
        name: str,
        shards: list[Shard],
        ids: dict[str, int | None],
        notes: dict[str, Any],
        documents: Documents | None = None,
        members: Sequence["Tokens"] = (),
    ) -> None:
        self._whole: Tokens | None = None
        self._members, self.draws = members, tuple[str, ...]()
        self.name, self.shards, self.ids, self.notes = name, shards, ids, notes
        self.store: Store = notes["store"]
        self.content = Content(shards, self.store)
        self.tape = Tape([shard.tokens for shard in shards])
        masks = [shard.loss_mask for shard in shards if shard.loss_mask is not None]
        _all_or_none(shards, "a loss mask", [shard.loss_mask is not None for shard in shards])
        self.loss_mask = Tape(masks) if masks else None
        delimiters = {shard.delimiter for shard in shards}
        self.delimiter = self.usual_delimiter = next(iter(delimiters)) if len(delimiters) == 1 else None
        scanned = [shard.index is None and shard.delimiter is not None for shard in shards]
        self.documents: Documents
        if documents is not None:
            self.documents = documents
            if self.delimiter and set(self.undelimited) - {0 if self.delimiter.leads else self.count - 1}:
                self.delimiter = None
        elif any(scanned) and self.delimiter:
            self.documents = Scanned(self.tape, self.delimiter, self.content.cache_key, self.store)
        else:
            _all_or_none(shards, "a delimiter in place of an index", scanned)
            if any(scanned):
                raise DataError(f"the files of {name} mark their documents in different ways; open them apart")
            whole = (Even(s.tokens.file, s.tokens.count, min(s.tokens.count, 1)) for s in shards)
            indexes = [shard.index or one for shard, one in zip(shards, whole, strict=True)]
            self.documents = Indexed(self.tape, indexes, self.store)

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
        """The same for whole corpora that were opened alike from the same files. No file is read."""
        places = (
            f"{s.tokens.file.url} {s.tokens.offset} {s.tokens.count} {s.delimiter}{s.columns}" for s in self.shards
        )
        return digest(*places, self.documents.whole.label)

    @cached_property
    def undelimited(self) -> list[int]:
        """A token of each document of the whole that lacks the delimiter: files may stop or start mid-document."""
        if self._members:
            starts = offsets_of([member.count for member in self._members]).tolist()
            return [start + n for start, member in zip(starts, self._members, strict=False) for n in member.undelimited]
        mark = self.usual_delimiter
        if mark is None or not isinstance(self.documents.whole, Scanned) or not self.tape.count:
            return []
        edge = 0 if mark.leads else self.tape.count - 1
        return [] if self.tape.take(np.array([edge]))[0] == mark.id else [edge]

    def _with(self, documents: Documents) -> "Tokens":
        view = copy.copy(self)
        view._whole, view.documents = self.whole, documents
        return view

    def part(self, documents: range) -> "Tokens":
        if not self.renumbered:
            return self._with(Part(self.documents, documents))
        spans = (documents[first : first + CHUNK] for first in range(0, len(documents), CHUNK))
        return self.view(len(documents), (self.numbered(np.arange(span.start, span.stop)) for span in spans))

    def view(self, count: int, chunks: Iterable[Array]) -> "Tokens":
        """The `count` documents that the whole corpus numbers as `chunks` say."""
        selection = Selection(self.documents.whole, count, chunks)
        view = self._with(selection)
        view.delimiter = mark = self.usual_delimiter
        if mark is not None and (lacking := self.whole.undelimited):
            places = selection.holding(selection.whole.locate(np.array(lacking)))
            view.delimiter = mark if (places == (0 if mark.leads else count - 1)).all() else None
        return view

    @property
    def renumbered(self) -> bool:
        """Whether users know these documents by the whole corpus's numbers. A plain split's parts count from 0."""
        return isinstance(self.documents, Selection)

    @property
    def numbering(self) -> Hashable:
        """Equal for corpora in which a number names the same document."""
        return self.whole.key, (self.whole if self.renumbered else self).documents.label

    def numbered(self, documents: Array) -> Array:
        """The numbers by which users know these documents."""
        return self.documents.in_whole(documents) if self.renumbered else documents

    def holding(self, numbers: Array) -> Array:
        """The documents that users know by one of these numbers."""
        return (
            self.documents.holding(numbers) if isinstance(self.documents, Selection) else numbers[numbers < len(self)]
        )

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
        """(first document, offsets) over all documents, a bounded number at a time, and at least once."""
        for first in range(0, max(len(self), 1), CHUNK):
            yield first, self.documents.starts(np.arange(first, min(first + CHUNK, len(self)) + 1))

    def runs(self, starts: Array, counts: Array) -> tuple[Array, Array, Array, Array]:
        """Where these ranges of tokens lie in the files, as `Tape.runs` gives it."""
        which, starts, counts = self.documents.on_tape(starts, counts)
        stretch, numbers, starts, counts = self.tape.runs(starts, counts)
        return which[stretch], numbers, starts, counts

    def read(self, starts: Array, counts: Array) -> Array:
        """A copy of these ranges of tokens, end to end."""
        return self.tape.read(*self.documents.on_tape(starts, counts)[1:])

    def trained(self, starts: Array, counts: Array) -> Array:
        """Whether each token of these ranges is trained on."""
        if self.loss_mask is None:
            return np.ones(counts.sum(), bool)
        return self.loss_mask.read(*self.documents.on_tape(starts, counts)[1:]) != 0

    def take(self, places: Array) -> Array:
        return self.tape.take(self.documents.on_tape(places, np.ones_like(places))[1])

    def items(self, indices: Array) -> list[Any]:
        starts, stops = self.documents.bounds(indices)
        return np.split(self.read(starts, stops - starts), np.cumsum(stops - starts))[:-1]

    def files_between(self, start: int, stop: int) -> list[str]:
        """The files that hold these tokens, which are of one document."""
        first = int(self.documents.on_tape(np.array([start]), np.array([stop - start]))[1][0])
        return self.tape.files_between(first, first + stop - start)

    def __repr__(self) -> str:
        return f"Corpus({self.name!r}, {self.count:,} tokens{self.documents.label})"


def clashing_tokenizers(corpora: Iterable[tuple[str, Tokens]]) -> str | None:
    """A warning that names two of these (description, corpus) pairs, if their tokenizers are known to differ."""
    known: dict[tuple[str, str | None], str] = {}
    for what, corpus in corpora:
        kept = {(m["tokenizer"], m.get("tokenizer_file")) for _, m in corpus.notes["manifests"] if m["tokenizer"]}
        named = {(shard.tokenizer, None) for shard in corpus.shards if shard.tokenizer and shard.format != "jaxstream"}
        for name, file in sorted(kept | named, key=str):
            for (other, other_file), whose in known.items():
                # A copy's name holds its hash. It tells tokenizers apart where the name is only a file's or a kind's.
                vague = file and other_file and (name == "vocabulary" or name.lower().endswith(".json"))
                if not (file and file == other_file) and (name != other or vague):
                    one, two = (f"{other} ({other_file})", f"{name} ({file})") if name == other else (other, name)
                    return (
                        f"{whose} was tokenized with {one}, and {what} with {two}, so one id may stand for two "
                        "tokens; prepare both with the same tokenizer"
                    )
            known.setdefault((name, file), what)
    return None


def _all_or_none(shards: list[Shard], what: str, has: list[bool]) -> None:
    if any(has) and not all(has):
        one, other = (shards[has.index(value)].tokens.file.url for value in (True, False))
        raise DataError(f"{one} has {what} and {other} does not; open them apart and mix them")
