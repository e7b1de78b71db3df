"""ArrayRecord files in a store, which that format's own library reads."""

import contextlib
import json

import pytest
from array_record.python.array_record_module import ArrayRecordWriter

import jaxstream as js
from tests.storage.servers import Server, answer
from tests.support import finish, start_python


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "a.array_record"
    with contextlib.closing(ArrayRecordWriter(str(path), "group_size:1")) as writer:
        for number in range(9):
            writer.write(b"%d" % number)
    return path


def test_google_cloud_storage(path):
    data = path.read_bytes()

    def as_gcs(request, *_):
        if "alt=media" not in request.path:
            return answer(200, json.dumps({"name": path.name, "size": str(len(data)), "generation": "1"}).encode())
        first, last = request.headers.get("Range", "bytes=0-")[6:].split("-")
        start = int(first) if first else max(len(data) - int(last), 0)
        part = data[start : int(last) + 1 if first and last else None]
        span = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
        return answer(206, part, Content_Range=span, x_goog_generation=1, x_goog_stored_content_length=len(data))

    with Server(path.parent) as server:
        server.edit = as_gcs
        script = (
            "import jaxstream as js\n"
            f"store = js.Store(options=dict(token='anon', endpoint_url={server.url!r}))\n"
            "print(js.records('gs://bucket/a.array_record', store=store).sample([7, 2]).map(int).batch(2)[0]['data'])"
        )
        # The library has a client of its own. With these, it asks only this server, and looks for no credentials.
        loopback = {
            "CLOUD_STORAGE_EMULATOR_ENDPOINT": server.url,
            "ARRAY_RECORD_GCS_TRANSPORT": "http",
            "GCE_METADATA_ROOT": server.url.removeprefix("http://"),
            "GOOGLE_APPLICATION_CREDENTIALS": str(path.parent / "none.json"),
        }
        assert finish(start_python("-c", script, env=loopback)).strip() == "[7 2]"


def test_other_stores_are_refused(path):
    with Server(path.parent) as server, pytest.raises(ValueError, match="reads local files and gs://, not http"):
        js.records(f"{server.url}/{path.name}")
