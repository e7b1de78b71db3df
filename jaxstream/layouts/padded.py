"""`padded`: one document in each row."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from jaxstream import checks, rules
from jaxstream.checks import MAX_ID, Array
from jaxstream.corpus.corpus import Corpus, tokens_of
from jaxstream.corpus.tokens import Tokens
from jaxstream.gather.pieces import Pieces, SourceUse, TokenFields, under
from jaxstream.inspecting.joining import check_one_tokenizer
from jaxstream.inspecting.pairing import check_parallel
from jaxstream.layouts.base import MeasuredRows, document_fields
from jaxstream.layouts.overlong import Overlong, check_kept_ends, lost_to_length, unshifted
from jaxstream.order.gaps import Gaps
from jaxstream.pipeline.hits import Hits, Query
from jaxstream.pipeline.layout import MAX_SEQ_LEN, Census, Leaf, joint_spec, token_traits
from jaxstream.pipeline.node import Places, Specs
from jaxstream.pipeline.traits import Padding, Traits
from jaxstream.storage.indexcache import SortedIndex


def padded(
    corpus: Corpus | Mapping[str, Corpus],
    length: int,
    *,
    side: str = "right",
    overlong: str = "error",
    pad_id: int | None = 0,
    shift: bool = True,
) -> MeasuredRows:
    """Gives each document a row of its own, in the corpus's order.

    This suits scoring, preference pairs and prompts to generate from. The first call passes over the documents'
    lengths, and caches a list of those that are too long.

    Args:
        corpus: The documents, or a dict of parallel corpora. Row i of a dict holds document i of each corpus, under
            names such as `chosen/inputs`.
        length: The length of each row.
        side: Where the padding goes: on the `"right"` or on the `"left"`.
        overlong: What happens to a document of more than `length` tokens. `"error"` refuses it, `"truncate"` keeps its
            start, `"keep_end"` keeps its end, as suits a prompt, and `"drop"` leaves out its row, with the row's
            documents from any parallel corpora. Keeping an end that parts an answer from its prompt is refused.
        pad_id: The id that fills the unused slots. `None` takes each corpus's own.
        shift: If false, one field `tokens` takes the place of `inputs` and `targets`, and `weights` lines up with it.

    Returns:
        Rows with the fields of `windows`, and with `index`, the document's number in `corpus`. `inputs` holds the whole
            document, so its last token has no target. The rows' `fill` and `lost` say what the length cost.

    Examples:
        >>> corpus = js.write_tokens(folder / "one", [[5, 6, 7]])
        >>> row = js.padded(corpus, 4, side="left")[0]
        >>> row["inputs"].tolist(), row["targets"].tolist(), row["positions"].tolist()
        ([0, 5, 6, 7], [0, 6, 7, 0], [0, 0, 1, 2])
    """
    if isinstance(corpus, Mapping) and not (corpus and all(isinstance(name, str) and name for name in corpus)):
        raise TypeError("a dict of corpora needs one or more, each under a name, such as {'chosen': a, 'rejected': b}")
    corpora = corpus if isinstance(corpus, Mapping) else {"": corpus}
    sources = {name: tokens_of(one, name or "corpus") for name, one in corpora.items()}
    length = checks.integer("length", length, 1, MAX_SEQ_LEN)
    checks.choice("side", side, ("right", "left"))
    checks.choice("overlong", overlong, ("error", "truncate", "keep_end", "drop"))
    all_token_fields: list[TokenFields] = []
    for name, one in corpora.items():
        index_field = [] if all_token_fields else [("record", "index")]  # The corpora share it.
        fields = document_fields(one, length, pad_id, shift)
        names = (*((role, under(name, field)) for role, field in fields.names), *index_field)
        all_token_fields.append(replace(fields, names=names))
    with rules.inherited(*corpora.values()):
        described = {f"corpus {name!r}": source for name, source in sources.items()}
        check_parallel(described)
        check_one_tokenizer(list(described.items()))
        layout = Padded(sources, all_token_fields, length, side, overlong)
        return MeasuredRows(layout, lost_to_length(layout.loss, list(sources.values()), length, layout.shift))


class _Longer(NamedTuple):
    """The rows that have a document which does not fit, the tokens that all rows keep, and the targets that go."""

    rows: Array
    tokens: int
    lost_targets: int


@dataclass(frozen=True, eq=False, repr=False)
class Padded(Leaf):
    """A lone corpus comes as a dict too, under the empty name."""

    sources: Mapping[str, Tokens]
    all_token_fields: Sequence[TokenFields]
    length: int
    side: str
    overlong: str

    def __post_init__(self) -> None:
        checks.integer("the number of documents", len(self._first), 0, MAX_ID)
        longer = self._longer.rows
        if len(longer) and self.overlong == "error":
            raise ValueError(
                f"{len(longer)} documents have more than {self.length} tokens (the first is document {longer[0]}); "
                "raise the length, or pass overlong='truncate', 'keep_end' or 'drop'"
            )
        if len(longer) and self.overlong == "keep_end":
            for source in self.sources.values():
                check_kept_ends(source, self.length, self.shift)

    @property
    def shift(self) -> int:
        """How many of a row's tokens are not targets: 1, or 0 under `shift=False`."""
        return self.all_token_fields[0].shift

    @property
    def _first(self) -> Tokens:
        return next(iter(self.sources.values()))

    @cached_property
    def _longer(self) -> _Longer:
        key = " ".join(source.cache_key() for source in self.sources.values())
        key = f"padded rows {key} {self.length} {self.overlong}{unshifted(self.shift)}"
        index = SortedIndex(key, self._overlong_rows, self._first.store)
        return _Longer(index.values[np.arange(len(index.values))], *index.tallies)

    def _overlong_rows(self) -> Iterator[tuple[Array, Array, list[int]]]:
        """Yields, for an index, the rows and the counts of `_Longer`."""
        for chunks in zip(*(source.offset_chunks() for source in self.sources.values()), strict=True):
            lengths = np.array([np.diff(offsets) for _, offsets in chunks])
            longer = (lengths > self.length).any(axis=0)
            kept = np.minimum(lengths, self.length) * ~(longer & (self.overlong == "drop"))
            lost = (lengths - self.shift).clip(0).sum() - (kept - self.shift).clip(0).sum()
            rows = chunks[0][0] + np.flatnonzero(longer)
            yield np.zeros_like(rows), rows, [int(kept.sum()), int(lost)]

    @property
    def loss(self) -> Overlong:
        return Overlong(self.overlong, len(self._longer.rows), self._longer.lost_targets)

    @cached_property
    def _dropped(self) -> Gaps:
        rows = self._longer.rows
        return Gaps(np.column_stack([rows, rows + 1]) if self.overlong == "drop" else ())

    @cached_property
    def size(self) -> int:
        return len(self._first) - self._dropped.count

    def specs(self, within: range | None = None) -> Specs:
        return [joint_spec(self.all_token_fields, repeat(self.length))]

    def plan(self, places: Places) -> Pieces:
        documents = self._dropped.original(places.position)
        shared = {"place": np.arange(len(places)), "epoch": places.epoch, "record": documents}
        tables = []
        for source, token_fields in zip(self.sources.values(), self.all_token_fields, strict=True):
            start, stop = source.documents.bounds(documents)
            count = np.minimum(stop - start, self.length)
            if self.overlong == "keep_end":
                start = stop - count
            column = (self.length - count) * (self.side == "left")
            tables.append(
                Pieces.of(
                    SourceUse(source, token_fields), **shared, start=start, count=count, column=column, slots=count
                )
            )
        return Pieces.join(tables)

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        positions, kept = self._dropped.remaining(query.documents)
        return Hits.in_every_epoch(epochs, positions[kept], query.documents[kept])

    def history(self, count: int) -> dict[str, Any]:
        return {
            "rows": "padded",
            "data": dict(self.sources),
            "documents": len(self._first),
            "row length": self.length,
            "side": self.side,
            "pad_id": {
                name: token_fields.pad_id
                for name, token_fields in zip(self.sources, self.all_token_fields, strict=True)
            },
            **({"overlong": self.overlong} if self.loss.documents else {}),
            **({} if self.shift else {"shift": False}),
        }

    @property
    def traits(self) -> Traits:
        return token_traits(
            self, list(self.sources.values()), self.all_token_fields, lost=self.loss.lost, padding=Padding.ANY
        )

    def census(self) -> Census:
        return Census("padded", self.size, self._longer.tokens, self.size * self.length * len(self.sources))

    def __repr__(self) -> str:
        corpora = self.sources.get("", self.sources)
        shift = "" if self.shift else ", shift=False"
        return f"padded({corpora!r}, {self.length}, side={self.side!r}, overlong={self.overlong!r}{shift})"
