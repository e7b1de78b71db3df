import uuid

import pytest
import s3fs
from moto.server import ThreadedMotoServer

import jaxstream as js
from tests.storage.servers import Server, s3_options


@pytest.fixture(scope="module")
def moto():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield server.get_host_and_port()[1]
    server.stop()


@pytest.fixture
def bucket(moto):
    """A new bucket's URL, a store that reaches it, and a client of its own."""
    options, url = s3_options(f"http://127.0.0.1:{moto}"), f"s3://b{uuid.uuid4().hex}"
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
