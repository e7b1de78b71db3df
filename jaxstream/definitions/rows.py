"""`Rows`: the one type that every row transformation takes and gives."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxstream import checks, rules
from jaxstream.definitions.batches import Batches
from jaxstream.definitions.definition import Definition, node_of
from jaxstream.gather.gather import Gather
from jaxstream.inspecting.answers import check_answers_fit
from jaxstream.inspecting.leaks import parts_apart
from jaxstream.order.ramp import Ramp
from jaxstream.order.shares import split_ranges
from jaxstream.pipeline.batch import Batched
from jaxstream.pipeline.filtered import Filtered, filtered
from jaxstream.pipeline.lengths import shortened
from jaxstream.pipeline.map import mapped
from jaxstream.pipeline.node import Places, refuse_streams
from jaxstream.pipeline.paddedfields import with_padded_fields
from jaxstream.pipeline.sample import Sampled
from jaxstream.pipeline.split import Split
from jaxstream.samplers.blocks import BlockShuffle, GroupShuffle, WholeBlockShuffle
from jaxstream.samplers.plain import RandomSampler
from jaxstream.samplers.sampler import Sampler, repeats_indices


class Rows(Definition):
    """A sequence of examples, any of which is computed when it is asked for.

    Rows come from `windows`, `packed`, `padded`, `records`, `sequences`, `mix` and `concat`; do not call this class
    yourself. Each method returns new rows and leaves these as they are. The usual chain is `shuffle`, `repeat` and
    then `batch`.

    `rows[i]` gives one row, `len(rows)` counts them unless they are endless, and a `for` loop goes through them in
    order. A negative index is an error.

    Examples:
        >>> rows = js.records({"x": np.arange(10)})
        >>> len(rows), int(rows[3]["x"])
        (10, 3)
        >>> rows.shuffle(seed=0).repeat().batch(4)[1_000_000]["x"].shape
        (4,)
    """

    def _epoch_size(self, action: str) -> int:
        if self._node.size is None:
            refuse_streams(self._node, action)
            raise ValueError(f"cannot {action} endless rows; {action} them before repeat()")
        return self._node.size

    @rules.remembering
    def shuffle(self, seed: int) -> "Rows":
        """Returns the same rows in a random order, which is new in each epoch of a later `repeat`.

        The shuffle covers all the rows, and keeps no buffer or table, so it costs the same for any number of them. The
        rows must be finite, so shuffle before an endless `repeat`.

        Args:
            seed: Decides the order. It is an integer from 0 to 2**64 - 1, and must be the same on every host.

        Examples:
            >>> rows = js.records(range(5)).shuffle(seed=0)
            >>> list(rows.repeat(2))
            [1, 2, 0, 3, 4, 3, 1, 0, 2, 4]
        """
        sampler = RandomSampler(self._epoch_size("shuffle"), seed=seed)
        return Rows(Sampled((self._node,), sampler, shuffle_seed=sampler.seed))

    @rules.remembering
    def shuffle_blocks(self, seed: int, *, streams: int, block: int | None = None) -> "Rows":
        """Returns the same rows in a random order that keeps neighbours together, so that it needs few reads.

        Use this in place of `shuffle` for object stores, Parquet files and `packed(block=)`. The rows are cut into
        blocks, and the blocks are shuffled, anew in each epoch. Then several streams take turns to give a row, each
        going through its own blocks one after another.

        Args:
            seed: Decides the order.
            streams: How many blocks are being read at any time. If it is the global batch size, each row of a batch
                nearly always comes from another block, so that a host fetches little but its own blocks.
            block: The number of neighbouring rows in a block. By default a block is a row group of a Parquet file or a
                chunk of an array (which is then shuffled inside too), a block of `packed(block=)`, or else 256 rows.

        Examples:
            >>> list(js.records(range(8)).shuffle_blocks(seed=0, streams=2, block=4))
            [3, 7, 4, 0, 5, 1, 6, 2]
        """
        size = self._epoch_size("shuffle")
        if block is None and self._node.traits.block_starts is not None:
            own = self._node.traits.block_starts
            return self.sample(WholeBlockShuffle(size, seed=seed, streams=streams, block=own.step, first=own.start))
        if block is None and self._node.traits.block_edges is not None:
            return self.sample(GroupShuffle(size, seed=seed, streams=streams, edges=self._node.traits.block_edges))
        block = 256 if block is None else checks.integer("block", block, 1)
        return self.sample(BlockShuffle(size, seed=seed, streams=streams, block=block))

    @rules.remembering
    def sample(self, sampler: Any) -> "Rows":
        """Returns the rows that a sampler picks, in its order. Each epoch of a later `repeat` is the sampler's next.

        Args:
            sampler: A `Sampler` over as many records as there are rows here, or anything that `Sampler.wrap` takes.

        Examples:
            >>> rows = js.records(["a", "b", "c"])
            >>> list(rows.sample(js.SubsetSampler(3, indices=[2, 0])))
            ['c', 'a']
        """
        size = self._epoch_size("sample")
        sampler = sampler if isinstance(sampler, Sampler) else Sampler.wrap(sampler, size)
        return Rows(Sampled((self._node,), sampler, self._node.traits.random and repeats_indices(sampler)))

    @rules.remembering
    def repeat(self, epochs: float | None = None) -> "Rows":
        """Returns these rows several times over. Any shuffle or `random_map` before it is new in each epoch.

        When the result is batched, a batch may hold the end of one epoch and the start of the next. To end each epoch
        with a batch of its own, repeat the batches instead.

        Args:
            epochs: How many times, by default without end. It may be a fraction: 2.5 is two epochs and the first half
                of the third, to the nearest row.

        Examples:
            >>> list(js.records(range(4)).repeat(1.5))
            [0, 1, 2, 3, 0, 1]
        """
        return Rows(self._repeated(epochs))

    @rules.remembering
    def filter(self, keep: Any, *, columns: Iterable[str] | None = None) -> "Rows":
        """Returns the rows where `keep` is true, in their own order.

        They are chosen once, by this call, and each takes 8 bytes on every host. For a function that takes one pass,
        which is cached if the rows come from record files, until those, the function, or a value or local file that it
        names changes. The rows keep their groups for `shuffle_blocks`, and `explain` and `find` go on naming the
        original records. They must be finite, so filter before `repeat`.

        Args:
            keep: A boolean for each row, or a function that takes a dict with an array for each field, of many rows
                at a time, and returns a boolean for each of those. A row's answer must depend on that row alone. A
                list column, or an array that a `map` returns, comes as an array of objects with an array in each.
            columns: The fields that the function gets, by default all. Of a table, only these are read.

        Examples:
            >>> rows = js.records({"x": np.arange(6), "score": np.array([9, 1, 8, 2, 7, 3])})
            >>> good = rows.filter(lambda columns: columns["score"] > 5, columns=["score"])
            >>> good.batch(3)[0]["x"].tolist(), len(rows.filter(np.arange(6) < 2))
            ([0, 2, 4], 2)
        """
        self._epoch_size("filter")
        return Rows(filtered(self._node, keep, columns))

    @rules.remembering
    def split(self, weights: Iterable[float], *, seed: int | None = None) -> list["Rows"]:
        """Cuts the rows into parts, such as one for training and one for validation.

        Each part holds the same rows in every epoch. After a shuffle, those are a random share of the rows, and come in
        a new order in each epoch. No two parts may share a record or a document, except the one at the cut between
        unshuffled windows. So a split after `repeat`, or of shuffled windows, is refused, and a later part of
        `sequences` leaves out the rows that overlap the part before. To hold documents out, use `Corpus.split`.

        Args:
            weights: The relative sizes of the parts, such as `[9, 1]`.
            seed: Without it the parts are contiguous. With it they hold the rows that they would after `shuffle(seed)`,
                but as a `filter` does: in their own order, and with their groups for `shuffle_blocks`.

        Returns:
            A list of rows, with one entry for each weight.

        Examples:
            >>> train, held_out = js.records(range(8)).split([3, 1])
            >>> len(train), list(held_out)
            (6, [6, 7])
        """
        if not isinstance(weights, Iterable):
            raise TypeError(f"split takes a weight for each part, such as [9, 1], not {weights!r}")
        size = self._epoch_size("split")
        spans = split_ranges(size, weights)
        guarded = rules.applies("leak")
        drawn = self._node if seed is None else node_of(self.shuffle(seed))
        if guarded:
            spans = parts_apart(drawn, spans)
        if seed is None:
            return [Rows(Split((self._node,), span, size, reorders=guarded)) for span in spans]
        order = RandomSampler(size, seed=seed)
        return [Rows(Filtered((self._node,), np.sort(order.at(span)))) for span in spans]

    @rules.remembering
    def map(self, fn: Callable[[Any], Any], *, on_error: str = "raise") -> "Rows":
        """Returns rows that each hold the result of a function, such as one that decodes an image.

        The function runs whenever a row is read, and only on the host that needs the row. `batch` also tries it on the
        first rows, to learn the shapes, and refuses it if it draws random numbers of its own. To run it in parallel,
        give the `Loader` `threads` or `workers`.

        If the function raises on the first row, `batch` tries rows 1, 2, 4 and so on up to 2,048, and that error comes
        at its own step. Errors of the source, of files, of sockets and of memory are never masked, nor is a result of
        the wrong shape. `rows[i]` raises for a row that fails. A function may return one buffer again and again, but
        threads may not share it.

        Args:
            fn: Takes a row and returns the new one. The result must depend on the row alone, and must have the same
                fields, shapes and dtypes every time, except along the axes that `batch(pad=)` or `bucketed` pads. It
                may edit its argument.
            on_error: With `"raise"`, an error in `fn` is raised at its step. With `"mask"`, it is logged, and the row
                becomes a filler row of its batch. A failed read is raised all the same, and so is an error once `fn`
                has failed on more than a quarter of its recent rows.

        Examples:
            >>> rows = js.records({"x": np.arange(3)}).map(lambda row: {"y": 10 * row["x"]})
            >>> rows.batch(3)[0]["y"].tolist()
            [0, 10, 20]
        """
        return Rows(mapped(self._node, fn, None, _masks_errors(on_error)))

    @rules.remembering
    def random_map(
        self, fn: Callable[[Any, np.random.Generator], Any], seed: int, *, on_error: str = "raise"
    ) -> "Rows":
        """Works as `map` does, for a function that needs random numbers, such as one that crops an image.

        Each row gets its own generator, which depends only on the seed, the epoch and the row's position. So a restart
        draws the same numbers, on any number of hosts. A row that a sampler draws twice gets two generators.

        A new version of NumPy may change what the generator's methods draw.

        Args:
            fn: Takes a row and a `numpy.random.Generator`, and returns the new row. It must draw from no other
                generator, and the rules of `map` apply.
            seed: Decides the numbers. Each `random_map` of a chain needs its own.
            on_error: `"raise"` or `"mask"`, as in `map`.

        Examples:
            >>> noisy = js.records([0.0, 1.0]).random_map(lambda x, rng: x + rng.normal(), seed=0).repeat()
            >>> noisy[0] == noisy[0], noisy[0] == noisy[2]
            (True, False)
        """
        seed = checks.random_seed(seed)
        if seed in self._node.traits.seeds:
            rules.refuse(
                "same-seed",
                f"these rows have been through a random_map with the seed {seed} already, so the two would draw the "
                f"same numbers for each row; give this one another, such as seed={max(self._node.traits.seeds) + 1}",
            )
        return Rows(mapped(self._node, fn, seed, _masks_errors(on_error)))

    @rules.remembering
    def batch(
        self,
        size: int | Mapping[int, int],
        *,
        seq_len: int | Mapping[int, int] | None = None,
        pad: Mapping[str, int] | None = None,
        overlong: str = "error",
        drop_remainder: bool = False,
        mask_field: str = "mask",
    ) -> Batches:
        """Groups consecutive rows into batches, one for each training step.

        Every batch has its full size. If the rows run out, filler rows complete the last one, so that a jitted step
        sees no new shape. For records and for the results of `map`, this call reads the first row, to learn the shapes.

        Under `seq_len`, the parts of a long row stay together, and segment ids and positions start again in each.
        Windows with `lanes`, and rows that went through `map`, cannot be cut.

        Args:
            size: The number of rows in a batch, over all hosts together. A dict, `{first step: size}`, changes it
                during the run.
            seq_len: A shorter length for windows or packed documents, or a dict, `{first step: length}`. Define the
                rows at the longest length. A step takes whole rows and cuts each into equal parts, so the tokens come
                in one order whatever the schedule. Each length must divide the rows' own, and `size` counts the parts.
            pad: A length for each field whose first axis varies, such as a list column or what a `map` returns. The
                field is padded with zeros to that length, and `FIELD_lengths` says how many entries are its own.
            overlong: What happens to a field that is longer than `pad` says. `"error"` raises at its step,
                `"truncate"` keeps its start, and `"keep_end"` keeps its end.
            drop_remainder: Whether to leave out a last batch that would need filler rows.
            mask_field: The name of the boolean field that is true in real rows and false in filler rows. Change it if
                the rows have a `mask` of their own.

        Returns:
            Batches with the rows' fields, each with a new first axis, and with the field `mask_field`.

        Examples:
            >>> js.records({"x": np.arange(1, 4)}).batch(2)[1]
            {'x': array([3, 0]), 'mask': array([ True, False])}
            >>> batch = js.records([{"x": [7]}, {"x": [8, 9]}]).batch(2, pad={"x": 3})[0]
            >>> batch["x"].tolist(), batch["x_lengths"].tolist()
            ([[7, 0, 0], [8, 9, 0]], [1, 2])
            >>> rows = js.windows(js.write_tokens(folder / "nine", [range(9)]), 4)
            >>> [batch["targets"].tolist() for batch in rows.batch({0: 2, 1: 1}, seq_len={0: 2, 1: 4})]
            [[[1, 2], [3, 4]], [[5, 6, 7, 8]]]
        """
        sizes = Ramp(size)
        drop = checks.flag("drop_remainder", drop_remainder)
        if pad is not None and pad != {}:
            if seq_len is not None:
                raise ValueError("seq_len is for rows of tokens, and pad is for records; give one of them")
            return Batches(Batched((with_padded_fields(self._node, pad, overlong),), sizes, drop, mask_field))
        if overlong != "error":
            raise ValueError('overlong is for the fields in pad; give their lengths, as in pad={"history": 50}')
        if seq_len is None:
            return Batches(Batched((self._node,), sizes, drop, mask_field))
        batches = shortened(self._node, sizes, Ramp(seq_len, "seq_len"), drop, mask_field)
        lengths = [length for step, length in batches.lengths.periods if step < batches.end]
        check_answers_fit(self._node, batches.longest, lengths)
        return Batches(batches)

    def _gather(self, first: int, count: int) -> Gather:
        return Gather(self._node.plan(Places.first_epoch(np.arange(first, first + count))), count)

    def __getitem__(self, index: int) -> Any:
        return self._gather(checks.position("row", index, self._node.size), 1).items(np.arange(1))[0]

    def __iter__(self) -> Iterator[Any]:
        for first in range(0, self._node.end, 256):
            count = min(256, self._node.end - first)
            gather = self._gather(first, count)
            for place in np.arange(count)[:, None]:
                yield from gather.items(place)


def _masks_errors(on_error: str) -> bool:
    return checks.choice("on_error", on_error, ("raise", "mask")) == "mask"
