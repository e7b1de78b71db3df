"""The real gcsfs against an emulator, behind a proxy that adds what GCS has and the emulator lacks."""

import json
import pickle
import time

import numpy as np
import pytest

import jaxstream as js
from tests.sources.test_formats import everything, written
from tests.storage.servers import answer, query_of
from tests.support import documents, listed, plain

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")


def refusal(status):
    return answer(status, json.dumps({"error": {"code": status, "message": "Invalid Credentials"}}).encode())


@pytest.mark.parametrize("name", ["megatron", "dolma"])
def test_reading_gives_the_local_batches(tmp_path, gcs, name):
    _, options = written(tmp_path, name, 12)
    for path in tmp_path.iterdir():
        gcs.put(f"a b/{path.name}", path.read_bytes())
    local = js.open_tokens(tmp_path, **options)
    remote = js.open_tokens(f"{gcs.url}/a b", store=gcs.store(), **options)
    assert remote.fingerprint == local.fingerprint
    for near, far in zip(everything(local), everything(remote), strict=True):
        assert [plain(batch) for batch in pickle.loads(pickle.dumps(far))] == [plain(batch) for batch in near]


def test_a_listing_of_several_pages_is_whole_though_one_fails(gcs):
    names = [f"{folder}/{i:02d}.bin" for folder in "ab" for i in range(16)]
    for name in names:
        gcs.put(f"d/{name}", b"xx")
    faults = [503]
    gcs.server.edit = lambda request, *reply: (
        answer(faults.pop()) if faults and "pageToken" in request.path else gcs.as_gcs_does(request, *reply)
    )
    for path in ("d/*/*.bin", "d", "d/**/*.bin"):
        assert list(js.FileList.find(f"{gcs.url}/{path}", store=gcs.store()).names) == names
    faults += [503] * 9
    with pytest.raises(OSError, match="2 attempts"):
        js.FileList.find(f"{gcs.url}/d/*/*.bin", store=gcs.store(attempts=2))


def test_writing_a_corpus_into_a_folder_that_a_console_made(tmp_path, gcs):
    def with_placeholder(request, status, headers, data):  # The emulator cannot hold one beside other objects.
        if query_of(request).get("prefix") == "c/":
            page = json.loads(data)
            data = json.dumps({**page, "items": [{"name": "c/", "size": "0"}, *page["items"]]}).encode()
            return answer(200, data)
        return None

    gcs.server.edit = with_placeholder
    docs = documents(30, 20)
    assert listed(js.write_tokens(f"{gcs.url}/c", docs, shard_tokens=150, store=gcs.store())) == docs
    js.write_tokens(tmp_path, docs, shard_tokens=150)
    names = js.FileList.find(f"{gcs.url}/c", store=gcs.store()).names
    assert {name: gcs.client.cat_file(f"{gcs.url}/c/{name}") for name in names} == {
        path.name: path.read_bytes() for path in tmp_path.iterdir()
    }
    (tmp_path / "a.txt").write_text("one\ntwo\n")
    replaced = js.prepare(
        tmp_path / "a.txt", f"{gcs.url}/c", overwrite=True, workers=1, progress=False, store=gcs.store()
    )
    assert len(replaced) == 2 and len(js.FileList.find(f"{gcs.url}/c", store=gcs.store())) == 3


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_is_not_retried(gcs, status):
    gcs.put("t.bin", bytes(100))
    corpus = js.open_tokens(f"{gcs.url}/t.bin", dtype="uint16", store=gcs.store())
    gcs.server.edit = lambda *_: refusal(status)
    began = time.monotonic()
    gcs.server.log.clear()
    with pytest.raises(PermissionError, match=r"t\.bin is denied.*Invalid Credentials"):
        corpus[0]
    assert len(gcs.server.log) == 1
    with pytest.raises(PermissionError, match="denied"):
        js.open_tokens(f"{gcs.url}/*.bin", store=gcs.store())
    with pytest.raises(PermissionError, match="denied"):
        js.write_tokens(f"{gcs.url}/c", [[1]], store=gcs.store())
    assert time.monotonic() - began < 20


@pytest.mark.parametrize("status", [401, 403])
def test_a_refused_upload_is_not_retried(gcs, status):
    denial = answer(status, json.dumps({"error": {"code": status, "message": "no storage.objects.create"}}).encode())
    gcs.server.edit = lambda request, *_: denial if request.command == "POST" else None
    with pytest.raises(PermissionError, match=r"storage\.objects\.create"):
        js.write_tokens(f"{gcs.url}/c", [[1]], store=gcs.store())
    assert [command for command, _, _ in gcs.server.log].count("POST") == 1


def test_a_token_and_the_paying_project_are_sent_and_never_shown(gcs):
    from google.oauth2.credentials import Credentials

    gcs.put("t.bin", bytes(100))
    options = {**gcs.store().options, "token": Credentials("dummy-token"), "requester_pays": True}
    corpus = js.open_tokens(f"{gcs.url}/t.bin", dtype="uint16", store=js.Store(options=options))
    assert all(
        sent["Authorization"] == "Bearer dummy-token" and "userProject=p" in path for _, path, sent in gcs.server.log
    )
    faults = [401]  # A token that ran out on the way.
    gcs.server.edit = lambda *_: refusal(faults.pop()) if faults else None
    assert len(corpus[0]) == 50
    faults += [401, 401]
    with pytest.raises(PermissionError) as caught:
        corpus[0]
    assert "dummy-token" not in repr(caught.value)


def test_credentials_that_can_get_but_not_list(gcs):
    gcs.put("t.bin", np.array([1, 2], "<u2"))
    js.write_tokens(f"{gcs.url}/c", [[4, 5]], store=gcs.store())
    gcs.server.edit = lambda request, status, *_: refusal(403) if status == 404 or "/o?" in request.path else None
    assert listed(js.open_tokens(f"{gcs.url}/t.bin", dtype="uint16", store=gcs.store())) == [[1, 2]]
    assert listed(js.open_tokens(f"{gcs.url}/c", store=gcs.store())) == [[4, 5]]


def test_an_object_with_gzip_encoding_says_so(gcs):
    gcs.put("t.bin", bytes(100), fixed_key_metadata={"content_encoding": "gzip"})
    assert len(js.FileList.find(gcs.url, store=gcs.store())) == 1
    for path in ("t.bin", "*.bin"):
        with pytest.raises(js.DataError, match=r"t\.bin is stored.*gzip"):
            js.open_tokens(f"{gcs.url}/{path}", dtype="uint16", store=gcs.store())
    js.write_tokens(f"{gcs.url}/c", [[4, 5]], store=gcs.store())
    transcoded = answer(200, bytes(999), x_goog_stored_content_encoding="gzip")
    gcs.server.edit = lambda request, *_: transcoded if "tokens.npy" in request.path else None
    with pytest.raises(js.DataError, match=r"tokens\.npy is stored.*gzip"):
        js.open_tokens(f"{gcs.url}/c", store=gcs.store())


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("honours_conditions", [True, False])
def test_an_object_that_is_replaced_in_mid_run_is_an_error(tmp_path, gcs, cached, honours_conditions):
    if not honours_conditions:
        gcs.server.edit = lambda *_: None
    gcs.put("t.bin", np.full(300_001, 3, "<u2"))
    store = gcs.store(cache_dir=tmp_path if cached else None)
    rows = js.windows(js.open_tokens(f"{gcs.url}/t.bin", dtype="uint16", store=store), 1000)
    assert set(rows[0]["targets"]) == {3}
    gcs.put("t.bin", np.full(300_001, 5, "<u2"))
    with pytest.raises(js.DataError, match=r"t\.bin has changed since it was opened"):
        rows[299]
    assert set(js.open_tokens(f"{gcs.url}/t.bin", dtype="uint16", store=store)[0]) == {5}


@pytest.mark.parametrize("replacing", [False, True])
def test_a_writer_that_is_overtaken_at_the_manifest_loses(gcs, replacing, monkeypatch):
    put_file = type(gcs.client)._put_file

    async def with_no_condition(self, *paths, if_generation_match=None, **options):  # As before gcsfs 2026.12.
        return await put_file(self, *paths, **options)

    monkeypatch.setattr(type(gcs.client), "_put_file", with_no_condition)
    url = f"{gcs.url}/c"
    conditions = []
    if replacing:
        js.write_tokens(url, [[0]], store=gcs.store())
    generation = str(gcs.client.info(f"{url}/manifest.json")["generation"]) if replacing else "0"

    def overtaken(request, serve):
        if request.command == "POST" and "ifGenerationMatch" in query_of(request):
            conditions.append(query_of(request)["ifGenerationMatch"])
            if len(conditions) == 1:
                js.write_tokens(url, [[2]], store=gcs.store())
                return answer(412)
        return serve()

    gcs.server.around = overtaken
    with pytest.raises(FileExistsError, match="another process wrote a corpus"):
        js.write_tokens(url, [[1]], store=gcs.store())
    assert conditions == [generation] * 2 and listed(js.open_tokens(url, store=gcs.store())) == [[2]]
