"""`Loader`: batches as global `jax.Array`s, prefetched."""

import contextlib
import copy
import itertools
import json
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

import jax

from jaxstream import checks, perprocess, rules
from jaxstream.definitions.batches import Batches
from jaxstream.definitions.definition import node_of
from jaxstream.loader import hosts, state, streams
from jaxstream.loader.countahead import CountAhead
from jaxstream.loader.cursor import Cursor
from jaxstream.loader.feed import Feed, FeedOptions, Placed, Stats
from jaxstream.loader.libraries import Checkpointable, grain_dataset
from jaxstream.loader.schedule import Schedule
from jaxstream.loader.shardings import Shardings
from jaxstream.pipeline.node import refuse_streams
from jaxstream.saved import bookmarks
from jaxstream.storage import job
from jaxstream.storage.pool import each

_LONGEST_WAIT = 1e8  # Seconds. A queue refuses an endless timeout.


class Loader(Checkpointable):
    """An iterator that puts batches on the devices, ahead of the training loop.

    Each batch is a dict of global `jax.Array`s, and each host reads only the rows that its own devices hold. A field
    that JAX cannot hold, such as text or dates, stays a NumPy array, with `None` (or `NaT`) in other hosts' rows. No
    batch is read until the first `next` or `start_prefetch`. If a step fails, `next` raises its error and the loader
    stays at that step, so the next call tries it again. Use the loader in a `with` block, or call `close`.

    None of the options changes which rows a step holds, so a run may restart with other options, on other hosts.

    The loader's thread and workers also end when you drop it or press Ctrl-C. Prefer the start method `spawn` to
    `os.fork`. After a fork, a loader on CPU devices goes on in both processes, but with an accelerator, `next` in the
    child is an error.

    If steps take under 3 ms, and a batch has at most 256 KiB on this host, a long run soon places 16 batches in each
    transfer. It pauses once for each shape, while a function named `jaxstream_cut` compiles. With the extra `fast`,
    NumPy builds the same bits until the kernel is ready. `JAXSTREAM_KERNEL=1` waits for it, and `0` never uses it.

    The budget for blocks is a quarter of the machine's memory, or of its container's. Workers divide it, and so do the
    processes that MPI, torchrun or Slurm started on one machine. Each worker holds a copy of any arrays in memory.

    Args:
        batches: What to load, such as the result of `rows.batch(size)` or `js.bucketed`.
        sharding: Where the arrays go. One `NamedSharding` describes the axes `[batch, time, ...]`, and is fitted to
            fields of every rank, and to `steps`, `microbatches` and `time_major`. Only fields as long as the row have
            a time axis. A dict gives each field its own sharding, which is used as it is. By default, the batch is
            split over all axes of the mesh that `jax.set_mesh` has set, or else over all devices.
        start_step: The step of the first batch. Nothing before it is read. Unlike `set_state`, it does not check that
            the data is that of an earlier run.
        prefetch: How many batches a background thread keeps ready on the devices. With 0, each batch is read when it
            is asked for. If the loop is very quick, it holds more small batches than this, up to 16 MiB of them.
        workers: How many processes read the steps, in turn. They help when a `map` function holds the GIL. Each
            imports your script, so put its work under `if __name__ == "__main__":`.
        threads: How many threads run `map` functions, in this process or in each worker. They help when a function
            releases the GIL, as image decoders do. With 0, the thread that reads the batch runs them. Two or more also
            build large batches of local tokens side by side, unless there are workers. Sources are read on one thread.
        microbatches: A number M, to get arrays of shape `[M, batch / M, ...]` for gradient accumulation. A dict
            `{first step: M}` changes M during the run.
        steps: A number K, to get K steps at once, on a new first axis, for `jax.lax.scan`. `step` and states still
            count single steps. There are fewer at the end of the data, and before the shape of the batches changes.
        time_major: Whether to swap the batch axis with the one after it, which gives `[time, batch, ...]`.
        rewind: Whether each `for` loop after the first starts again at step 0, as an evaluation wants. Otherwise a
            new loop goes on from where the last one stopped, and is an error if that was the end.
        into: A function from the dict of placed arrays to what the loop should get, such as a tuple. It runs on the
            thread that calls `next`.
        warn_after: After a wait of this many seconds for one batch, a warning says what the loader is waiting for.

    Raises:
        ValueError: If a batch does not divide over the devices or into the microbatches. The message gives sizes
            that would divide over the devices.

    Examples:
        >>> batches = js.records({"x": np.arange(64)}).batch(16)
        >>> with js.Loader(batches) as loader:
        ...     first, second = next(loader), next(loader)
        ...     state = loader.get_state()
        >>> with js.Loader(batches) as loader:
        ...     loader.set_state(state)
        ...     [int(batch["x"].min()) for batch in loader]
        [32, 48]
    """

    def __init__(
        self,
        batches: Batches,
        sharding: Shardings = None,
        *,
        start_step: int = 0,
        prefetch: int = 2,
        workers: int = 0,
        threads: int = 0,
        microbatches: int | Mapping[int, int] | None = None,
        steps: int | None = None,
        time_major: bool = False,
        rewind: bool = False,
        into: Callable[[dict[str, Any]], Any] | None = None,
        warn_after: float = 30.0,
    ) -> None:
        if not isinstance(batches, Batches):
            raise TypeError(f"a Loader takes batches, not {type(batches).__name__}; call batch(size) on rows first")
        self._batches = node_of(batches)
        self._end = self._batches.end
        self._cursor = Cursor(checks.integer("start_step", start_step, 0, self._end))
        self._allowed = rules.allowed() | batches._allowed
        self._options = FeedOptions(
            checks.integer("prefetch", prefetch, 0, 4096),
            checks.integer("workers", workers, 0, 1024),
            checks.integer("threads", threads, 0, 1024),
            min(max(0.0, float(warn_after)), _LONGEST_WAIT),
            self._allowed,
        )
        if not (into is None or callable(into)):
            raise TypeError(f"into must be a function of a batch, such as lambda b: (b['x'], b['y']), not {into!r}")
        self._into = into
        self._rewind = checks.flag("rewind", rewind)
        if not isinstance(microbatches, Mapping | None):
            checks.integer("microbatches", microbatches, 1)
        stack = None if steps is None else checks.integer("steps", steps, 1)
        self._schedule = Schedule(self._batches, sharding, microbatches, checks.flag("time_major", time_major), stack)
        # At step 0 a state may yet be restored, so only the shapes at the end are certain to come.
        last = self._end // 2 if self._batches.size is None else self._end - 1
        self._schedule.check(min(self.step or last, self._end - 1))
        self._host_check = self._new_host_check()
        self._count_ahead = self._new_count_ahead()
        self._stats = Stats()
        self._closed = False
        self._warned: set[str] = set()
        self._copies: weakref.WeakSet[Loader] = weakref.WeakSet()

    @rules.remembering
    def _new_host_check(self) -> hosts.HostCheck | None:
        sharded = self._batches.traits.one_hosts
        holders = self._schedule.hosts
        if sharded and holders - {jax.process_index()}:
            raise ValueError(
                "these rows are one host's shard already, and the loader would shard them again and lose data; "
                "drop the distributed sampler and use shuffle(seed), the same on every host"
            )
        return hosts.check_for(self._batches, holders)

    def _new_count_ahead(self) -> CountAhead | None:
        return CountAhead(self._batches, self._schedule) if self._batches.traits.raw else None

    @property
    def step(self) -> int:
        """The step of the batch that `next` will give. Batches that have only been prefetched do not move it."""
        return self._cursor.step

    @property
    def specs(self) -> list[dict[str, Any]]:
        """Every shape of batch that the loader can give, so that a step can be compiled ahead for each.

        Each entry is a dict from field to `jax.ShapeDtypeStruct`, with its sharding, as it is before `into`. A field
        that stays in NumPy has only a `shape` and a `dtype`. With `steps`, a restore may change which shorter stacks
        there are.
        """
        return self._schedule.specs({self._cursor.first, 0} if self._rewind else {self._cursor.first})

    @property
    def stats(self) -> Stats:
        """A copy of this host's totals so far, which show whether the training loop waits for its data."""
        return replace(self._stats)

    def __len__(self) -> int:
        """How many times a whole pass yields, wherever the loader is in it. Endless batches raise `TypeError`."""
        if self._batches.size is None:
            refuse_streams(self._batches, "len", TypeError)
            raise TypeError("these batches repeat without end, so the loader has no length")
        return self._schedule.deliveries()

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        cursor = self._cursor
        if self._rewind:
            if cursor.asked:
                self._move(Cursor(0, checked=cursor.checked))
            return map(next, itertools.repeat(self))  # Not the loader, which `islice` or `enumerate` would rewind.
        if cursor.is_spent(self._end):
            raise ValueError(
                f"this loader has given all of its {self._end} steps, so another loop would get none; pass "
                "rewind=True to start again at each `for`, or repeat() the rows"
            )
        return self

    def __next__(self) -> Any:
        while True:
            cursor = self._cursor
            if cursor.process is not perprocess.current:
                cursor = self._move(Cursor(cursor.step))
            cursor.asked += 1
            with cursor.taking:
                try:
                    batch, placed = self._take(cursor)
                except BaseException as error:
                    cursor.stop()  # The step stays, so the next call tries it again.
                    if cursor is not self._cursor and isinstance(error, Exception | job.Cancelled):
                        continue
                    if isinstance(error, job.Cancelled):
                        raise ValueError("the loader was closed") from None
                    raise
            if cursor is self._cursor:  # Otherwise set_state came meanwhile, and this batch is of the old run.
                self._stats.batches += placed.steps
                self._stats.failed_rows += placed.failed_rows
                return batch

    def _take(self, cursor: Cursor) -> tuple[Any, Placed]:
        """Returns the cursor's batch, as the loop gets it and as the feed gave it, and moves the cursor on."""
        if not cursor.checked and not self._closed:
            if self._host_check is not None:
                self._host_check.before_reading(cursor.step)
            cursor.checked = True
        if cursor.step >= self._end:
            raise StopIteration
        if self._closed:
            raise ValueError("the loader is closed")
        began = time.perf_counter()
        try:
            placed = cursor.feed(self._new_feed).take(cursor.step)
            batch = placed.batch
            self._stats.wait_seconds += time.perf_counter() - began
            if self._host_check is not None:
                self._host_check.after_reading(batch)
            shaped = batch if self._into is None else self._into(batch)
        except StopIteration as error:  # From a user's function. It would end the loop as if the data had run out.
            raise RuntimeError(f"reading step {cursor.step} raised StopIteration") from error
        if self._count_ahead is not None:
            self._count_ahead.reached(cursor.step + placed.steps - 1)
        cursor.step += placed.steps
        return shaped, placed

    def _new_feed(self, step: int) -> Feed:
        steps = range(step, self._end)
        placement = self._schedule.fixed
        if placement is None:
            self._schedule.check(step)
            steps, placement = self._schedule.at(step)
        return Feed(self._batches, self._schedule, placement, steps, self._options, self._stats, self._warned)

    def _move(self, cursor: Cursor) -> Cursor:
        left = self._cursor
        if left.process is not perprocess.current:
            self._schedule.after_fork()
        self._cursor = cursor
        left.end()
        return cursor

    def start_prefetch(self) -> None:
        """Starts reading in the background and returns at once, so that batches load while the model compiles.

        Call it after `set_state`, which drops whatever has been prefetched. With `prefetch=0`, it reads no batch.
        """
        cursor = self._cursor
        with cursor.taking, contextlib.suppress(job.Cancelled):
            if cursor.step < self._end and not self._closed and cursor.process is perprocess.current:
                try:
                    cursor.feed(self._new_feed).start()
                except BaseException:
                    cursor.stop()
                    raise

    def to_grain(self) -> Any:
        """Returns a `grain.IterDataset` of these batches, for libraries that take one, such as Keras.

        Each of its iterators is a new loader with this one's options, which starts at this one's step and leaves this
        one where it is. They add to this loader's `stats`, and close when it does.
        """
        return grain_dataset(self._copy)

    def _copy(self) -> "Loader":
        loader = copy.copy(self)
        loader._cursor = Cursor(self.step)
        loader._count_ahead = self._new_count_ahead()
        loader._copies = weakref.WeakSet()
        self._copies.add(loader)
        return loader

    def get_state(self) -> dict[str, Any]:
        """Returns the loader's place in the run, to save with a checkpoint.

        The state is a small, new dict of plain JSON values. It holds the step, a description of what decided the
        steps before it, and the data's fingerprint. It is equal on every host, so one host can save it for all. The
        first call may read samples of files that have no manifest, to fingerprint them. If the job has one host, and
        that reads a `stream`, the state also holds the stream's bookmarks.

        Orbax's `v1` API can save the loader itself, with each host's bookmarks. So can Grain's `CheckpointSave`, but
        that restores only on the same number of hosts.
        """
        step = self.step
        saved = state.state_at(self._batches, step)
        streams.flush_bookmarks(self._batches)
        if self._batches.traits.raw and jax.process_count() == 1:
            saved[bookmarks.IN_STATE] = streams.bookmarks_at(self._batches, step)
        return saved

    def _host_files(self) -> dict[str, str]:
        if not self._batches.traits.raw or jax.process_count() == 1:
            return {}
        own = streams.bookmarks_at(self._batches, self.step)
        return {bookmarks.HOST_FILE.format(jax.process_index()): json.dumps(own)}

    def _read_host_files(self, directory: Any) -> None:
        files = list(directory.glob(bookmarks.HOST_FILE.format("*"))) if self._batches.traits.raw else []
        for text in each(lambda file: file.read_bytes(), files, concurrent=True):
            streams.restore_bookmarks(self._batches, text)

    def set_state(self, saved: Mapping[str, Any]) -> None:
        """Moves to the step of a saved state, without reading the steps before it.

        The hosts, the mesh and the loader's options may differ from those that saved the state. So may the batches,
        from the saved step on. Any thread may call this, and a `next` that is waiting then gives the saved step's
        batch.

        It compares definitions, and reads no old batch. So changed data is refused even where it has not been read yet,
        and the same batches defined in another way may be refused. `Batches.select` is not compared. A new
        `mask_documents` that starts before the saved step is accepted only if the state is of version 1, and none of
        its documents has come up.

        Args:
            saved: A dict from `get_state`, of this release or an earlier one.

        Raises:
            ValueError: If the state is damaged, or if these batches would not have given the same steps before the
                saved one. The message says what differs, and the loader stays where it was.
        """
        step = state.step_from(self._batches, saved)
        self._schedule.check(step)
        streams.restore_bookmarks(self._batches, saved.get(bookmarks.IN_STATE))
        self._move(Cursor(step))

    def check_hosts(self) -> None:
        """Checks that all hosts have the same definition of the batches, the same data and the same step.

        The first `next` compares definitions and steps by itself, but reads no data and waits only a few seconds. This
        also compares fingerprints of the data, and waits for every host, so all must call it at the same point.

        Raises:
            ValueError: On every host, if any of them differs. The message names the host and the difference.
        """
        hosts.check_all_hosts(self._batches, self.step)

    def close(self) -> None:
        """Ends the loader's threads and processes. `step`, `stats` and `get_state` still work afterwards."""
        self._closed = True
        self._cursor.end()
        if self._count_ahead is not None:
            self._count_ahead.close()
            streams.flush_bookmarks(self._batches)
        for loader in list(self._copies):
            loader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Loader({self._batches!r}, step={self.step})"
