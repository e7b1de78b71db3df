import json
import socket
import types
import uuid

import pytest
import s3fs
from moto.server import ThreadedMotoServer

import jaxstream as js
from tests.storage.servers import Hub, Server, answer, query_of, s3_options


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch):
    """Turns off the clients' looks at a metadata server or their default host, and fails a test that makes one."""
    for name in ("GCSFS_NO_TELEMETRY", "NO_GCE_CHECK", "HF_HUB_DISABLE_TELEMETRY", "AWS_EC2_METADATA_DISABLED"):
        monkeypatch.setenv(name, "true")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)  # It is read on import.
    strays = []
    look_up = socket.getaddrinfo
    connect = socket.socket.connect

    def allow(host):
        if host not in ("127.0.0.1", "localhost"):
            strays.append(host)
            raise ConnectionRefusedError(host)

    def connected(self, address):
        if self.family != socket.AF_UNIX:
            allow(address[0])
        return connect(self, address)

    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *more, **how: allow(host) or look_up(host, *more, **how))
    monkeypatch.setattr(socket.socket, "connect", connected)
    yield
    assert not strays


@pytest.fixture(scope="module")
def moto():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield server.get_host_and_port()[1]
    server.stop()


@pytest.fixture
def bucket(moto):
    """A new bucket's URL, a store that reaches it, and a client of its own."""
    options = s3_options(f"http://127.0.0.1:{moto}")
    url = f"s3://b{uuid.uuid4().hex}"
    client = s3fs.S3FileSystem(use_listings_cache=False, **options)
    client.call_s3("create_bucket", Bucket=url[5:])
    return url, js.Store(options=options), client


@pytest.fixture
def web(tmp_path):
    with Server(tmp_path) as server:
        yield server


@pytest.fixture
def s3_proxy(moto):
    """A server in front of S3, and a function that makes a store that goes through it."""
    with Server(moto) as server:
        yield server, lambda **options: js.Store(options=s3_options(server.url), **options)


@pytest.fixture(scope="module")
def emulator():
    from gcp_storage_emulator.server import create_server

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with create_server("127.0.0.1", port, in_memory=True):
        yield port


class GcsBucket:
    """A new bucket in the emulator, behind a server that adds what GCS has and the emulator lacks."""

    def __init__(self, emulator, server):
        import gcsfs

        self.url = f"gs://b{uuid.uuid4().hex}"
        self.server = server
        self.client = gcsfs.GCSFileSystem(token="anon", endpoint_url=f"http://127.0.0.1:{emulator}", project="p")
        self.client.mkdir(self.url)

    def store(self, **options):
        return js.Store(options={"token": "anon", "endpoint_url": self.server.url, "project": "p"}, **options)

    def put(self, name, data, **options):
        self.client.pipe_file(f"{self.url}/{name}", bytes(data), **options)

    def as_gcs_does(self, request, status, headers, data):
        """Names the generation of what is read, refuses another, and lists seven entries a page."""
        query = query_of(request)
        if request.path.startswith("/download") and status < 300:
            generation = self.client.call("GET", request.path.split("/v1/")[1].split("?")[0], json_out=True)[
                "generation"
            ]
            if query.get("ifGenerationMatch", generation) != generation:
                return answer(412)
            return status, {**headers, "x-goog-generation": generation}, data
        if request.command == "GET" and request.path.split("?")[0].endswith("/o") and status == 200:
            page = json.loads(data)
            first = int(query.get("pageToken", 0))
            more = {"nextPageToken": str(first + 7)} if first + 7 < len(page["items"]) else {}
            part = {name: page[name][first : first + 7 if more else None] for name in ("items", "prefixes")}
            return answer(200, json.dumps({**page, **part, **more}).encode())
        return None


@pytest.fixture
def gcs(emulator):
    with Server(emulator) as server:
        bucket = GcsBucket(emulator, server)
        server.edit = bucket.as_gcs_does
        yield bucket


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """Every test's repository has the same address and commits, so each needs an index cache of its own."""
    monkeypatch.setenv("JAXSTREAM_CACHE", str(tmp_path_factory.mktemp("indexes")))
    with Server(Hub()) as server:
        yield server


@pytest.fixture(params=["http", "s3", "gs", "hf"])
def place(request, tmp_path):
    """A folder in each kind of store, with the `server` that answers for it, `store(...)` and `put(name, data)`."""
    protocol = request.param
    if protocol == "http":
        server = request.getfixturevalue("web")
        url = server.url
        options = {}
    elif protocol == "s3":
        server, _ = request.getfixturevalue("s3_proxy")
        url, _, client = request.getfixturevalue("bucket")
        options = s3_options(server.url)
    elif protocol == "gs":
        gcs = request.getfixturevalue("gcs")
        server = gcs.server
        url = gcs.url
        options = gcs.store().options
    else:
        server = request.getfixturevalue("hub")
        url = "hf://datasets/org/data"
        options = {"endpoint": server.url, "token": "dummy"}

    def put(name, data):
        writers = {
            "http": lambda: (tmp_path / name).write_bytes(bytes(data)),
            "s3": lambda: client.pipe(f"{url}/{name}", bytes(data)),
            "gs": lambda: gcs.put(name, data),
            "hf": lambda: server.source.push({name: bytes(data)}),
        }
        writers[protocol]()
        return f"{url}/{name}"

    def store(**settings):
        return js.Store(options=options, **settings)

    return types.SimpleNamespace(protocol=protocol, url=url, server=server, store=store, put=put)
