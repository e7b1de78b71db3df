"""Batches with something left out: fields, steps or documents."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.batches.base import Batches
from jaxstream.batches.part import Part, RowChoice, WrappedPart
from jaxstream.batches.staged import distinct
from jaxstream.checks import LIMIT, Array
from jaxstream.order.arrays import digest, offsets_of
from jaxstream.order.sampler import NoInverse
from jaxstream.rows.node import Hits, Places, Query, Usage, scaled
from jaxstream.rows.plan import Fields, Origins, Spec


def _listed(values: Array) -> Any:
    """For a saved state, which must stay small."""
    return values.tolist() if len(values) <= 16 else f"{len(values)} entries, hash {digest(values)}"


class Selected(Batches):
    def __init__(self, parent: Batches, fields: tuple[str, ...]) -> None:
        known = list(dict.fromkeys(name for spec in parent.specs for name in spec))
        if not fields:
            raise ValueError(f"select at least one of {known}")
        self.parent, self.fields = parent, tuple(checks.choice("field", name, known) for name in fields)

    @property
    def _size(self) -> int | None:
        return self.parent._size

    @property
    def specs(self) -> list[dict[str, Spec]]:
        return distinct({name: spec[name] for name in spec if name in self.fields} for spec in self.parent.specs)

    def _plan(self, steps: Places, choice: RowChoice) -> list[Part]:
        return [_SelectedPart(part, self.fields) for part in self.parent._plan(steps, choice)]

    def __repr__(self) -> str:
        return f"{self.parent!r}.select({', '.join(map(repr, self.fields))})"


class _SelectedPart(WrappedPart):
    def __init__(self, inner: Part, fields: tuple[str, ...]) -> None:
        super().__init__(inner)
        self._fields = fields

    def read(self, fields: Fields) -> dict[str, Array]:
        return self.inner.read(self._fields if fields is None else set(fields) & set(self._fields))


class Skipped(Batches):
    parent: Batches
    _runs: Array

    def __init__(self, parent: Batches, steps: range | Iterable[int | range]) -> None:
        if not isinstance(steps, Iterable):
            raise TypeError(f"skip takes a list or a range of steps, such as [{steps}] or range({steps})")
        runs = []
        for entry in [steps] if isinstance(steps, range) else steps:
            if isinstance(entry, range) and entry.step == 1:
                runs += [(entry.start, entry[-1])] if entry else []
            else:
                runs += [(step, step) for step in (entry if isinstance(entry, range) else [entry])]
        spans = [[checks.position("step", step, parent._size) for step in run] for run in runs]
        if isinstance(parent, Skipped):  # As one skip, so that a state restores however the skips were written.
            spans = [*parent._original(np.array(spans, np.int64)).tolist(), *(parent._runs - [0, 1]).tolist()]
            parent = parent.parent
        merged: list[list[int]] = []
        for first, last in sorted(spans):
            if merged and first <= merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], last + 1)
            else:
                merged.append([first, last + 1])
        self.parent, self._runs = parent, np.array(merged, np.int64).reshape(-1, 2)
        self._gone = offsets_of(self._runs[:, 1] - self._runs[:, 0])
        self._seams = self._runs[:, 0] - self._gone[:-1]

    @property
    def _size(self) -> int | None:
        return None if self.parent._size is None else self.parent._size - int(self._gone[-1])

    def _original(self, steps: Any) -> Any:
        return steps + self._gone[np.searchsorted(self._seams, steps, "right")]

    def _plan(self, steps: Places, choice: RowChoice) -> list[Part]:
        return self.parent._plan(steps.moved(self._original(steps.position)), choice)

    def _history(self, count: int) -> dict[str, Any]:
        epochs, last = self._in_epochs(count - 1)
        inner = self.parent._history(min(epochs * (self.parent._size or 0) + int(self._original(last)) + 1, LIMIT))
        runs = self._runs if epochs else self._runs[self._seams <= last]
        return {"skipped steps": _listed(runs), **self._wrapped(count), "of": inner} if len(runs) else inner

    def _usage(self, count: int) -> Usage:
        def within(steps: int) -> Usage:
            usage = self.parent._usage(int(self._original(steps - 1)) + 1 if steps else 0)
            for first, stop in self._runs[self._seams < steps].tolist():
                usage -= self.parent._usage(stop) - self.parent._usage(first)
            return usage

        epochs, rest = self._in_epochs(count)
        return within(rest) + (scaled(within(len(self)), epochs) if epochs else Counter())

    def _find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        if start >= stop:
            return Hits.join([])
        span = int(self._original(start)), int(self._original(stop - 1)) + 1
        hits = self.parent._find(query, source, epochs, *span).between(*span)
        edges = np.searchsorted(self._runs.ravel(), hits.position, "right")
        return hits._replace(position=hits.position - self._gone[edges // 2]).where(edges % 2 == 0)

    def __repr__(self) -> str:
        return f"{self.parent!r}.skip(<{self._gone[-1]} steps>)"


class Masked(Batches):
    def __init__(self, parent: Batches, documents: Array, from_step: int, source: str) -> None:
        self.parent, self.documents, self.from_step, self.source = parent, documents, from_step, source
        self._has_weights = all("weights" in spec and len(spec["weights"].shape) == 2 for spec in parent.specs)
        if not self._has_weights and not all("mask" in spec for spec in parent.specs):
            raise ValueError("documents are masked through the field 'weights' or 'mask'; select one of them too")

    @property
    def _size(self) -> int | None:
        return self.parent._size

    def _plan(self, steps: Places, choice: RowChoice) -> list[Part]:
        due = (steps.epoch * (self._size or 0) + steps.position >= self.from_step).tolist()
        planned = zip(self.parent._plan(steps, choice), due, strict=True)
        return [_MaskedPart(part, self) if masked else part for part, masked in planned]

    def _history(self, count: int) -> dict[str, Any]:
        """Lists only the documents that have come up, each with the first step and the times it was masked."""
        inner = self.parent._history(count)
        if count <= self.from_step or not len(self.documents) or not self:
            return inner
        stream = self.parent if self._size is None or count <= self._size else self.parent.repeat()
        try:
            if count >= LIMIT:
                raise NoInverse
            hits = stream._find(Query(self.documents, may_scan=False), self.source, _EPOCH_0, self.from_step, count)
            hits = hits.between(self.from_step, count)
            hits = hits.where(np.argsort(hits.position, kind="stable"))
            documents, first, times = np.unique(hits.document, return_index=True, return_counts=True)
            masked = np.column_stack([documents, hits.position[first], times])
        except NoInverse:  # A scan at every save would be too slow, so all of them count as having come up.
            masked = np.column_stack([self.documents, np.full(len(self.documents), self.from_step)])
        if not len(masked):
            return inner
        return {"masked [document, step, times]": _listed(masked), "masked source": self.source, "of": inner}

    def __repr__(self) -> str:
        return f"{self.parent!r}.mask_documents(<{len(self.documents)} documents>, from_step={self.from_step})"


_EPOCH_0 = np.zeros(1, np.int64)


class _MaskedPart(WrappedPart):
    def __init__(self, inner: Part, batches: Masked) -> None:
        super().__init__(inner)
        self._batches = batches

    def origins(self) -> list[Origins]:
        listed, tables = self._batches.documents, []
        for table in self.inner.origins():
            if table.source == self._batches.source:
                masked = listed.searchsorted(table.document, "right") > listed.searchsorted(table.document)
                table = replace(table, masked=masked if table.masked is None else masked | table.masked)
            tables.append(table)
        return tables

    def read(self, fields: Fields) -> dict[str, Array]:
        arrays = self.inner.read(fields)
        weights = [arrays[name] for name in ("weights", "subword_weights") if name in arrays]
        for table in self.origins():
            for i in [] if table.masked is None else np.flatnonzero(table.masked).tolist():
                place: Any = table.row[i]
                if table.slots is not None and self._batches._has_weights:
                    place = place, slice(table.slots[0][i], table.slots[1][i])
                elif "mask" in arrays:
                    arrays["mask"][place] = False
                for array in weights:
                    array[place] = 0
        return arrays
