"""What goes over the wire to a web server or to S3, and what is made of the reply."""

import json

import numpy as np
import pytest

import jaxstream as js
from tests.storage.servers import answer, s3_options
from tests.support import finish, start_python

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")

TOKENS = (np.arange(300_001) % 60_000).astype("<u2")


def rows_at(url, store=None):
    return js.windows(js.open_tokens(url, dtype="uint16", store=store), 1000)


def is_right(rows, row):
    return rows[row]["inputs"].tolist() == TOKENS[row * 1000 : (row + 1) * 1000].tolist()


@pytest.fixture
def url(tmp_path, web):
    TOKENS.tofile(tmp_path / "a.bin")
    return f"{web.url}/a.bin"


def test_ranges_are_asked_for_without_compression(web, url):
    rows = rows_at(url)
    assert is_right(rows, 7) and {headers["Accept-Encoding"] for _, _, headers in web.log} == {"identity"}
    web.edit = lambda request, status, headers, data: (status, {**headers, "Content-Encoding": "gzip"}, data)
    for call in (lambda: rows[8], lambda: rows_at(url)):
        with pytest.raises(js.DataError, match=r"a\.bin is stored or served with a Content-Encoding"):
            call()


def test_a_signed_address_is_sent_as_it_is_spelled(web, url):
    signed = "/%61.bin?Credential=a%2Fb%40c&Signature=x%2By%3D*{~}%7E/"
    web.edit = lambda request, *_: answer(403) if request.command == "HEAD" else None  # It is signed for GET alone.
    assert is_right(rows_at(web.url + signed), 7)
    assert {path for _, path, _ in web.log} == {signed.replace("{", "%7B").replace("}", "%7D")}
    target = "/a.bin?Credential=a%2Fb%40c"
    web.edit = lambda request, *_: answer(302, Location=web.url + target) if request.path == "/moved" else None
    assert is_right(rows_at(f"{web.url}/moved"), 7) and web.log[-1][1] == target


@pytest.mark.parametrize("cached", [False, True])
def test_a_reply_with_another_range_is_neither_used_nor_cached(tmp_path, web, url, cached):
    rows = rows_at(url, js.Store(attempts=2, cache_dir=tmp_path / "cache" if cached else None))

    def from_the_start(request, status, headers, data):
        return status, {**headers, "Content-Range": f"bytes 0-{len(data) - 1}/600002"}, TOKENS.tobytes()[: len(data)]

    web.edit = from_the_start
    with pytest.raises(OSError, match="Content-Range is 'bytes 0-"):
        rows[200]
    web.edit = lambda *_: None
    assert is_right(rows, 200)


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("server", ["strong", "weak", "dated", "condition only"])
def test_a_web_file_that_is_replaced_in_mid_run_is_an_error(tmp_path, web, url, cached, server):
    def versioned(request, status, headers, data):
        tag = headers.pop("ETag", None)
        if tag and server == "condition only":
            if request.headers.get("If-Match", tag) != tag:
                return answer(412)
            headers.update({"ETag": tag} if request.command == "HEAD" else {})
        elif tag:
            ways = {
                "strong": {"ETag": tag},
                "weak": {"ETag": f"W/{tag}"},
                "dated": {"Last-Modified": f"{tag[1:-1]} GMT"},
            }
            headers.update(ways[server])
        return None

    web.edit = versioned
    rows = rows_at(url, js.Store(cache_dir=tmp_path / "cache" if cached else None))
    assert is_right(rows, 150)
    (TOKENS + 1).tofile(tmp_path / "a.bin")
    with pytest.raises(js.DataError, match=r"a\.bin has changed since it was opened"):
        rows[299]


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("options", [{}, {"default_block_size": 1 << 23}], ids=["obstore", "s3fs"])
@pytest.mark.parametrize("size", [300_001, 10])
def test_an_s3_object_that_is_replaced_in_mid_run_is_an_error(tmp_path, bucket, cached, options, size):
    url, store, client = bucket
    client.pipe(f"{url}/a.bin", TOKENS.tobytes())
    rows = rows_at(f"{url}/a.bin", js.Store(options=store.options | options, cache_dir=tmp_path if cached else None))
    assert is_right(rows, 150)
    client.pipe(f"{url}/a.bin", (TOKENS + 1)[:size].tobytes())
    with pytest.raises(js.DataError, match=r"a\.bin has changed since it was opened"):
        rows[299]


def test_a_shard_of_ours_that_is_replaced_is_an_error_before_or_after_its_first_use(tmp_path, web):
    js.write_tokens(tmp_path / "c", [[i] * 3000 for i in range(1, 6)], shard_tokens=3000)
    corpus = js.open_tokens(f"{web.url}/c")
    assert set(corpus[1]) == {2}
    for path in (tmp_path / "c").glob("*.tokens.npy"):
        path.write_bytes(path.read_bytes()[:128] + bytes(3000))
    for document, message in [(1, "has changed since it was opened"), (2, "damaged or was replaced")]:
        with pytest.raises(js.DataError, match=message):
            corpus[document]


def senders(server):
    """Who sent each ranged read, and whom it was signed as."""
    sent = [headers for _, _, headers in server.log if "Range" in headers]
    return [
        ("botocore" in h["User-Agent"], h.get("Authorization", "").split(",")[0], h["X-Amz-Security-Token"])
        for h in sent
    ]


@pytest.mark.parametrize(
    "options", [{}, {"token": "session"}, {"anon": True}, {"client_kwargs": {"region_name": "eu-west-1"}}]
)
def test_obstore_sends_what_s3fs_would(bucket, s3_proxy, options):
    url, _, client = bucket
    server, _ = s3_proxy
    client.pipe(f"{url}/a b+c/é=1.bin", TOKENS.tobytes(), ACL="public-read")
    rows = rows_at(f"{url}/a b+c/é=1.bin", js.Store(options=s3_options(server.url) | options))
    assert is_right(rows, 7) and is_right(rows, 99)
    (by_s3fs, *signed), *rest = senders(server)
    assert by_s3fs and rest == [(False, *signed)] * 2


def test_obstore_makes_a_shards_first_read_too(bucket, s3_proxy):
    url, direct, _ = bucket
    server, store = s3_proxy
    js.write_tokens(f"{url}/c", [[i] * 50 for i in range(4)], shard_tokens=50, store=direct)
    assert [document[0] for document in js.open_tokens(f"{url}/c", store=store())] == [0, 1, 2, 3]
    assert [by_s3fs for by_s3fs, *_ in senders(server)].count(True) == 1


@pytest.mark.parametrize("options", [{"requester_pays": True}, {"config_kwargs": {"connect_timeout": 9}}])
def test_options_that_obstore_cannot_follow_keep_s3fs(bucket, s3_proxy, options):
    url, _, client = bucket
    server, _ = s3_proxy
    client.pipe(f"{url}/a.bin", TOKENS.tobytes())
    assert is_right(rows_at(f"{url}/a.bin", js.Store(options=s3_options(server.url) | options)), 7)
    assert all(by_s3fs for by_s3fs, *_ in senders(server))


def test_a_store_that_obstore_cannot_read_is_left_to_s3fs(bucket, s3_proxy):
    url, _, client = bucket
    server, store = s3_proxy
    client.pipe(f"{url}/a.bin", TOKENS.tobytes())
    server.edit = lambda request, *_: None if "botocore" in request.headers["User-Agent"] else answer(403)
    rows = rows_at(f"{url}/a.bin", store())
    assert all(is_right(rows, row) for row in range(0, 60, 3))
    assert 0 < sum(not by_s3fs for by_s3fs, *_ in senders(server)) < 10


FORKING = """
import json, os, signal, sys, jaxstream as js
corpus = js.open_tokens(sys.argv[1], store=js.Store(options=json.loads(sys.argv[2]), attempts=1, timeout=20))
batches = js.windows(corpus, 100).shuffle(0).batch(4)
wanted = [batches[step]["inputs"].tolist() for step in (5, 3, 1)][::-1]
running = iter(batches)
next(running)  # The next steps' requests are now in flight.
child = os.fork()
signal.alarm(60)
assert [next(running)["inputs"].tolist() for _ in range(5)][::2] == wanted
reopened = js.open_tokens(sys.argv[1], store=js.Store(options=json.loads(sys.argv[2])))
assert len(corpus[9]) == 3000 and len(reopened) == 10
if not child:
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0 and batches[3]["inputs"].tolist() == wanted[1]
next(running)  # And the process ends with more in flight.
"""


@pytest.mark.parametrize("protocol", ["http", "s3"])
def test_a_forked_child_reconnects_and_leaves_its_parent_working(tmp_path, web, bucket, s3_proxy, protocol):
    js.write_tokens(tmp_path / "c", np.arange(30_000).reshape(10, -1), shard_tokens=9000)
    url = f"{web.url}/c"
    options = {}
    server = web
    if protocol == "s3":
        bucket[2].put(f"{tmp_path}/c/", f"{bucket[0]}/c/", recursive=True)
        url = f"{bucket[0]}/c"
        options = s3_proxy[1]().options
        server = s3_proxy[0]
    server.delay = 0.05
    finish(start_python("-c", FORKING, url, json.dumps(options)))
