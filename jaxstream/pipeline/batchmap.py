"""Users' functions over a host's rows of a batch, as whole arrays."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.gather.gather import Gather, filled
from jaxstream.gather.pieces import Frame, Pieces, Track
from jaxstream.gather.records import Computed
from jaxstream.order.arrays import offsets_of
from jaxstream.pipeline.batch import row_spec_of
from jaxstream.pipeline.map import function_name
from jaxstream.pipeline.maskfield import mask_field_of
from jaxstream.pipeline.node import Node, Places, distinct
from jaxstream.sources.fields import Spec, as_array, from_first, leaves_of

_SAMPLE = 3  # Rows on which the function is tried, to learn what it gives.

log = logging.getLogger("jaxstream")


def _rows_in(batch: dict[str, Any]) -> int:
    return next(iter(batch.values())).shape[0]


class BatchMapped(Node):
    def __init__(self, parent: Node, fn: Callable[[dict[str, Array]], Any]) -> None:
        self.parents, self.size, self.fn, self.name = [parent], parent.size, fn, function_name(fn)
        self._mask = mask_field_of(parent)
        sample = from_first(parent.end, self._sample) if parent.end else {}
        self._results = {
            frozenset(spec.items()): self._tried(spec, sample) for spec in distinct(map(row_spec_of, parent.specs))
        }

    def _sample(self, step: int) -> dict[str, Array]:
        places = Places.first_epoch(np.array([step]), lambda size: np.arange(min(size, _SAMPLE)))
        return Gather(self.parent.plan(places), 1).batch(0)

    def _tried(self, spec: dict[str, Spec], sample: dict[str, Array]) -> dict[str, Spec]:
        """What the function gives for rows of that shape. If the sample has another, filler stands in for numbers."""
        if row_spec_of(sample) != spec:
            count = _rows_in(sample) if sample else _SAMPLE
            objects = {n: a for n, a in sample.items() if a.dtype.hasobject and a.shape[1:] == spec[n].shape}
            frame = Frame(count, count, spec, self.parent.filler)
            with np.errstate(all="ignore"):
                return row_spec_of(self.apply({name: filled(frame, name) for name in spec} | objects))
        together, alone = (self.apply({n: a[rows].copy() for n, a in sample.items()}) for rows in np.s_[:, -1:])
        self.check(alone, row_spec_of(together))
        if moved := [name for name in together if not _alike(together[name][-1:], alone[name])]:
            log.warning(
                "%s gives a row another %r alone than beside others, so the batches will depend on the hosts; work "
                "across rows in the training step, and draw random numbers in random_map, before batch",
                self.name,
                moved[0],
            )
        return row_spec_of(together)

    def result_spec(self, spec: dict[str, Spec]) -> dict[str, Spec]:
        return self._results[frozenset(spec.items())]

    def apply(self, batch: dict[str, Array]) -> dict[str, Array]:
        """New arrays, among them the mark of real rows if the batch had one. The function may only narrow that."""
        count, given = _rows_in(batch), {id(array): array for array in batch.values()}
        real = batch[self._mask].copy() if self._mask in batch else None
        try:
            result = self.fn(batch)
        except Exception as error:
            error.add_note(f"jaxstream was applying {self.name} to {count} rows of a batch")
            raise
        if result is None:
            raise TypeError(f"{self.name} returned None; a function given to map must return the new batch")
        out = {}
        for name, value in leaves_of(result).items():
            array = as_array(value, name, lambda: f"the result of {self.name}")
            if array.shape[:1] != (count,):
                raise ValueError(
                    f"{self.name} gave field {name!r} the shape {list(array.shape)} for {count} rows; "
                    "the first axis must have an entry for each row that it is given"
                )
            # Any other array may be a buffer that is written again, after JAX has it.
            out[name] = array if given.pop(id(array), None) is not None else array.copy()
        if self._mask in out and (out[self._mask].ndim > 1 or out[self._mask].dtype != bool):
            raise ValueError(
                f"{self.name} gave a field {self._mask!r} that is not a boolean for each row, but that name marks "
                "filler rows; rename it, or give that mark another name, as in batch(size, mask_field='real')"
            )
        if real is not None:
            out[self._mask] = real & out.get(self._mask, True)
        if not out:
            raise ValueError(f"{self.name} gave no fields")
        return out

    def check(self, result: dict[str, Array], spec: dict[str, Spec]) -> None:
        if (found := row_spec_of(result)) != spec:
            name = min(name for name in found.keys() | spec.keys() if found.get(name) != spec.get(name))
            was, now = (f"{s[name].dtype}{list(s[name].shape)}" if name in s else "absent" for s in (spec, found))
            raise ValueError(
                f"in a row from {self.name}, field {name!r} was {was} at first and is now {now}; "
                "its fields, shapes and dtypes may depend on neither the values nor the number of rows"
            )

    @property
    def specs(self) -> list[dict[str, Spec]]:
        return distinct(map(self.spec_from, self.parent.specs))

    def spec_from(self, spec: dict[str, Spec]) -> dict[str, Spec]:
        """What the function makes of whole batches of that shape."""
        rows = self.result_spec(row_spec_of(spec))
        return {name: Spec((_rows_in(spec), *row.shape), row.dtype) for name, row in rows.items()}

    def plan(self, places: Places) -> Pieces:
        """Every row is a record of the results, filler rows too, since the function may give those other values."""
        inner = self.parent.plan(places)
        firsts = offsets_of(counts := [frame.count for frame in inner.frames])
        track = Track(_Results(self, inner, firsts), inner=replace(inner, place=firsts[inner.place] + inner.row))
        place, lines = np.arange(len(counts)).repeat(counts), np.arange(firsts[-1])
        pieces = Pieces.of(track, place=place, row=lines - firsts[place], record=lines)
        masks = inner[inner.masked > 0]  # They act before the function, and are kept, with no slots, for `explain`.
        pieces = pieces.with_entries([replace(masks, track=0 * masks.track, slots=0 * masks.slots)])
        return replace(pieces, frames=inner.frames).reframed(lambda f: replace(f, spec=self.result_spec(f.spec)))

    def history(self, count: int) -> dict[str, Any]:
        return {"map batches": self.name, "of": self.parent.history(count)}

    def __repr__(self) -> str:
        return f"{self.parent!r}.map({self.name})"


def _alike(one: Array, other: Array) -> bool:
    if one.dtype.kind in "fc":  # Sums may be taken in another order.
        return np.allclose(one, other, rtol=1e-2, atol=1e-3, equal_nan=True)
    return one.dtype.hasobject or one.tobytes() == other.tobytes()


class _Results(Computed):
    """Record firsts[place] + row is that row of the function's result for that step of `inner`."""

    def __init__(self, node: BatchMapped, inner: Pieces, firsts: Array) -> None:
        self._node, self._inner, self._firsts = node, inner, firsts
        self._gather = Gather(inner, len(inner.frames))

    def __len__(self) -> int:
        return int(self._firsts[-1])

    @property
    def fingerprint(self) -> str:
        return self._node.name

    def _located(self, indices: Array) -> tuple[Gather, int, Array | slice]:
        """For records of one step: a gather that reads no others, the step's place in it, and their rows."""
        place, inner = int(self._firsts.searchsorted(indices[0], "right")) - 1, self._inner
        if len(indices) == inner.frames[place].count:
            return self._gather, place, slice(None)
        rows = indices - self._firsts[place]
        return Gather(inner[(inner.place == place) & np.isin(inner.row, rows)], len(inner.frames)), place, rows

    def prefetch(self, indices: Array) -> None:
        gather, place, _ = self._located(indices)
        gather.fetch(place, place + 1)

    def items(self, indices: Array) -> list[Any]:
        raise TypeError("the rows of batches cannot be had one by one")

    def rows(self, indices: Array, frame: Frame, name: Callable[[int], str]) -> dict[str, Array]:
        gather, place, rows = self._located(indices)
        result = self._node.apply(gather.batch(place))
        self._node.check(result, self._node.result_spec(self._inner.frames[place].spec))
        return {name: array[rows] for name, array in result.items() if name in frame.spec or name == frame.mask}
