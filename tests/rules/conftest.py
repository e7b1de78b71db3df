import pytest

from tests.support import corpus_in, documents


@pytest.fixture
def corpus(tmp_path):
    return corpus_in(tmp_path, documents(60, 30))


@pytest.fixture(autouse=True)
def _no_warning(caplog):
    """A rule refuses or accepts. A test that expects advice takes its warning out of the log."""
    yield
    assert [record.getMessage() for record in caplog.get_records("call")] == []
