"""Rows that tell which of them were asked for, and a run of a loader over them. `main` is one host."""

import contextlib
import itertools
import re
import tempfile
import time
import types
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import jaxstream as js
from jaxstream.storage import files
from tests.storage.servers import Server
from tests.support import eventually

ROWS = 78
BATCH = 4
SEQ_LEN = 5000  # Too long for a request or a hint to step over a row.
AHEAD = 5  # More steps than a loader with prefetch=1 has read.


def token_rows(folder, url):
    """Row i is the token i throughout."""
    np.repeat(np.arange(ROWS + 1, dtype="<u2"), SEQ_LEN)[: ROWS * SEQ_LEN + 1].tofile(folder / "a.bin")
    corpus = js.open_tokens(url, dtype="uint16")
    assert corpus.fingerprint  # Its samples are read once, and are no part of a batch.
    return js.windows(corpus, SEQ_LEN)


def rows_in(start, stop):
    """Those that these bytes are, with the target that follows the last."""
    assert start % (2 * SEQ_LEN) == 0 and stop % (2 * SEQ_LEN) == 2
    return range(start // (2 * SEQ_LEN), stop // (2 * SEQ_LEN))


@contextlib.contextmanager
def from_a_source(folder, asked):
    class Source:
        def __len__(self):
            return ROWS

        def __getitem__(self, index):
            return {"inputs": np.array([index])}

        def prefetch(self, indices):
            asked.extend(indices)

    yield js.records(Source())


@contextlib.contextmanager
def from_a_disk(folder, asked):
    """Hints are given only while the process is reading from a disk, so it is told that it is."""
    blocks = itertools.count(time.monotonic_ns())
    advise = files.Map.advise  # Never a count that was seen before.

    def advised(self, start, stop):
        asked.extend(rows_in(start, stop))
        advise(self, start, stop)

    with (
        mock.patch("resource.getrusage", lambda _: types.SimpleNamespace(ru_inblock=next(blocks), ru_majflt=0)),
        mock.patch.object(files.Map, "advise", advised),
    ):
        yield token_rows(folder, folder / "a.bin")


@contextlib.contextmanager
def from_a_store(folder, asked):
    def requested(request, serve):
        first, last = map(int, re.findall(r"\d+", request.headers["Range"]))
        asked.extend(rows_in(first, last + 1))
        return serve()

    with Server(folder) as server:
        rows = token_rows(folder, f"{server.url}/a.bin")
        server.around = requested
        yield rows


KINDS = [from_a_source, from_a_disk, from_a_store]


def order(share=slice(None)):
    """Each step's rows in that share of the batch. The shuffle depends on nothing but their number."""
    return [
        batch["data"][share][batch["mask"][share]].tolist() for batch in js.records(range(ROWS)).shuffle(0).batch(BATCH)
    ]


def check_run(loader, asked, steps):
    """`steps` has the rows that this host is yet to get. Each must be asked for once, and well before it is read."""
    for step, batch in enumerate(loader):
        pairs = zip(batch["inputs"].addressable_shards, batch["mask"].addressable_shards, strict=True)
        got = [row for rows, real in pairs for row in np.asarray(rows.data)[np.asarray(real.data), 0].tolist()]
        assert got == steps[step]
        coming = set(itertools.chain(*steps[: step + AHEAD + 1]))
        eventually(lambda coming=coming: coming <= set(asked), 30)
    assert step == len(steps) - 1 and sorted(asked) == sorted(itertools.chain(*steps))


def main(start):
    host = jax.process_index()
    for kind in KINDS:
        asked = []
        with tempfile.TemporaryDirectory() as folder, kind(Path(folder), asked) as rows:
            with js.Loader(rows.shuffle(0).batch(BATCH), prefetch=1, start_step=start) as loader:
                check_run(loader, asked, order(slice(2 * host, 2 * host + 2))[start:])
            print(kind.__name__, "asked for", len(asked))
