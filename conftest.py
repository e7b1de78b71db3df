"""Settings for the tests and for the docstring examples."""

import gc
import logging
import os

os.environ["JAX_PLATFORMS"] = os.environ.get("JAXSTREAM_TEST_PLATFORM", "cpu")
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its threads would spin at the start of every process that a test makes.
os.environ["JAXSTREAM_KERNEL"] = "1"  # Wait for it, so that no test depends on when it becomes ready.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Each of those processes would compile the package again.
# Nothing here may look for a cloud's metadata address or a user's own credentials.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy")
os.environ.update(GCSFS_NO_TELEMETRY="1", NO_GCE_CHECK="true", HF_HUB_DISABLE_TELEMETRY="1")

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import jaxstream
from jaxstream.gather import compiling

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=600)
settings.load_profile("quick")


def pytest_configure():
    """The tests import millions of objects. So full garbage collections are made rare, and later pass over those."""
    gc.set_threshold(*gc.get_threshold()[:2], 500)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["JAXSTREAM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _doctest_names(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        doctest_namespace.update(js=jaxstream, np=np, folder=request.getfixturevalue("tmp_path"))


@pytest.fixture
def caplog(caplog):
    """Hear only jaxstream. What other libraries log depends on the order of the tests, and on variables such as CI."""
    with caplog.filtering(logging.Filter("jaxstream")):
        yield caplog


@pytest.fixture
def cached_kernel():
    compiling.settle()
    assert compiling.kernel is not None, "without Numba, only the NumPy gather would be tested"


@pytest.fixture(params=["kernel", "NumPy"])
def either_gather(request, monkeypatch, cached_kernel):
    monkeypatch.setenv("JAXSTREAM_KERNEL", str(int(request.param == "kernel")))


@pytest.fixture(scope="session")
def version_1():
    """A folder that holds tokenizers 1.0, which cannot be installed beside transformers. `make test` provides it."""
    folder = os.environ.get("JAXSTREAM_TOKENIZERS_1")
    if not folder:
        pytest.skip("JAXSTREAM_TOKENIZERS_1 names no folder with tokenizers 1.0")
    return os.path.abspath(folder)
