"""The real Hugging Face client against a small Hub."""

import pickle
import types

import numpy as np
import pytest

import jaxstream as js
from tests.sources.test_formats import everything, written
from tests.storage.servers import Server, answer, query_of
from tests.support import documents, listed, plain

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")

REPO = "hf://datasets/org/data"


def store(hub, token=False, **options):
    return js.Store(options={"endpoint": hub.url, "token": token}, **options)


def tokens(value):
    return np.full(300_001, value, "<u2").tobytes()


@pytest.mark.parametrize("path", ["/d", "/d/p*", "@main/d/p{0..2}.bin"])
def test_reading_gives_the_local_batches(tmp_path, hub, path):
    written(tmp_path, "megatron", 12)
    hub.source.push({f"d/{file.name}": file.read_bytes() for file in tmp_path.iterdir()})
    local = js.open_tokens(tmp_path)
    remote = js.open_tokens(REPO + path, store=store(hub))
    assert remote.fingerprint == local.fingerprint and remote.name == REPO + path
    for near, far in zip(everything(local), everything(remote), strict=True):
        assert [plain(batch) for batch in far] == [plain(batch) for batch in near]


def test_a_listing_of_several_pages_is_whole(hub):
    names = [f"{folder}/{i:02d}.bin" for folder in "ab" for i in range(16)]
    hub.source.page = 7
    hub.source.push({".gitattributes": b"", **dict.fromkeys(names, b"xx")})
    for path in ("", "/*", "/*/*.bin", "/**/*.bin"):
        files = js.FileList.find(REPO + path, store=store(hub))
        assert files.root == REPO and list(files.names) == names


def test_writing_a_corpus_and_replacing_it(tmp_path, hub):
    docs = documents(30, 20)
    reach = store(hub, "dummy")
    assert listed(js.write_tokens(f"{REPO}/c", docs, shard_tokens=150, store=reach)) == docs
    (tmp_path / "a.txt").write_text("one\ntwo\n")
    assert len(js.prepare(tmp_path / "a.txt", f"{REPO}/c", overwrite=True, workers=1, progress=False, store=reach)) == 2
    assert len(js.FileList.find(f"{REPO}/c", store=reach)) == 3


def test_a_range_costs_one_request_for_its_own_bytes(hub):
    hub.source.push({"t.bin": tokens(3)})
    rows = js.windows(js.open_tokens(f"{REPO}/t.bin", dtype="uint16", store=store(hub)), 2048)
    hub.log.clear()
    hub.sent = 0
    assert set(rows[50]["targets"]) == {3} and len(hub.log) == 1 and hub.sent == 2049 * 2


@pytest.mark.parametrize("cached", [False, True])
def test_a_push_in_mid_run_changes_nothing_until_the_next_opening(tmp_path, hub, cached):
    hub.source.push({"t.bin": tokens(3)})
    reach = store(hub, cache_dir=tmp_path if cached else None)
    rows = js.windows(js.open_tokens(f"{REPO}/t.bin", dtype="uint16", store=reach), 1000)
    hub.source.push({"t.bin": tokens(5)})
    assert set(rows[150]["targets"]) == set(pickle.loads(pickle.dumps(rows))[299]["targets"]) == {3}
    assert set(js.open_tokens(f"{REPO}/t.bin", dtype="uint16", store=reach)[0]) == {5}
    assert set(js.open_tokens(f"{REPO}@{1:040d}/t.bin", dtype="uint16", store=reach)[0]) == {3}


def test_a_private_repository_keeps_the_hint_to_log_in(hub):
    hub.source.push({"t.bin": tokens(3)})
    hub.source.token = "dummy-token"
    with pytest.raises(FileNotFoundError, match="make sure you are authenticated") as caught:
        js.open_tokens(f"{REPO}/t.bin", dtype="uint16", store=store(hub, "wrong-token"))
    assert "wrong-token" not in str(caught.value)
    corpus = js.open_tokens(f"{REPO}/t.bin", dtype="uint16", store=store(hub, "dummy-token"))
    hub.edit = lambda *_: answer(403, X_Error_Code="GatedRepo")
    hub.log.clear()
    with pytest.raises(PermissionError, match=r"t\.bin is denied.*gated"):
        corpus[0]
    assert len(hub.log) == 1


@pytest.fixture
def cdn(tmp_path, hub):
    """Another server, to which the Hub redirects for `t.bin`. An address is good while it has the current `signature`.

    With `ties_range`, one that was asked for with a range is good for that range alone.
    """
    data = (np.arange(320_001) % 60_000).astype("<u2").tobytes()
    hub.source.push({"t.bin": data})
    hub.source.token = "dummy-token"
    (tmp_path / "blob").write_bytes(data)
    with Server(tmp_path) as server:
        cdn = types.SimpleNamespace(server=server, signature="first", ties_range=False)

        def redirect(request, status, *_):
            tied = request.headers.get("Range", "") if cdn.ties_range else ""
            target = f"{server.url}/blob?signature={cdn.signature}&range={tied}"
            return answer(302, Location=target) if "/resolve/" in request.path and status < 300 else None

        def check(request, *_):
            query = query_of(request)
            is_good = query["signature"] == cdn.signature and query.get("range") in (None, request.headers["Range"])
            return None if is_good else answer(403)

        hub.edit = redirect
        server.edit = check
        yield cdn


def resolves(hub):
    return sum("/resolve/" in path for _, path, _ in hub.log)


def reads_right(batch):
    return np.array_equal(batch["targets"], (batch["inputs"] + 1) % 60_000)


@pytest.mark.parametrize("ties_range", [False, True])
def test_many_ranges_resolve_a_file_once_and_the_token_stays_with_the_hub(hub, cdn, ties_range):
    cdn.ties_range = ties_range
    rows = js.windows(js.open_tokens(f"{REPO}/t.bin", dtype="uint16", store=store(hub, "dummy-token")), 1000)
    assert all(reads_right(rows[row]) for row in range(320))
    assert resolves(hub) == 1 + ties_range and len(cdn.server.log) > 320
    assert not [headers for _, _, headers in cdn.server.log if "dummy-token" in str(headers)]


def test_requests_at_once_share_the_first_redirect_and_the_renewal_of_an_expired_one(hub, cdn):
    corpus = js.open_tokens(f"{REPO}/t.bin", dtype="uint16", store=store(hub, "dummy-token"))
    batches = pickle.loads(pickle.dumps(js.windows(corpus, 1000).shuffle(0).batch(16)))
    hub.log.clear()
    hub.delay = 0.05
    assert reads_right(batches[0]) and resolves(hub) == 1
    cdn.signature = "second"
    assert reads_right(batches[9]) and resolves(hub) == 2
    assert not [headers for _, _, headers in cdn.server.log if "dummy-token" in str(headers)]
    cdn.signature = "third"
    hub.source.token = "another-token"
    with pytest.raises((js.DataError, PermissionError), match=r"t\.bin"):
        batches[5]


def test_a_target_that_always_refuses_is_an_error_without_its_signature(hub, cdn):
    cdn.signature = "hunter2hunter2"
    corpus = js.open_tokens(f"{REPO}/t.bin", dtype="uint16", store=store(hub, "dummy-token"))
    cdn.server.edit = lambda *_: answer(403)
    with pytest.raises(PermissionError, match=r"t\.bin is denied") as caught:
        corpus[0]
    assert resolves(hub) <= 2 and cdn.signature not in str(caught.value)


def test_a_redirect_within_the_hub_keeps_the_token(hub):
    hub.source.push({"t.bin": tokens(3), "moved.bin": tokens(3)})
    hub.source.token = "dummy-token"
    hub.edit = lambda request, *_: (
        answer(307, Location=request.path.replace("t.bin", "moved.bin")) if request.path.endswith("/t.bin") else None
    )
    corpus = js.open_tokens(f"{REPO}/t.bin", dtype="uint16", store=store(hub, "dummy-token"))
    assert set(corpus[0]) == {3} and sum(path.endswith("/t.bin") for _, path, _ in hub.log) == 1
