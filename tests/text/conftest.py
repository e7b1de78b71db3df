import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest


@pytest.fixture(scope="session")
def version_1():
    """A folder that holds tokenizers 1.0, which cannot be installed beside transformers. `make test` provides it."""
    folder = os.environ.get("JAXSTREAM_TOKENIZERS_1")
    if not folder:
        pytest.skip("JAXSTREAM_TOKENIZERS_1 names no folder with tokenizers 1.0")
    return os.path.abspath(folder)


@pytest.fixture(scope="session", params=["tokenizers 0.2x", "tokenizers 1.0"])
def library(request):
    """Options that make `prepare` tokenize with each version. The oracle stays in this process."""
    if request.param == "tokenizers 0.2x":
        yield {}
        return
    first = f"import sys; sys.path.insert(0, {request.getfixturevalue('version_1')!r})"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), exec, (first,)) as executor:
        assert executor.submit(eval, "__import__('tokenizers').__version__").result().startswith("1.")
        yield {"executor": executor}
