"""Starts that do not grow with the shards, and what one host learns for the next."""

import tempfile
import zlib

import numpy as np
import pytest

import jaxstream as js
from tests.sources.test_formats import WRITERS, everything
from tests.storage.servers import answer
from tests.support import documents, finish, plain, start_python

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture
def empty_host(tmp_path, monkeypatch):
    return lambda: monkeypatch.setenv("JAXSTREAM_CACHE", tempfile.mkdtemp(dir=tmp_path))


def test_the_requests_before_the_first_batch_do_not_grow_with_our_shards(tmp_path, web):
    counts = []
    packing = []
    for shards in (10, 80):
        js.write_tokens(tmp_path / str(shards), [[5] * 63 + [2]] * shards, eos_id=2, shard_tokens=64)
        web.log.clear()
        corpus = js.open_tokens(f"{web.url}/{shards}")
        assert js.windows(corpus, 16).shuffle_blocks(0, streams=4, block=8).batch(4)[0]["mask"].all()
        assert corpus.fingerprint == js.open_tokens(tmp_path / str(shards)).fingerprint
        counts.append(len(web.log))
        web.log.clear()
        rows = js.packed(js.open_tokens(f"{web.url}/{shards}"), 8, block=4)
        assert rows.shuffle_blocks(0, streams=2).batch(2)[0]["mask"].all()
        packing.append(len(web.log))
    # Four to open. Then two for each row, or up to three for each block, and for the last, which gives the length.
    assert max(counts) <= 4 + 2 * 4 and max(packing) <= 4 + 3 * 3


def test_small_shards_cost_a_request_each_and_are_asked_for_together(tmp_path, web):
    near = js.write_tokens(tmp_path / "c", documents(400, 30, eos=2), eos_id=2, shard_tokens=100)
    far = js.open_tokens(f"{web.url}/c")
    web.log.clear()
    web.delay = 0.3
    assert [plain(batch) for batch in js.windows(far, 50).batch(2)] == [plain(b) for b in js.windows(near, 50).batch(2)]
    assert len(web.log) < 1.1 * len(list((tmp_path / "c").glob("*.tokens.npy"))) and web.most_busy > 14


class Shards:
    """Twelve files of another format in a bucket, with a local copy."""

    def __init__(self, tmp_path, bucket, s3_proxy, name):
        self.url, _, self.client = bucket
        self.server, self.store = s3_proxy
        self.write, self.options = WRITERS[name]
        self.folder = tmp_path / "data"
        self.folder.mkdir()
        for part in range(12):
            self.put(part, documents(4, 20, seed=part, eos=2))

    def put(self, part, docs):
        self.write(self.folder, part, docs)
        for path in self.folder.glob(f"p{part}.*"):
            self.client.pipe(f"{self.url}/data/{path.name}", path.read_bytes())

    def start(self, index_dir):
        """The requests of a start, up to the point where the batches are defined. They must be the local ones."""
        self.server.log.clear()
        corpus = js.open_tokens(f"{self.url}/data", store=self.store(index_dir=index_dir), **self.options)
        fingerprint = corpus.fingerprint
        defined = everything(corpus)
        asked = [(command, path) for command, path, _ in self.server.log]
        local = js.open_tokens(self.folder, **self.options)
        assert fingerprint == local.fingerprint
        assert [plain(batches[1]) for batches in defined] == [plain(batches[1]) for batches in everything(local)]
        return asked


def of_data(requests):
    return [path for command, path in requests if "/data/p" in path]


@pytest.mark.parametrize(("name", "place"), [("megatron", "bucket"), ("dolma", "bucket"), ("headerless", "folder")])
def test_a_second_empty_host_reads_none_of_the_files_to_start(tmp_path, bucket, s3_proxy, empty_host, name, place):
    shards = Shards(tmp_path, bucket, s3_proxy, name)
    index_dir = f"{shards.url}/indexes" if place == "bucket" else tmp_path / "shared"
    empty_host()
    assert len(of_data(shards.start(index_dir))) > 24
    empty_host()
    second = shards.start(index_dir)
    assert not of_data(second) and len(second) <= 14 and "PUT" not in dict(second)


def test_a_stale_or_damaged_entry_is_not_used_and_is_replaced(tmp_path, bucket, s3_proxy, empty_host):
    shards = Shards(tmp_path, bucket, s3_proxy, "headerless")
    index_dir = f"{shards.url}/indexes"
    shards.start(index_dir)
    shards.put(3, documents(4, 20, seed=3, eos=2)[::-1])  # The same size, with other documents.
    empty_host()
    assert of_data(shards.start(index_dir))
    names = shards.client.ls(index_dir)
    harms = [lambda b: b[:9] + bytes([b[9] ^ 1]) + b[10:], lambda b: b[:-8], lambda b: b""]
    for number, name in enumerate(names):
        shards.client.pipe(name, harms[number % 3](shards.client.cat(name)))
    for must_read in (True, False):
        empty_host()
        assert bool(of_data(shards.start(index_dir))) == must_read


def test_a_bucket_that_refuses_uploads_costs_only_a_warning(tmp_path, bucket, s3_proxy, caplog, monkeypatch):
    url, _, client = bucket
    server, store = s3_proxy
    monkeypatch.setenv("JAXSTREAM_CACHE", f"{url}/indexes")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    js.write_tokens(tmp_path / "c", documents(50, 9))
    server.edit = lambda request, *_: answer(403) if request.command == "PUT" else None
    row = plain(js.packed(js.open_tokens(tmp_path / "c", store=store()), 16)[3])
    assert caplog.text.count("cannot share the index") == 1
    client.rm(f"{url}/indexes", recursive=True)  # The proxy refuses only after it has passed a request on.
    server.edit = lambda *_: None
    assert plain(js.packed(js.open_tokens(tmp_path / "c", store=store()), 16)[3]) == row
    assert len(client.ls(f"{url}/indexes")) == 1


def test_hosts_that_start_at_once_agree_and_leave_one_entry(tmp_path, bucket):
    url, store, client = bucket
    corpus = js.write_tokens(tmp_path / "c", documents(20_000, 9))
    script = (
        "import sys, jaxstream as js\n"
        f"store = js.Store(options={store.options!r}, index_dir='{url}/indexes')\n"
        "print(js.packed(js.open_tokens(sys.argv[1], store=store), 16)[77]['inputs'].tolist())"
    )
    hosts = [start_python("-c", script, corpus.name, env={"JAXSTREAM_CACHE": f"{tmp_path}/{i}"}) for i in range(3)]
    assert {finish(host).strip() for host in hosts} == {str(js.packed(corpus, 16)[77]["inputs"].tolist())}
    assert len(client.ls(f"{url}/indexes")) == 1


@pytest.fixture
def many_documents(tmp_path):
    """2.2 million of them, so that an index is over 16 MiB, and a function that opens them."""
    ends = np.cumsum(np.random.default_rng(0).integers(2, 6, 2_200_000))
    tokens = (np.arange(ends[-1]) % 200 + 3).astype("u1")
    tokens[ends - 1] = 2
    tokens.tofile(tmp_path / "a.bin")
    return lambda store=None: js.open_tokens(tmp_path / "a.bin", dtype="uint8", eos_id=2, store=store)


def test_a_start_checks_little_of_an_index_and_damage_is_mended_when_it_is_met(tmp_path, many_documents, monkeypatch):
    monkeypatch.setenv("JAXSTREAM_CACHE", str(tmp_path / "cache"))

    def look():
        batches = js.packed(many_documents(), 16).batch(4)
        return [plain(batches[step]) for step in (0, 9999)], [row.documents for row in batches.explain(5)]

    wanted = look()
    checked = []
    crc32 = zlib.crc32
    monkeypatch.setattr(
        zlib, "crc32", lambda data, start=0: checked.append(memoryview(data).nbytes) or crc32(data, start)
    )
    indexes = list((tmp_path / "cache").glob("*.index"))
    assert look() == wanted and 0 < sum(checked) < sum(index.stat().st_size for index in indexes) / 10
    for index in indexes:
        with open(index, "r+b") as stored:
            stored.seek(20_000)
            stored.write(bytes(17_000_000))
    assert look() == wanted


def test_a_large_index_comes_from_the_bucket_as_it_is_needed(many_documents, bucket, s3_proxy, empty_host):
    url, _, client = bucket
    server, store = s3_proxy

    def look():
        corpus = many_documents(store(index_dir=f"{url}/indexes"))
        return corpus[1_500_000].tolist(), js.windows(corpus, 16).batch(1).explain(300_000)[0].documents

    empty_host()
    wanted = look()
    empty_host()
    server.sent = 0
    server.log.clear()
    assert look() == wanted and 0 < server.sent < 1_000_000 and "PUT" not in {command for command, *_ in server.log}
    client.rm(f"{url}/indexes", recursive=True)
    assert many_documents(store(index_dir=f"{url}/indexes"))[77_777].tolist() == many_documents()[77_777].tolist()
