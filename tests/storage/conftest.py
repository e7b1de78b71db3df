import socket
import uuid

import pytest
import s3fs
from moto.server import ThreadedMotoServer

import jaxstream as js
from tests.storage.servers import Server, s3_options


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
