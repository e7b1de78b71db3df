"""`Batches`: a pure function from a step to a dict of arrays."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from jaxstream import checks, rules
from jaxstream.checks import LIMIT, Array
from jaxstream.definitions.definition import Definition, node_of
from jaxstream.inspecting.explain import Found, Occurrence, RowOrigin, by_row
from jaxstream.inspecting.joining import advise_on_new_fields, check_source_ids, check_tokenizers
from jaxstream.inspecting.marks import check_marks_kept
from jaxstream.inspecting.replay import check_no_replay
from jaxstream.order.gaps import Gaps
from jaxstream.perprocess import per_process
from jaxstream.pipeline.batchmap import batch_mapped
from jaxstream.pipeline.edits import Edited
from jaxstream.pipeline.hits import Query
from jaxstream.pipeline.keptfields import KeptFields
from jaxstream.pipeline.node import Places, leaves, refuse_streams
from jaxstream.pipeline.reader import Reader
from jaxstream.pipeline.stages import Chained
from jaxstream.sources.fields import Spec

MAX_LISTED = 2**25
"""The most steps, or runs of steps, that one `skip` takes, and the most documents that one `mask_documents` does."""


class Batches(Definition):
    """The batches of a run, one for each step. Any of them is computed from its step alone.

    Batches come from `Rows.batch`, `bucketed` and `mix`; do not call this class yourself. Each method that returns
    batches leaves these as they are. Give them to a `Loader` to have them prefetched and placed on devices.

    `batches[step]` is the whole batch of all hosts, as a dict of new NumPy arrays, and costs the same at a late step as
    at an early one. `len(batches)` counts the steps unless they are endless, and a `for` loop goes through them in
    order. A negative step is an error.

    Examples:
        >>> batches = js.records({"x": np.arange(6)}).batch(2)
        >>> len(batches), batches[2]["x"].tolist()
        (3, [4, 5])
    """

    @property
    def specs(self) -> list[dict[str, Spec]]:
        """Every shape that a batch can have, as a list of dicts from each field's name to its `shape` and `dtype`.

        There is one entry, unless buckets or a schedule change the shape from step to step.

        Examples:
            >>> (spec,) = js.records({"x": np.zeros((10, 3), np.float32)}).batch(4).specs
            >>> spec["x"].shape, spec["x"].dtype
            ((4, 3), dtype('float32'))
        """
        return self._node.specs()

    @property
    def num_steps(self) -> int | None:
        """The number of steps, or `None` if the batches are endless."""
        return self._node.size

    def __getitem__(self, step: int) -> dict[str, Array]:
        return self.read(step, slice(None))

    def read(self, step: int, rows: Any) -> dict[str, Array]:
        """Returns some rows of one batch, without computing the others. This is how a host gets its share.

        Args:
            step: The batch's number, from 0.
            rows: A slice, or a list of row numbers in the order in which you want them.

        Returns:
            A dict of new NumPy arrays, equal to those rows of `batches[step]`.

        Examples:
            >>> js.records({"x": np.arange(8)}).batch(4).read(1, [3, 0])["x"].tolist()
            [7, 4]
        """
        step = checks.position("step", step, self._node.size)
        if not isinstance(rows, slice):
            rows = checks.indices("rows", rows, LIMIT)
            if rows.ndim != 1:
                raise ValueError(f"rows must be a slice or a flat sequence, not of shape {rows.shape}")
        key = rows if isinstance(rows, slice) else rows.tobytes()
        # Taking the reader out while it is in use keeps threads apart.
        known, reader = self._last_read.pop("reader", (None, None))
        if reader is None or known != key:
            reader = Reader(self._node, partial(_choose, rows), ahead=False)
        _, arrays = reader.read(step)
        self._last_read["reader"] = (key, reader)
        return arrays

    @per_process
    def _last_read(self) -> dict[str, tuple[Any, Any]]:
        """The rows that `read` was last asked for, and their reader, which makes the following steps quick."""
        return {}

    def __iter__(self) -> Iterator[dict[str, Array]]:
        return Reader(self._node, np.arange, ahead=True).every_step()

    @rules.remembering
    def repeat(self, epochs: float | None = None) -> "Batches":
        """Returns these batches several times over. Any shuffle or `random_map` before it is new in each epoch.

        Each epoch ends with its own last batch, filler rows and all. To avoid those, repeat the rows instead.

        Args:
            epochs: How many times, by default without end. It may be a fraction, which is rounded to the nearest step.
        """
        return Batches(self._repeated(epochs))

    def then(self, later: "Batches", *, at: int | None = None) -> "Batches":
        """Returns batches that begin as these do, and go on with others.

        The later batches start from their own step 0, so this suits a stage on new data. They are refused if they
        would replay the start of an epoch that these have not finished, or would change what a token id or a
        `source_id` means.

        Args:
            later: The next stage. It must have the same fields and dtypes, but may have other shapes.
            at: The step at which `later` begins. By default that is the end of these batches, so endless ones need it.

        Examples:
            >>> first, later = js.records({"x": np.arange(4)}), js.records({"x": np.arange(10, 13)})
            >>> [batch["x"].tolist() for batch in first.batch(2).then(later.batch(3), at=1)]
            [[0, 1], [10, 11, 12]]
        """
        if not isinstance(later, Batches):
            raise TypeError(f"then() takes batches, not {type(later).__name__}; call batch() on it first")
        first = self._node
        second = node_of(later)
        if at is None and first.size is None:
            raise ValueError("the first stage is endless; give the step at which the next begins, as at=")
        at = first.end if at is None else checks.integer("at", at, 0, first.end)
        with rules.inherited(self, later):
            chained = Batches(Chained((first, second), at))
            if at and later:
                check_tokenizers({"first": first, "next": second}, "stage")
                check_source_ids([first, second], "stage")
                if rules.applies("replay"):
                    check_no_replay(first, at, second)
                advise_on_new_fields(first, second)
            return chained

    @rules.remembering
    def map(self, fn: Callable[[dict[str, Array]], Any]) -> "Batches":
        """Returns batches that each hold the result of a function of whole arrays.

        This is quicker than `Rows.map` for work that NumPy can do on many rows at once. The function is tried here on
        up to three rows, to learn the shapes that it gives.

        Args:
            fn: Takes a dict of one host's rows, filler rows among them, and returns the new dict. Hosts hold different
                rows, so it must treat each row on its own, and the result must depend on nothing else. It may edit its
                argument. `mask` is kept if it leaves that out, and it may set `mask` to false for more rows.

        Examples:
            >>> js.records({"x": np.arange(3)}).batch(2).map(lambda batch: {"y": 10 * batch["x"]})[1]
            {'y': array([20,  0]), 'mask': array([ True, False])}
        """
        return Batches(batch_mapped(self._node, fn))

    @rules.remembering
    def select(self, *fields: str) -> "Batches":
        """Returns batches with only some of the fields.

        That saves the work of making the others from tokens or arrays. A function given to `map` still gets its whole
        row. Where the batches hold padding, filler rows or anything masked, `targets` is refused without a field that
        marks those, such as `weights`.

        Args:
            *fields: The names of the fields to keep. `mask` too is kept only if it is named.

        Examples:
            >>> js.records({"x": np.arange(4), "y": np.ones(4)}).batch(2).select("x")[0]
            {'x': array([0, 1])}
        """
        kept = KeptFields((self._node,), fields)
        check_marks_kept(self._node, fields)
        return Batches(kept)

    @rules.remembering
    def skip(self, steps: range | Iterable[int | range]) -> "Batches":
        """Returns batches without some steps. The later steps move up, and keep their order.

        A saved state still restores if the steps that are skipped all lie ahead of it. A schedule or a stage that comes
        before this call in the definition counts the skipped steps too.

        Args:
            steps: A range of steps, or a list of steps and ranges. They count as these batches do, after any earlier
                `skip`.

        Examples:
            >>> batches = js.records({"x": np.arange(5)}).batch(1).skip(range(1, 3))
            >>> [batch["x"].tolist() for batch in batches]
            [[0], [3], [4]]
        """
        return Batches(self._edited.edited(_gaps_of(steps, self._size)))

    @rules.remembering
    def mask_documents(self, documents: Iterable[int], *, from_step: int, source: str | None = None) -> "Batches":
        """Returns batches in which some documents no longer count in the loss. No row moves.

        In windows and packed rows, a slot weighs 0 if its input or its target belongs to one of the documents, though
        the tokens stay in `inputs`. A packed pair loses its own slots. Any other row is lost whole, with `mask` false
        and `weights` of 0: a record, a sequence, and a padded or bucketed row. If a function or a source of your own
        would give that row, it is not read, and becomes a filler row.

        The mask acts before an earlier `map`, so labels that a function makes from `weights` show it. A row is lost
        whole if a function's result would not show it, and if `Rows.map` only hands `weights` on.

        Args:
            documents: The numbers of the documents or records, as `explain` gives them.
            from_step: The first step at which they are masked. For a saved state to restore, make it that state's step
                or a later one.
            source: In a mixture, the name of the source that the documents belong to.

        Examples:
            >>> corpus = js.write_tokens(folder / "two", [[1, 2, 3], [4, 5, 6, 7]])
            >>> batches = js.windows(corpus, 6).batch(1).mask_documents([0], from_step=0)
            >>> batches[0]["weights"].tolist()
            [[0.0, 0.0, 0.0, 1.0, 1.0, 1.0]]
        """
        if not isinstance(documents, Iterable):
            raise TypeError(f"mask_documents takes a list of documents, such as [{documents}]")
        name = self._source(source)
        listed = np.unique(self._documents(_listed(documents, "documents", "mask_documents"), name))
        return Batches(self._edited.mask(listed, checks.integer("from_step", from_step), name))

    def explain(self, step: int) -> list[RowOrigin]:
        """Says where each row of a batch comes from: its source, epoch, documents and files.

        It does not make the batch, and runs no function given to `map`. It looks the rows up in the indexes of
        documents, so token files that have no index are scanned for one the first time.

        Args:
            step: The batch's number, from 0.

        Returns:
            A `RowOrigin` for each row, in order. The filler rows that complete a batch are left out.

        Examples:
            >>> corpus = js.write_tokens(folder / "two", [[1, 2, 3], [4, 5, 6, 7]])
            >>> first, second = js.windows(corpus, 4).batch(2).explain(0)
            >>> first.documents, second.documents
            ([0, 1], [1])
            >>> [span.tokens().tolist() for span in first.spans]
            [[1, 2, 3], [4, 5]]
        """
        steps = Places.first_epoch(np.array([checks.position("step", step, self._node.size)]))
        return by_row(self._node.plan(steps))

    def find(self, document: int, steps: range | None = None, *, source: str | None = None) -> Found:
        """Says at which steps and rows a document or a record comes up.

        It runs the shuffles backwards, so its cost follows the number of epochs, not of steps. Weighted, PK and wrapped
        samplers and draws with replacement cannot be run backwards, so there it goes through the indices of every step.

        Args:
            document: The number of the document or record, as `explain` gives it.
            steps: A range of consecutive steps to look in. By default it is all of them, so endless batches need it.
            source: In a mixture, the name of the source that the document belongs to.

        Returns:
            A list of `(step, row)` pairs, in order, with one for each row that holds any of the document.

        Examples:
            >>> js.records({"x": np.arange(6)}).repeat().batch(4).find(5, range(3))
            [Occurrence(step=1, row=1), Occurrence(step=2, row=3)]
        """
        if steps is None and self._node.size is None:
            refuse_streams(self._node, "find")
            raise ValueError("these batches are endless; say where to look, as in steps=range(100_000)")
        if not isinstance(steps, range | None) or (steps and (steps.step != 1 or steps.start < 0)):
            raise ValueError(f"steps must be a range of consecutive steps, not {steps!r}")
        name = self._source(source)
        steps = range(self._node.end) if steps is None else steps
        query = Query(self._documents([checks.integer("document", document)], name))
        stop = min(steps.stop, self._node.end)
        found = Found()
        if steps.start < stop:
            hits = self._node.look_up(query, name, np.zeros(1, np.int64), steps.start, stop)
            found.extend(sorted(set(map(Occurrence, hits.position.tolist(), hits.row.tolist()))))
        found.scanned = query.search.scanned
        return found

    @property
    def _edited(self) -> Edited:
        """The node that takes one more skip or mask. Consecutive ones all go in one."""
        return self._node if isinstance(self._node, Edited) else Edited((self._node,))

    def _source(self, source: str | None) -> str:
        names = list(self._node.traits.layouts)
        if source is None and len(names) == 1:
            return names[0]
        if source and names == [""]:
            raise ValueError(f"source is {source!r}, but these batches are not a mixture; leave it out")
        if (source or "") not in names:
            raise ValueError(f"source is {source!r}; use one of {[name or None for name in names]}")
        return source or ""

    def _documents(self, documents: Any, source: str) -> Array:
        """Refuses numbers that the source does not have. A view's documents keep those of its whole corpus."""
        counts: list[int] = []
        for layout in self._node.traits.layouts[source]:
            for traits in (leaf.traits for leaf in leaves(layout)):
                numbered = [corpus.whole if corpus.renumbered else corpus for corpus in traits.corpora]
                counts += [LIMIT] if traits.raw else map(len, numbered or traits.sources)
        return checks.indices("documents", documents, max(counts))


def _listed(values: Iterable[Any], what: str, call: str) -> Any:
    """Returns the values as a sequence, having looked at no more of them than are allowed."""
    listed = (
        values[: MAX_LISTED + 1] if isinstance(values, range | np.ndarray) else list(islice(values, MAX_LISTED + 1))
    )
    _check_count(len(listed), what, call)
    return listed


def _check_count(count: int, what: str, call: str) -> None:
    if count > MAX_LISTED:
        raise ValueError(f"{call} takes at most {MAX_LISTED:,} {what}; to leave out more, select or split the data")


def _gaps_of(steps: range | Iterable[int | range], size: int | None) -> Gaps:
    if not isinstance(steps, Iterable):
        raise TypeError(f"skip takes a list or a range of steps, such as [{steps}] or range({steps})")
    runs = []
    strided = []
    separate = 0
    for entry in [steps] if isinstance(steps, range) else _listed(steps, "steps", "skip"):
        if not isinstance(entry, range):
            step = checks.position("step", entry, size)
            runs.append((step, step + 1))
        elif entry:
            first, last = sorted(checks.position("step", step, size) for step in (entry[0], entry[-1]))
            if abs(entry.step) == 1:
                runs.append((first, last + 1))
            else:
                separate += len(entry)
                _check_count(separate, "separate steps", "skip")
                strided.append(np.arange(first, last + 1, abs(entry.step))[:, None] + [0, 1])
    return Gaps(np.concatenate([np.array(runs, np.int64).reshape(-1, 2), *strided]))


def _choose(rows: Array | slice, size: int) -> Array:
    return np.arange(*rows.indices(size)) if isinstance(rows, slice) else checks.indices("rows", rows, size)
