"""The sources whose records are what a user's function makes of the rows of another table of pieces."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.gather.calls import Calls
from jaxstream.gather.gather import Gather
from jaxstream.gather.masking import Computed, Masks, first_pieces, masked
from jaxstream.gather.pieces import DATA, FILLER, MASKED, Pieces
from jaxstream.order.arrays import offsets_of
from jaxstream.sources.fields import Spec
from jaxstream.sources.generators import DrawWatch
from jaxstream.sources.loaded import Call, Columns, Loaded
from jaxstream.storage import job


@dataclass(frozen=True, eq=False)
class Results(Computed):
    """Record i is `apply(i, row, name)` for the row at place i of the table `rows`. `name()` says which row it is.

    The results' spec is asked for only when it is needed, since it is learnt from one of them.
    """

    rows: Pieces
    count: int
    apply: Callable[[int, Any, Callable[[], str]], Any]
    get_spec: Callable[[], dict[str, Spec]]
    watch: DrawWatch

    runs_code = True

    @cached_property
    def _gather(self) -> Gather:
        return Gather(self.rows, self.count)

    def __len__(self) -> int:
        return self.count

    @property
    def spec(self) -> dict[str, Spec]:
        return self.get_spec()

    @property
    def status(self) -> Array:
        """The status of each record's piece. What is made of a row with no document is filler too."""
        status = np.full(self.count, DATA)
        status[self.rows.place[self.rows.status == FILLER]] = FILLER
        return status

    def hiding(self, records: Array, masks: Masks) -> "Results":
        partly = np.flatnonzero(masks.slots > 0)  # A row that is masked whole is not read.
        if not len(partly):
            return self
        held, which = first_pieces(self.rows.place, self.rows, records[partly])
        return replace(self, rows=masked(self.rows, which, masks.where(partly[held])))

    def first(self) -> Any:
        return self.records(np.arange(1)).items()[0]

    def prefetch(self, indices: Array) -> None:
        for run in np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1):  # A masked row leaves a gap.
            self._gather.fetch(run[0], run[-1] + 1)

    def records(self, indices: Array, fields: Collection[str] | None = None) -> Loaded:
        return Calls(indices, self._calls, self.watch)

    def _calls(self, indices: Array) -> list[Call]:
        rows = self._gather.calls(indices)
        return [partial(self._result, place, row) for place, row in zip(indices.tolist(), rows, strict=True)]

    def _result(self, place: int, row: Call) -> Any:
        job.current.get().check()
        return self.apply(place, row(), partial(self._gather.describe, place))


@dataclass(frozen=True, eq=False)
class BatchResults(Computed):
    """The rows of `apply(batch, spec)` for each step of the table `steps`, numbered through all the steps.

    `spec` is that of the batch's rows. The function gets whole batches, so the records are read a step at a time.
    """

    steps: Pieces
    apply: Callable[[dict[str, Array], dict[str, Spec]], dict[str, Array]]

    @cached_property
    def firsts(self) -> Array:
        """The first record of each step, and then the number of records."""
        return offsets_of([form.count for form in self.steps.forms])

    @cached_property
    def _gather(self) -> Gather:
        return Gather(self.steps, len(self.steps.forms))

    def __len__(self) -> int:
        return int(self.firsts[-1])

    @property
    def spec(self) -> dict[str, Spec]:
        """It is empty, because each step's form has its own."""
        return {}

    def lines(self, pieces: Pieces) -> Array:
        """Returns the record that each piece of those steps goes into."""
        return self.firsts[pieces.place] + pieces.row

    def hiding(self, records: Array, masks: Masks) -> "BatchResults":
        held, which = first_pieces(self.lines(self.steps), self.steps, records)
        steps = masked(self.steps, which, masks.where(held))
        # The function might fail on a bad record, so it gets filler instead. So does any such function before it.
        of_batches = np.array([use.inner is not None and not use.source.runs_code for use in steps.uses], bool)
        in_lost_row = np.isin(self.lines(steps), records[masks.status == FILLER])
        unread = in_lost_row & (steps.status == DATA) & ~of_batches[steps.use]
        return replace(self, steps=steps[~unread])

    def _place_of(self, indices: Array) -> int:
        """Returns the step whose rows these are."""
        return int(self.firsts.searchsorted(indices[0], "right")) - 1

    def prefetch(self, indices: Array) -> None:
        place = self._place_of(indices)
        self._gather.fetch(place, place + 1)

    def records(self, indices: Array, fields: Collection[str] | None = None) -> Loaded:
        """A row that the function's result marks as not real keeps the values that the function gave it."""
        place = self._place_of(indices)
        form = self.steps.forms[place]
        result = self.apply(self._gather.batch(place), form.spec)
        real = result.pop(form.mask_field, None)
        return Columns(result, status=None if real is None or real.all() else np.where(real, DATA, MASKED))
