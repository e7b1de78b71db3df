"""A loader asks for the coming steps' rows before it reads them, and for no others."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxstream as js
from tests.cluster import launched
from tests.storage.ahead import BATCH, KINDS, check_run, from_a_source, main, order
from tests.storage.servers import Server
from tests.support import eventually, finish, state_after

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture(params=KINDS)
def watched(request, tmp_path):
    """Batches, and the list of their rows that have been asked for."""
    asked = []
    with request.param(tmp_path, asked) as rows:
        yield rows.shuffle(0).batch(BATCH), asked


def test_every_row_is_asked_for_once_steps_ahead_and_nothing_past_the_end(watched):
    batches, asked = watched
    with js.Loader(batches, prefetch=1) as loader:
        check_run(loader, asked, order())


def test_after_a_restart_only_the_steps_to_come_are_asked_for(watched):
    batches, asked = watched
    with js.Loader(batches, prefetch=1) as loader:
        loader.set_state(state_after(batches, 9))
        check_run(loader, asked, order()[9:])


def test_skipped_steps_are_not_asked_for(watched):
    batches, asked = watched
    with js.Loader(batches.skip(range(3, 7)), prefetch=1) as loader:
        check_run(loader, asked, order()[:3] + order()[7:])


def test_a_source_is_told_in_order_and_anew_when_a_running_loader_goes_back(tmp_path):
    asked = []
    with from_a_source(tmp_path, asked) as rows, js.Loader(rows.shuffle(0).batch(BATCH), prefetch=1) as loader:
        next(loader), next(loader)
        state = loader.get_state()
        assert len(list(loader)) == 18 and asked == sum(order(), [])  # noqa: RUF017
        asked.clear()
        loader.set_state(state)
        check_run(loader, asked, order()[2:])


def test_each_host_asks_for_its_own_rows_alone():
    with launched(main, 2, 1, 5) as hosts:
        reports = [finish(host) for host in hosts]
    for report, count in zip(reports, (30, 28), strict=True):  # The last batch has two rows.
        assert all(f"{kind.__name__} asked for {count}\n" in report for kind in KINDS)


def test_sequences_fetch_each_remote_record_once(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(f'{{"x": {i}}}\n' for i in range(100, 400)))
    with Server(tmp_path) as server:
        batches = js.sequences(f"{server.url}/a.jsonl", 3, stride=3).shuffle(0).batch(BATCH)
        before = server.sent
        assert sorted(np.concatenate([batch["x"] for batch in batches]).ravel()) == list(range(100, 400))
        assert server.sent - before == (tmp_path / "a.jsonl").stat().st_size


def test_sequences_of_a_table_decode_each_group_once_and_ahead_of_need(tmp_path):
    pq.write_table(pa.table({"x": np.arange(600)}), tmp_path / "a.parquet", row_group_size=100)
    with Server(tmp_path) as server:
        batches = js.sequences(f"{server.url}/a.parquet", 5, stride=5).batch(20)
        before = server.requests
        running = iter(batches)
        first = next(running)
        eventually(lambda: server.requests >= before + 6)
        assert np.concatenate([batch["x"] for batch in (first, *running)]).ravel().tolist() == list(range(600))
        assert server.requests == before + 6
