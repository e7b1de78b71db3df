import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest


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
