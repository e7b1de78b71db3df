"""With `threads`, large batches of tokens are built side by side."""

import threading

import numpy as np
import pytest

import jaxstream as js
from tests.loader.test_loader import our_threads
from tests.support import corpus_in, eventually, one_device

pytestmark = pytest.mark.usefixtures("either_gather")


def assert_equal(batch, expected):
    assert batch.keys() == expected.keys() and all(np.array_equal(batch[name], expected[name]) for name in batch)


@pytest.mark.parametrize("threads", [2, 5])
def test_the_batches_and_the_bytes_read_are_the_same(tmp_path, threads):
    rng = np.random.default_rng(0)
    corpus = corpus_in(tmp_path, [[*rng.integers(2, 999, n), 1] for n in rng.integers(0, 900, 600)], eos_id=1)
    rows = js.mix({"w": js.windows(corpus, 512).shuffle(0), "p": js.packed(corpus, 512)}, {"w": 1, "p": 1})
    batches = rows.batch({0: 64, 9: 80}).mask_documents([5, 300], source="w", from_step=0)
    with js.Loader(batches, threads=threads) as loader, js.Loader(batches) as alone:
        names = set()
        for batch, expected in zip(loader, alone, strict=True):
            names.update(thread.name for thread in our_threads())
            assert_equal(batch, expected)
    assert "jaxstream-fill" in names and loader.stats.bytes_read == alone.stats.bytes_read
    eventually(lambda: not our_threads())


def test_a_bad_id_is_raised_at_its_own_step(tmp_path):
    tokens = np.ones(8 << 15, np.int32)
    tokens[(3 << 15) + 9] = -1
    np.save(tmp_path / "a.npy", tokens)
    with js.Loader(js.windows(js.open_tokens(tmp_path), 512).batch(64), threads=3) as loader:
        for _ in range(3):
            next(loader)
        with pytest.raises(js.DataError, match=r"(?s)holds the id -1.*step 3"):
            next(loader)
        assert loader.step == 3


def test_a_users_source_beside_them_stays_on_one_thread(tmp_path):
    windows = js.windows(corpus_in(tmp_path, [np.arange(300_000) % 999]), 512)
    row = windows[0]
    readers = []

    class Source:
        def __len__(self):
            return 50

        def __getitem__(self, index):
            readers.append(threading.current_thread().name)
            return row

    batches = js.mix({"w": windows, "own": js.records(Source())}, {"w": 19, "own": 1}).batch(80)
    expected = list(batches)
    readers.clear()
    with js.Loader(batches, one_device(), threads=2) as loader:
        for batch, one in zip(loader, expected, strict=True):
            assert_equal(batch, one)
    assert set(readers) == {"jaxstream-prefetch"}
