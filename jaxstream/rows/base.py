"""`Rows`: the one type that every row transformation takes and gives."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.order.blocks import BlockShuffle, GroupShuffle
from jaxstream.order.ramp import Ramp
from jaxstream.order.sampler import Sampler
from jaxstream.order.samplers import RandomSampler
from jaxstream.order.shares import split_ranges
from jaxstream.rows.node import Node, Places
from jaxstream.rows.plan import Plan, Spec

if TYPE_CHECKING:
    from jaxstream.batches.base import Batches


class Rows(Node):
    """A sequence of rows, any of which is computed on demand: `rows[i]`, `len(rows)`.

    Each method returns new rows and reads nothing. (They import their subclasses late, as those import this.)
    """

    @abstractmethod
    def _plan(self, places: Places) -> Plan: ...

    @property
    def _parent(self) -> "Rows":
        parent = self._parents[0]
        assert isinstance(parent, Rows)
        return parent

    @property
    def _spec(self) -> dict[str, Spec]:
        """The shape and dtype of each field of one row."""
        return self._parent._spec

    @property
    def _filler(self) -> dict[str, Any]:
        """What filler rows hold, in the fields where that is not zero."""
        return self._parent._filler if self._parents else {}

    @property
    def _group_edges(self) -> Array | None:
        """Where the groups of rows that are decoded together start, if there are such groups."""
        return None

    def _check_batch(self, sizes: Ramp) -> None:
        """Refuses batch sizes other than those that these rows were laid out for."""

    def _epoch_size(self, action: str) -> int:
        if self._size is None:
            raise ValueError(f"cannot {action} endless rows; {action} them before repeat()")
        return self._size

    def shuffle(self, seed: int) -> "Rows":
        """A uniform shuffle, new in each epoch of a later `repeat`. O(1) time and memory a row."""
        return self.sample(RandomSampler(self._epoch_size("shuffle"), seed=seed))

    def shuffle_blocks(self, seed: int, *, streams: int, block: int | None = None) -> "Rows":
        """A shuffle that needs few requests: `streams` readers take turns, each going through shuffled blocks.

        With `streams` equal to the global batch size, a batch draws on that many blocks, and a host fetches only
        its own. A block is `block` neighbouring rows: by default 256, or a row group of a Parquet file.
        """
        size, edges = self._epoch_size("shuffle"), self._group_edges
        if block is None and edges is not None:
            return self.sample(GroupShuffle(size, seed=seed, streams=streams, edges=edges))
        block = 256 if block is None else checks.integer("block", block, 1)
        return self.sample(BlockShuffle(size, seed=seed, streams=streams, block=block))

    def sample(self, sampler: Any) -> "Rows":
        """The rows that a sampler picks, in its order. Takes anything that `Sampler.wrap` does, too."""
        from jaxstream.rows.reordered import Sampled

        size = self._epoch_size("sample")
        sampler = sampler if isinstance(sampler, Sampler) else Sampler.wrap(sampler, size)
        if sampler.num_records != size:
            raise ValueError(f"the sampler draws from {sampler.num_records} records, but there are {size} rows")
        return Sampled(self, sampler)

    def repeat(self, epochs: int | None = None) -> "Rows":
        """These rows `epochs` times over, or without end."""
        from jaxstream.rows.reordered import RepeatedRows

        return RepeatedRows(self, epochs)

    def split(self, weights: Iterable[float]) -> list["Rows"]:
        """Views of contiguous parts, one per weight. Each holds the same rows in every epoch."""
        from jaxstream.rows.reordered import Part

        return [Part(self, span) for span in split_ranges(self._epoch_size("split"), weights)]

    def map(self, fn: Callable[[Any], Any]) -> "Rows":
        """`fn(row)` for each row. It must be a pure function, and give the same shapes and dtypes every time."""
        from jaxstream.rows.mapped import Mapped

        return Mapped(self, fn, None)

    def random_map(self, fn: Callable[[Any, np.random.Generator], Any], seed: int) -> "Rows":
        """`fn(row, rng)` for each row, with a generator that depends only on seed, epoch and position."""
        from jaxstream.rows.mapped import Mapped

        return Mapped(self, fn, checks.random_seed(seed))

    def batch(self, size: int | Mapping[int, int], *, drop_remainder: bool = False) -> "Batches":
        """Global batches of `size` rows, or of {first step: size}. Filler rows complete the last one."""
        from jaxstream.batches.batched import Batched

        return Batched(self, Ramp(size), checks.flag("drop_remainder", drop_remainder))

    def __getitem__(self, index: int) -> Any:
        places = Places.first_epoch(np.array([checks.position("row", index, self._size)]))
        return self._plan(places).items(0, 1)[0]

    def __iter__(self) -> Iterator[Any]:
        for first in range(0, self._end, 256):
            positions = np.arange(first, min(first + 256, self._end))
            plan = self._plan(Places.first_epoch(positions))
            for row in range(len(positions)):
                yield from plan.items(row, row + 1)
