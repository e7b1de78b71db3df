"""Addresses that ask for one version of an object."""

import io

import numpy as np
import pytest

import jaxstream as js
from tests.storage.servers import answer, query_of
from tests.storage.test_requests import TOKENS, is_right, rows_at, senders
from tests.support import column

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture
def superseded(bucket):
    """A function that stores an object and then a longer one in its place, and returns the first one's address."""
    url, _, client = bucket
    client.call_s3("put_bucket_versioning", Bucket=url[5:], VersioningConfiguration={"Status": "Enabled"})

    def put(name, data):
        version = client.call_s3("put_object", Bucket=url[5:], Key=name, Body=data)["VersionId"]
        client.pipe(f"{url}/{name}", bytes(len(data) + 2))
        return f"{url}/{name}?versionId={version}"

    return put


@pytest.mark.parametrize("options", [{}, {"version_aware": True}], ids=["obstore", "s3fs"])
@pytest.mark.parametrize("cached", [False, True])
def test_s3_gives_the_version_that_is_asked_for(tmp_path, superseded, s3_proxy, options, cached):
    server, make = s3_proxy
    store = js.Store(options=make().options | options, cache_dir=tmp_path if cached else None)
    url = superseded("a.bin", TOKENS.tobytes())
    assert not rows_at(url.partition("?")[0], store)[7]["inputs"].any()
    server.log.clear()
    rows = rows_at(url, store)
    assert is_right(rows, 7) and is_right(rows, 299)
    assert {by_s3fs for by_s3fs, *_ in senders(server)} == {bool(options)}


def test_a_version_keeps_its_format_and_outlives_a_deletion(bucket, superseded):
    url, store, client = bucket
    array = io.BytesIO()
    np.save(array, TOKENS[:9])
    tokens = superseded("a.npy", array.getvalue())
    lines = superseded("a.jsonl", b'{"x": 1}\n{"x": 2}\n')
    client.rm_file(f"{url}/a.npy")
    assert js.open_tokens(tokens, store=store)[0].tolist() == list(range(9))
    assert column(js.records(lines, store=store).batch(2)) == [1, 2]
    assert list(js.FileList.find(lines, store=store).with_extensions("jsonl")) == [lines]


def test_many_versions_in_one_folder_are_not_taken_from_its_listing(bucket, superseded):
    urls = [superseded(f"d/{i:02d}.bin", TOKENS[i : i + 2].tobytes()) for i in range(40)]
    corpus = js.open_tokens(urls, dtype="uint16", store=bucket[1])
    assert [document.tolist() for document in corpus] == [[i, i + 1] for i in range(40)]


def test_a_version_is_never_ignored(bucket, superseded):
    url, store, _ = bucket
    query = "?" + superseded("d/a.bin", bytes(4)).partition("?")[2]
    for path in ("d/a.bin?versionId=absent", f"d/*.bin{query}", f"d/?.bin{query}", f"d{query}"):
        with pytest.raises(FileNotFoundError):
            js.FileList.find(f"{url}/{path}", store=store)
    with pytest.raises(ValueError, match="names a version of an object, which cannot be written"):
        js.write_tokens(f"{url}/d/a.bin{query}", [[1]], store=store)


def test_gcs_gives_the_generation_that_is_asked_for(gcs):
    def with_an_old_generation(request, *reply):  # The emulator keeps only the newest.
        if query_of(request).get("generation") != "7":
            return gcs.as_gcs_does(request, *reply)
        if request.path.startswith("/download"):
            return request.part_of(TOKENS.tobytes(), x_goog_generation="7")
        return answer(200, b'{"size": "%d", "generation": "7"}' % TOKENS.nbytes)

    gcs.put("a.bin", bytes(TOKENS.nbytes))
    gcs.server.edit = with_an_old_generation
    assert is_right(rows_at(f"{gcs.url}/a.bin?generation=7", gcs.store()), 7)
