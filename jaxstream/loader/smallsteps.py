"""Which batches wait in NumPy, so that the loop's own thread can place many of them at once.

That pays only for small batches in a quick loop. Any other loop has its batches placed one by one, by the feed's
thread, and never compiles anything. Either way the batches are the same.
"""

import contextlib
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxstream import perprocess
from jaxstream.checks import Array
from jaxstream.loader.cutting import BATCHES, BatchCutter, cutter_for, is_in_device_memory
from jaxstream.loader.placement import PlacedField, Placement
from jaxstream.pipeline.reader import Steps

ROOM = 6 << 20
"""The bytes of small batches at which the thread stops reading. One more read, and the copies on the devices, keep
them within 16 MiB."""
READ_BYTES = 2 << 20
"""The most that is read in one call."""
_LARGEST = 256 << 10  # The bytes of a batch that still counts as small.
_MOST_HELD = 256  # However small the batches are.
_AT_ONCE = 4 * BATCHES  # How many batches are read, or placed, at a time.

_QUICK = 0.003  # A loop whose steps take longer than this gives the thread time enough to place them one by one.
_TIMED = 32  # The loop's pace is judged over this many steps.
_WANTED = 64  # A cutter is compiled once it could have cut this many batches,
_WORTHWHILE = 1000  # and if those and the steps to come are at least this many, which repays the time.
_FEWEST = 4  # Fewer batches than this are placed one by one.


class Held(NamedTuple):
    """Some consecutive batches of one shape, in the dtypes that are delivered. Each array is [batches, ...]."""

    cutter: BatchCutter
    fields: dict[str, PlacedField]
    size: int
    length: int
    arrays: dict[str, Array]
    nbytes: int
    """What each batch counts for against `ROOM`."""

    @property
    def readable_at_once(self) -> int:
        """How many batches like these may be read in one call."""
        return min(_AT_ONCE, READ_BYTES // self.nbytes)

    def are_enough(self, count: int) -> bool:
        """Returns whether so many batches like these are as many as should be placed at a time."""
        return count >= _AT_ONCE or count * self.nbytes >= BATCHES * _LARGEST


class SmallSteps:
    """Judges one feed's pace and batches, on the feed's thread."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._since = time.monotonic()
        self._taken_then = 0
        self._is_quick = False
        self._cutters: dict[tuple[Any, ...], BatchCutter | None] = {}

    def is_quick(self, taken: int) -> bool:
        """Returns whether the loop has lately been quick, given how many batches it has taken in all."""
        now = time.monotonic()
        count = taken - self._taken_then
        if count >= _TIMED or now - self._since > _TIMED * _QUICK:
            self._is_quick = now - self._since < count * _QUICK
            self._since = now
            self._taken_then = taken
        return self._is_quick

    def held(self, read: Steps, to_come: int) -> Held | None:
        """Returns these batches ready to be cut, or None if they are to be placed now."""
        fields = self._placement.fields(read.size, read.arrays, outer=1)
        steps = next(iter(read.arrays.values())).shape[1] if self._placement.stacked else 1
        key = (steps, *fields.values())
        if key not in self._cutters:
            self._cutters[key] = self._cutter(list(fields.values()), steps)
        cutter = self._cutters[key]
        if cutter is None:
            return None
        # A host's rows are larger than its devices' parts if other hosts hold some of each row.
        nbytes = max(cutter.nbytes, sum(stack[0].nbytes for stack in read.arrays.values()), ROOM // _MOST_HELD)
        if nbytes > _LARGEST:
            return None
        cutter.wanted += read.length
        if not cutter.is_compiled and cutter.wanted >= max(_WANTED, _WORTHWHILE - to_come):
            self._cutters[key] = None
            with contextlib.suppress(Exception):  # Not every device can compile for every dtype that it can hold.
                cutter.compile()
                self._cutters[key] = cutter
        if cutter.is_compiled:
            with contextlib.suppress(Exception):  # Placed one by one, each batch raises only its own error.
                arrays = {name: field.narrowed(read.arrays[name]) for name, field in fields.items()}
                return Held(cutter, fields, read.size, read.length, arrays, nbytes)
        return None

    def _cutter(self, fields: list[PlacedField], steps: int) -> BatchCutter | None:
        if perprocess.is_forked:  # It may lack the threads on which JAX runs a call.
            return None
        if not all(field.sharding is not None and is_in_device_memory(field.sharding) for field in fields):
            return None  # The size of a batch of text is not known.
        cutter = cutter_for(tuple(field.spec(steps) for field in fields), self._placement.x64)
        return cutter if cutter.nbytes else None  # A host outside the mesh has nothing to place.


def placed_together(held: Sequence[Held], placement: Placement) -> list[list[dict[str, Any]]]:
    """Returns the batches of each entry, on the devices. Those of one shape are placed together, wherever they are."""
    alike = defaultdict(list)
    for number, entry in enumerate(held):
        alike[entry.cutter, *entry.fields].append(number)
    placed: list[Any] = [None] * len(held)
    for numbers in alike.values():
        batches = _placed([held[number] for number in numbers], placement)
        first = 0
        for number in numbers:
            placed[number] = batches[first : first + held[number].length]
            first += held[number].length
    return placed


def _placed(held: list[Held], placement: Placement) -> list[dict[str, Any]]:
    cutter, fields, size, _, arrays, _ = held[0]
    if len(held) > 1:
        arrays = {name: np.concatenate([entry.arrays[name] for entry in held]) for name in fields}
    count = sum(entry.length for entry in held)
    odd = count % BATCHES
    to_cut = count - odd if odd < _FEWEST else count
    cut = cutter.cut(list(fields.values()), [stack[:to_cut] for stack in arrays.values()])
    batches = [dict(zip(fields, batch, strict=True)) for batch in cut]
    for number in range(to_cut, count):
        batches.append(placement.put(size, {name: stack[number].copy() for name, stack in arrays.items()}))
    return batches
