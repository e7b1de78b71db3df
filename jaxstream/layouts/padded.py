"""`padded`: one document in each row."""

import logging
from collections.abc import Iterator, Mapping
from itertools import repeat
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import MAX_ID, Array
from jaxstream.corpus.corpus import Corpus, tokens_of
from jaxstream.gather.pieces import ROLES, Canvas, Pieces, Track, under
from jaxstream.layouts.base import MAX_SEQ_LEN, Layout, MeasuredRows, joint_filler, joint_spec, padding_id
from jaxstream.layouts.parts.overlong import for_census, warn_of_lost_answers, warn_of_lost_targets
from jaxstream.layouts.parts.parallel import check_parallel
from jaxstream.order.gaps import Gaps
from jaxstream.pipeline.node import Census, Hits, Places, Query
from jaxstream.sources.fields import Spec
from jaxstream.storage.indexcache import SortedIndex

log = logging.getLogger("jaxstream")


def padded(
    corpus: Corpus | Mapping[str, Corpus],
    length: int,
    *,
    side: str = "right",
    overlong: str = "error",
    pad_id: int | None = 0,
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
            start, and `"drop"` leaves out its row, with the row's documents from any parallel corpora.
        pad_id: The id that fills the unused slots. `None` takes each corpus's own.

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
    return MeasuredRows(Padded(corpus if isinstance(corpus, Mapping) else {"": corpus}, length, side, overlong, pad_id))


class Padded(Layout):
    """A lone corpus comes as a dict too, under the empty name."""

    def __init__(
        self, corpora: Mapping[str, Corpus], length: int, side: str, overlong: str, pad_id: int | None
    ) -> None:
        self._sources = {name: tokens_of(corpus, name or "corpus") for name, corpus in corpora.items()}
        self.leaf_sources = list(self._sources.values())
        self.length = checks.integer("length", length, 1, MAX_SEQ_LEN)
        self.side = checks.choice("side", side, ("right", "left"))
        self.overlong = checks.choice("overlong", overlong, ("error", "truncate", "drop"))
        check_parallel({f"corpus {name!r}": source for name, source in self._sources.items()})
        self._documents = checks.integer("the number of documents", len(self.corpora[0]), 0, MAX_ID)
        self._canvases: list[Canvas] = []
        for name, corpus in corpora.items():
            index_field = [] if self._canvases else [("record", "index")]  # The corpora share it.
            names = (*((role, under(name, role)) for role in ROLES), *index_field)
            self._canvases.append(Canvas(self.length, padding_id(corpus, pad_id), names))
        key = " ".join(source.cache_key() for source in self._sources.values())
        index = SortedIndex(f"padded {key} {self.length} {overlong}", self._overlong_rows, self.corpora[0].store)
        self._tokens, targets, targetless = index.tallies
        longer = index.values[np.arange(len(index.values))]
        if len(longer) and overlong == "error":
            raise ValueError(
                f"{len(longer)} documents have more than {self.length} tokens (the first is document {longer[0]}); "
                "raise the length, or pass overlong='truncate' or 'drop'"
            )
        self.lost = {"documents": len(longer), "targets": targets}
        warn_of_lost_targets(self.lost, overlong)
        if targetless:
            log.warning(
                "%d rows have a document of under two tokens, which has no target; select the others", targetless
            )
        for source in self._sources.values():
            warn_of_lost_answers(source, self.length, overlong, len(longer))
        self._dropped = Gaps(np.column_stack([longer, longer + 1]) if overlong == "drop" else ())
        self.size = self._documents - self._dropped.count

    def _overlong_rows(self) -> Iterator[tuple[Array, Array, list[int]]]:
        """For an index: those rows, and the tokens kept, the targets lost and the rows that lack a target."""
        for chunks in zip(*(source.offset_chunks() for source in self._sources.values()), strict=True):
            lengths = np.array([np.diff(offsets) for _, offsets in chunks])
            longer = (lengths > self.length).any(axis=0)
            kept = np.minimum(lengths, self.length) * ~(longer & (self.overlong == "drop"))
            lost = (lengths - 1).clip(0).sum() - (kept - 1).clip(0).sum()
            rows = chunks[0][0] + np.flatnonzero(longer)
            yield np.zeros_like(rows), rows, [int(kept.sum()), int(lost), int((lengths < 2).any(axis=0).sum())]

    @property
    def specs(self) -> list[dict[str, Spec]]:
        return [joint_spec(self._canvases, repeat(self.length))]

    @property
    def filler(self) -> Mapping[str, Any]:
        return joint_filler(self._canvases)

    def plan(self, places: Places) -> Pieces:
        documents, tables = self._dropped.original(places.position), []
        shared = {"place": np.arange(len(places)), "epoch": places.epoch, "record": documents}
        for source, canvas in zip(self._sources.values(), self._canvases, strict=True):
            start, stop = source.documents.bounds(documents)
            count = np.minimum(stop - start, self.length)
            column = (self.length - count) * (self.side == "left")
            tables.append(
                Pieces.of(Track(source, canvas), **shared, start=start, count=count, column=column, slots=count)
            )
        return Pieces.join(tables)

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        positions, kept = self._dropped.remaining(query.documents)
        return Hits.in_every_epoch(epochs, positions[kept], query.documents[kept])

    def history(self, count: int) -> dict[str, Any]:
        return {
            "rows": "padded",
            "data": {name: source.fingerprint for name, source in self._sources.items()},
            "documents": self._documents,
            "row length": self.length,
            "side": self.side,
            "pad_id": {name: canvas.pad_id for name, canvas in zip(self._sources, self._canvases, strict=True)},
            **({"overlong": self.overlong} if self.lost["documents"] else {}),
        }

    def census(self) -> Census:
        lost = for_census(self.lost, self.overlong)
        return Census("padded", self.end, self._tokens, self.end * self.length * len(self._sources), lost)

    def __repr__(self) -> str:
        corpora = self._sources.get("", self._sources)
        return f"padded({corpora!r}, {self.length}, side={self.side!r}, overlong={self.overlong!r})"
