import errno
import itertools
import json
import os
import pickle
import threading
from pathlib import Path

import numpy as np
import pytest

import jaxstream as js
from jaxstream.storage.backends.shortcut import Endpoint
from tests.rows.test_records import write_parquet
from tests.sources.test_formats import everything, megatron, written
from tests.storage.servers import Server, answer, s3_options
from tests.storage.test_requests import TOKENS, is_right, rows_at, senders
from tests.support import column, command, documents, eventually, finish, plain, restored, start_python, state_after

# The clients' connection pools are closed by the garbage collector.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")


def big_corpus(folder, delimited=True, count=1500):
    lengths = np.random.default_rng(0).integers(2, 1500, count)
    docs = ([*(np.arange(n) * 7 + i) % 50_000 + 3, 2] for i, n in enumerate(lengths))
    return js.write_tokens(folder, docs, eos_id=2 if delimited else None)


@pytest.mark.parametrize("name", ["megatron", "datatrove", "npy", "dolma", "llm.c"])
def test_formats_in_a_bucket_give_the_same_batches_and_fingerprint(tmp_path, bucket, name):
    url, store, client = bucket
    _, options = written(tmp_path, name, 30)
    client.put(f"{tmp_path}/", f"{url}/data/", recursive=True)
    local = js.open_tokens(tmp_path, **options)
    remote = js.open_tokens(f"{url}/data", store=store, **options)
    assert js.open_tokens(f"{url}/data/p*", store=store, **options).fingerprint == local.fingerprint
    for near, far in zip(everything(local), everything(remote), strict=True):
        assert [plain(batch) for batch in far] == [plain(batch) for batch in near]
        assert restored(pickle.loads(pickle.dumps(far)), state_after(near, 1)).step == 1


def test_prepare_reads_from_and_writes_to_a_bucket(tmp_path, bucket):
    url, store, client = bucket
    (tmp_path / "a.txt").write_text("".join(f"line {i}\n" for i in range(300)))
    client.put(str(tmp_path / "a.txt"), f"{url}/text/a.txt")
    flags = ["--store-options", json.dumps(store.options)]
    command("prepare", f"{url}/text", "-o", f"{url}/corpus", "--shard-bytes", 1000, "--workers", 2, *flags)
    js.prepare(tmp_path / "a.txt", tmp_path / "corpus", shard_bytes=1000, workers=1, progress=False)
    stored = {name.rpartition("/")[2]: data for name, data in client.cat(f"{url}/corpus/*").items()}
    assert stored == {path.name: path.read_bytes() for path in (tmp_path / "corpus").iterdir()}
    assert "are sound" in command("verify", f"{url}/corpus", *flags).output
    client.rm(f"{url}/corpus/{min(stored)}")
    with pytest.raises(js.DataError, match=f"{min(stored)} is missing"):
        js.open_tokens(f"{url}/corpus", store=store)


def test_parquet_records_from_a_bucket(tmp_path, bucket):
    url, store, client = bucket
    write_parquet(tmp_path / "a.parquet", 0, 60, row_group_size=10)
    client.put(str(tmp_path / "a.parquet"), f"{url}/a.parquet")
    rows = js.records(url, columns=["x"], store=store).shuffle_blocks(0, streams=2)
    assert column(rows.batch(8)) == column(js.records(tmp_path, columns=["x"]).shuffle_blocks(0, streams=2).batch(8))


@pytest.mark.parametrize("layout", ["delimited", "indexed", "megatron"])
def test_the_first_batch_needs_no_whole_index(tmp_path, web, layout):
    docs = [[*range(3, 3 + n), 2] for n in np.random.default_rng(0).integers(1, 30, 100_000)]
    if layout == "megatron":
        megatron(tmp_path, 0, docs)
    else:
        js.write_tokens(tmp_path / "p0", docs, eos_id=2 if layout == "delimited" else None)
    far, near = (js.windows(js.open_tokens(f"{root}/p0"), 256).shuffle(0).batch(8) for root in (web.url, tmp_path))
    assert plain(far[5]) == plain(near[5])
    assert web.sent < 100_000 * 8 / 8


def test_requests_are_made_ahead_and_at_once(tmp_path, web):
    big_corpus(tmp_path / "c")
    with js.Loader(js.windows(js.open_tokens(f"{web.url}/c"), 128).shuffle(0).batch(8), prefetch=1) as loader:
        web.delay = 0.3
        next(loader)
        eventually(lambda: web.requests > 8 * 5)
    assert web.most_busy > 16


@pytest.mark.parametrize("delimited", [True, False])
def test_a_host_fetches_little_more_than_its_own_rows(tmp_path, web, delimited):
    big_corpus(tmp_path / "c", delimited)
    batches = js.windows(js.open_tokens(f"{web.url}/c"), 1024).shuffle(0).batch(32)
    for step in range(len(batches)):
        batches.read(step, range(8, 16))
    assert web.sent < 1.15 * len(batches) * 8 * 1024 * 2


def test_the_block_shuffle_needs_far_fewer_requests(tmp_path, web):
    near = js.windows(big_corpus(tmp_path / "c"), 256).shuffle_blocks(0, streams=8).batch(8)
    far = js.windows(js.open_tokens(f"{web.url}/c"), 256).shuffle_blocks(0, streams=8).batch(8)
    assert all(np.array_equal(a["targets"], b["targets"]) for a, b in zip(far, near, strict=True))
    assert web.requests * 16 < len(far) * 8


@pytest.fixture(params=["http", "s3"])
def faulty(request, tmp_path):
    """A local corpus, a function that opens its remote copy, and the server in between."""
    local = js.write_tokens(tmp_path / "c", documents(60, 20))
    if request.param == "http":
        with Server(tmp_path) as server:
            yield local, lambda **options: js.open_tokens(f"{server.url}/c", store=js.Store(**options)), server
        return
    url, _, client = request.getfixturevalue("bucket")
    client.put(f"{tmp_path}/c/", f"{url}/c/", recursive=True)
    with Server(request.getfixturevalue("moto")) as server:
        reach = s3_options(server.url)
        yield local, lambda **options: js.open_tokens(f"{url}/c", store=js.Store(options=reach, **options)), server


def test_faults_change_no_batch(faulty):
    local, open_remote, server = faulty
    faults = [503, None, "reset", None, 429, None, "short", None, "cut", None, 500, None, "hang"]
    server.fault = lambda path: faults.pop(0) if faults else None
    far, near = (js.windows(corpus, 8).shuffle(0).batch(4) for corpus in (open_remote(timeout=4), local))
    assert [plain(far[step]) for step in range(8)] == [plain(near[step]) for step in range(8)]
    assert not faults


@pytest.mark.parametrize("fault", [403, "short"])
def test_a_lasting_fault_names_the_object_and_the_step_and_skips_nothing(faulty, fault):
    local, open_remote, server = faulty
    with js.Loader(js.windows(open_remote(attempts=2), 8).batch(4), start_step=3) as loader:
        server.fault = lambda path: fault if "tokens" in path else None
        with pytest.raises(OSError, match=r"(?s)\.tokens\.npy.*step 3"):
            next(loader)
        server.fault = lambda path: None
        assert plain(next(loader)) == plain(js.windows(local, 8).batch(4)[3])


def test_a_hung_request_is_named_in_the_warning_and_does_not_hold_up_close(tmp_path, web, caplog):
    big_corpus(tmp_path / "c", count=20)
    loader = js.Loader(js.windows(js.open_tokens(f"{web.url}/c"), 8).batch(4), warn_after=0.5)
    web.fault = lambda path: "hang"
    closer = threading.Thread(target=lambda: (eventually(lambda: "step 0" in caplog.text), loader.close()))
    closer.start()
    with pytest.raises(ValueError, match="closed"):
        next(loader)
    closer.join()
    assert ".tokens.npy" in caplog.text
    assert not [thread for thread in threading.enumerate() if thread.name == "jaxstream-prefetch"]


def test_a_server_that_ignores_ranges_is_refused(tmp_path, web):
    big_corpus(tmp_path / "c", count=20)
    web.ranges = False
    with pytest.raises(js.DataError, match="ignores byte ranges"):
        js.open_tokens(f"{web.url}/c")
    with pytest.raises(FileNotFoundError, match="nothing does not exist"):
        js.open_tokens(f"{web.url}/nothing")


def test_a_server_that_says_forbidden_for_what_it_lacks(tmp_path, web):
    np.arange(5, dtype="<u2").tofile(tmp_path / "a.bin")
    web.absent = 403
    for url in (f"{web.url}/a.bin", f"{web.url}/a.bin?signature=x.y"):
        assert js.open_tokens(url, dtype="uint16")[0].tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(PermissionError, match=r"b\.bin is denied"):
        js.open_tokens(f"{web.url}/b.bin", dtype="uint16")


def cached_sum(url, folder, cap=1 << 30):
    corpus = js.open_tokens(url, dtype="uint16", store=js.Store(cache_dir=folder, cache_bytes=cap))
    return sum(int(batch["targets"].sum()) for batch in js.windows(corpus, 50_000).batch(4))


def pages(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_the_disk_cache_serves_repeats_but_never_stale_or_damaged_pages(tmp_path, web):
    url = f"{web.url}/a.bin"
    cache = tmp_path / "cache"
    np.full(1_000_001, 3, "<u2").tofile(tmp_path / "a.bin")
    assert cached_sum(url, cache) == 3_000_000
    web.requests = 0
    assert cached_sum(url, cache) == 3_000_000 and web.requests == 0
    first, second, *_ = pages(cache)
    os.truncate(first, 1000)
    second.write_bytes(second.read_bytes()[:-2] + b"\xff\xff")
    assert cached_sum(url, cache) == 3_000_000 and 0 < web.requests <= 4
    opened = js.open_tokens(url, dtype="uint16", store=js.Store(cache_dir=tmp_path / "other"))
    np.full(1_000_001, 5, "<u2").tofile(tmp_path / "a.bin")
    assert cached_sum(url, cache) == 5_000_000
    with pytest.raises(js.DataError, match="has changed since it was opened"):
        opened[0]


@pytest.mark.parametrize("state", ["cannot be made", "empty", "holds one file"])
def test_a_read_only_cache_gives_one_warning_and_serves_what_it_has(tmp_path, web, caplog, monkeypatch, state):
    cache = tmp_path / "cache"
    for name in ("a.bin", "b.bin"):
        np.full(1_000_001, 3, "<u2").tofile(tmp_path / name)
    if state == "cannot be made":
        cache = tmp_path / "a.bin/cache"
    elif state == "empty":
        cache.mkdir()
    else:
        cached_sum(f"{web.url}/a.bin", cache)

    def refusing(call):
        def refused(path, *arguments, **options):
            if str(path).startswith(f"{tmp_path}/cache/"):
                raise PermissionError(errno.EACCES, "Permission denied", str(path))
            return call(path, *arguments, **options)

        return refused

    for owner, name in [(os, "mkdir"), (os, "utime"), (os, "unlink"), (Path, "write_bytes")]:
        monkeypatch.setattr(owner, name, refusing(getattr(owner, name)))  # A folder's mode would not stop root.
    if state == "holds one file":
        web.requests = 0
        assert cached_sum(f"{web.url}/a.bin", cache) == 3_000_000 and web.requests == 0 and not caplog.text
    assert cached_sum(f"{web.url}/b.bin", cache) == 3_000_000
    assert caplog.text.count("cannot write to the cache") == 1


def test_processes_share_the_cache_within_its_cap(tmp_path, web):
    tokens = np.arange(3_000_001) % 60_000
    tokens.astype("<u2").tofile(tmp_path / "a.bin")
    script = (
        "import sys, jaxstream as js\n"
        "store = js.Store(cache_dir=sys.argv[2], cache_bytes=2_000_000)\n"
        "rows = js.windows(js.open_tokens(sys.argv[1], dtype='uint16', store=store), 50_000)\n"
        "print(sum(int(batch['targets'].sum()) for batch in rows.shuffle(0).batch(4)))"
    )
    hosts = [start_python("-c", script, f"{web.url}/a.bin", tmp_path / "cache") for _ in range(3)]
    assert [int(finish(host)) for host in hosts] == [tokens[1:].sum()] * 3
    assert 1_000_000 < sum(page.stat().st_size for page in pages(tmp_path / "cache")) <= 2_000_000


def test_workers_read_remote_rows(tmp_path, web):
    near = js.windows(big_corpus(tmp_path / "c", count=20), 64).shuffle(0).batch(4)
    far = js.windows(js.open_tokens(f"{web.url}/c"), 64).shuffle(0).batch(4)
    with js.Loader(far, workers=1) as loader:
        assert [plain(batch) for batch in itertools.islice(loader, 5)] == [plain(near[step]) for step in range(5)]


def test_obstore_follows_a_bucket_to_its_region(bucket, s3_proxy):
    url, _, client = bucket
    server, store = s3_proxy
    client.pipe(f"{url}/a.bin", TOKENS.tobytes())
    moved = answer(301, b"<Error><Code>PermanentRedirect</Code></Error>", x_amz_bucket_region="eu-west-1")

    def in_europe(request, status, headers, data):
        if "/eu-west-1/" not in request.headers["Authorization"]:
            return moved
        return status, {**headers, "x-amz-bucket-region": "eu-west-1"}, data

    server.edit = in_europe
    rows = rows_at(f"{url}/a.bin", store())
    assert is_right(rows, 7)
    server.log.clear()
    assert is_right(rows, 99) and [by_s3fs for by_s3fs, *_ in senders(server)] == [False]


@pytest.mark.parametrize(
    ("url", "virtual", "bucket", "wanted"),
    [
        ("https://s3.amazonaws.com", False, "b", "https://b.s3.eu-west-1.amazonaws.com"),
        ("https://s3.us-east-2.amazonaws.com", False, "a.b", "https://s3.eu-west-1.amazonaws.com/a.b"),
        ("http://localhost:9000/under/", False, "b", "http://localhost:9000/under/b"),
        ("https://example.org", True, "b", "https://b.example.org"),
    ],
)
def test_the_address_of_a_bucket_that_obstore_is_given(url, virtual, bucket, wanted):
    assert Endpoint(url, "eu-west-1", virtual).of_bucket(bucket) == wanted
