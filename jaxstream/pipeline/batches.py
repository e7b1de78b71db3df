"""`Batches`: a pure function from a step to a dict of arrays."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import LIMIT, Array
from jaxstream.pipeline.advice import warn_of_lost_masks, warn_of_replay, warn_of_source_ids
from jaxstream.pipeline.batchmap import BatchMapped
from jaxstream.pipeline.definition import Definition, node_of
from jaxstream.pipeline.edits import Edited, Selected
from jaxstream.pipeline.node import Places, Query
from jaxstream.pipeline.provenance import Found, Occurrence, RowOrigin, by_row
from jaxstream.pipeline.reader import Reader
from jaxstream.pipeline.stages import Chained
from jaxstream.sources.fields import Spec


class Batches(Definition):
    """Global batches: `batches[step]` is a dict of new NumPy arrays, and costs the same at any step."""

    @property
    def specs(self) -> list[dict[str, Spec]]:
        """Every shape that a batch can have, as {field: (shape, dtype)}."""
        return self._node.specs

    @property
    def num_steps(self) -> int | None:
        """None if the batches are endless."""
        return self._node.size

    def __getitem__(self, step: int) -> dict[str, Array]:
        return self.read(step, slice(None))

    def read(self, step: int, rows: Any) -> dict[str, Array]:
        """Only those `rows` (indices or a slice) of the batch at `step`. No other row is read."""
        step = checks.position("step", step, self._node.size)
        if not isinstance(rows, slice):
            rows = checks.indices("rows", rows, LIMIT)
            if rows.ndim != 1:
                raise ValueError(f"rows must be a slice or a flat sequence, not of shape {rows.shape}")
        key = rows if isinstance(rows, slice) else rows.tobytes()
        # Taking the memo out while it is in use keeps threads apart.
        known, reader = self.__dict__.pop("_memo", (None, None))
        if reader is None or known != key:
            reader = Reader(self._node, partial(_choose, rows), ahead=False)
        _, arrays = reader.read(step)
        self.__dict__["_memo"] = key, reader
        return arrays

    def __iter__(self) -> Iterator[dict[str, Array]]:
        reader = Reader(self._node, np.arange, ahead=True)
        for step in range(self._node.end):
            yield reader.read(step)[1]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_memo"}

    def repeat(self, epochs: float | None = None) -> "Batches":
        """These batches `epochs` times over, which may be a fraction, or without end. Shuffles are new each epoch."""
        return Batches(self._repeated(epochs))

    def then(self, later: "Batches", *, at: int | None = None) -> "Batches":
        """These batches until step `at` (by default, their end), and then `later` from its own step 0.

        It warns if `later` would read again what these have read, or changes what `source_id` means.
        """
        if not isinstance(later, Batches):
            raise TypeError(f"then() takes batches, not {type(later).__name__}; call batch() on it first")
        stages = Chained(self._node, node_of(later), at)
        if stages.at and later:
            warn_of_replay(stages.first, stages.at, stages.later)
            warn_of_source_ids(stages.parents, "stage")
        return Batches(stages)

    def map(self, fn: Callable[[dict[str, Array]], Any]) -> "Batches":
        """`fn(batch)` gives each new batch. It gets one host's rows as whole arrays, filler rows among them.

        It must be pure and treat each row on its own, and may edit its argument. `mask` is kept if it leaves that
        out. It is tried here on a few rows, to learn its shapes.

        >>> js.records({"x": np.arange(3)}).batch(2).map(lambda batch: {"y": 10 * batch["x"]})[1]
        {'y': array([20,  0]), 'mask': array([ True, False])}
        """
        return Batches(BatchMapped(self._node, fn))

    def select(self, *fields: str) -> "Batches":
        """Only these fields. The others are never computed."""
        selected = Selected(self._node, fields)
        warn_of_lost_masks(selected)
        return Batches(selected)

    def skip(self, steps: range | Iterable[int | range]) -> "Batches":
        """Leaves out these steps. The later ones move up, in the same order."""
        return Batches(Edited.of(self._node).skip(steps))

    def mask_documents(self, documents: Iterable[int], *, from_step: int, source: str | None = None) -> "Batches":
        """Takes these documents out of the loss from `from_step` on. No row moves.

        In windows and packed rows, a slot weighs 0 if its input or its target is theirs. A packed pair
        loses its own slots. A record, a padded or bucketed row, or a row that went through `map` is lost whole:
        `mask` is false and `weights` are 0. If a function or a source of your own would give the row, it is not
        read, and becomes a filler row.
        """
        listed = np.unique(checks.indices("documents", list(documents), LIMIT))
        self._check_documents(listed, self._source(source))
        return Batches(Edited.of(self._node).mask(listed, checks.integer("from_step", from_step), self._source(source)))

    def explain(self, step: int) -> list[RowOrigin]:
        """Each real row's source, epoch, documents, token spans and files. It reads indexes only."""
        steps = Places.first_epoch(np.array([checks.position("step", step, self._node.size)]))
        return by_row(self._node.plan(steps))

    def find(self, document: int, steps: range | None = None, *, source: str | None = None) -> Found:
        """Every (step, row) that holds part of a document or record, by inverting the shuffles.

        `steps` defaults to all, so endless batches need it. A mixture needs the `source`'s name.
        """
        if steps is None and self._node.size is None:
            raise ValueError("these batches are endless; say where to look, as in steps=range(100_000)")
        if not isinstance(steps, range | None) or (steps and (steps.step != 1 or steps.start < 0)):
            raise ValueError(f"steps must be a range of consecutive steps, not {steps!r}")
        start, stop = (
            (0, self._node.end)
            if steps is None
            else (min(steps.start, self._node.end), min(steps.stop, self._node.end))
        )
        query, name = Query(np.array([checks.integer("document", document)])), self._source(source)
        self._check_documents(query.documents, name)
        found = Found()
        if start < stop:
            hits = self._node.look_up(query, name, np.zeros(1, np.int64), start, stop).between(start, stop)
            found.extend(sorted(set(map(Occurrence, hits.position.tolist(), hits.row.tolist()))))
        found.scanned = query.scanned
        return found

    def _source(self, source: str | None) -> str:
        names = list(self._node.layouts())
        if source is None and len(names) == 1:
            return names[0]
        if (source or "") not in names:
            raise ValueError(f"source is {source!r}; use one of {[name or None for name in names]}")
        return source or ""

    def _check_documents(self, documents: Array, source: str) -> None:
        leaves = [leaf for layout in self._node.layouts()[source] for leaf in layout.leaves()]
        wholes = [len(corpus.whole) for leaf in leaves for corpus in leaf.corpora if corpus.renumbered]
        own = [leaf.documents for leaf in leaves if not leaf.corpora or not all(c.renumbered for c in leaf.corpora)]
        checks.indices("documents", documents, max(wholes + own))


def _choose(rows: Array | slice, size: int) -> Array:
    return np.arange(*rows.indices(size)) if isinstance(rows, slice) else checks.indices("rows", rows, size)
