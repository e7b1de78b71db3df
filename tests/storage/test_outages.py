"""Stores that are busy or down for a while. The pauses pass on a clock of the tests' own, so nothing waits long."""

import pickle
import signal
import socket
import threading
import time
import types
from email.utils import formatdate

import pytest

import jaxstream as js
from jaxstream.storage import client, job
from tests.storage.servers import Server, answer, s3_options
from tests.storage.test_requests import TOKENS, is_right, rows_at
from tests.support import eventually, finish, start_python

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")


class Clock(threading.Event):
    """Stands for the time, and for the event on which a request pauses. A pause only moves it on."""

    now = 0.0

    def wait(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(client, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(client, "_last_waits", client.PerProcess())
    outer = job.current.set(job.Job(cancelled=clock))
    yield clock
    job.current.reset(outer)


@pytest.mark.parametrize("fault", [503, 429, 500, "reset", "cut"])
def test_an_outage_is_waited_out_with_one_warning(place, clock, caplog, fault):
    rows = rows_at(place.put("a.bin", TOKENS), place.store())
    place.server.fault = lambda path: fault if clock.now < 15 else None
    assert is_right(rows, 7) and 15 < clock.now < 21
    [warning] = caplog.messages
    assert "waiting up to 600 s" in warning


@pytest.mark.parametrize("fault", [503, "reset"])
def test_a_store_that_is_busy_from_the_first_request_is_waited_for(place, clock, fault):
    url = place.put("a.bin", TOKENS)

    def busy(request, serve):
        if clock.now > 6:
            return serve()
        if fault == "reset":
            raise ConnectionResetError
        return answer(fault)

    place.server.around = busy
    assert is_right(rows_at(url, place.store()), 7)


def test_a_port_that_has_only_ever_hung_up_is_not_waited_for_long(web, clock):
    def hang_up(request, serve):
        raise ConnectionResetError

    web.around = hang_up
    with pytest.raises(OSError, match=r"a\.bin.* failed"):
        rows_at(f"{web.url}/a.bin")
    assert clock.now == pytest.approx(20)


def test_a_lasting_outage_is_an_error_after_ten_minutes(tmp_path, web, clock, caplog):
    TOKENS.tofile(tmp_path / "a.bin")
    rows = rows_at(f"{web.url}/a.bin")
    web.fault = lambda path: 503
    with pytest.raises(OSError, match=r"a\.bin failed \(\d\d\d attempts\).*503"):
        rows[7]
    assert clock.now == pytest.approx(600) and len(caplog.messages) == 1


def test_many_requests_and_stores_share_a_warning_and_a_later_outage_has_its_own(tmp_path, web, clock, caplog):
    TOKENS.tofile(tmp_path / "a.bin")
    sources = [rows_at(f"{web.url}/a.bin", js.Store()).shuffle(0).batch(16) for _ in range(2)]
    for step, (batches, calm) in enumerate(zip(sources * 2, [0, 0, 3600, 0], strict=True)):
        clock.now += calm
        end = clock.now + 50
        web.fault = lambda path, end=end: 503 if clock.now < end else None
        batches[step * 4]
        assert len(caplog.messages) == 1 + step // 2


def test_a_brief_fault_has_no_warning(tmp_path, web, clock, caplog):
    TOKENS.tofile(tmp_path / "a.bin")
    faults = [503, "reset"]
    web.fault = lambda path: faults.pop() if faults else None
    assert is_right(rows_at(f"{web.url}/a.bin"), 7) and not faults and not caplog.messages


@pytest.mark.parametrize("form", ["seconds", "date"])
def test_no_attempt_comes_before_retry_after(place, clock, form):
    rows = rows_at(place.put("a.bin", TOKENS), place.store())
    times = set()

    def throttled(*_):
        times.add(clock.now)
        after = "200" if form == "seconds" else formatdate(time.time() + 200, usegmt=True)
        return answer(429, Retry_After=after) if clock.now < 100 else None

    place.server.edit = throttled
    assert is_right(rows, 7)
    assert sorted(times) == [0, pytest.approx(200, abs=10)]


@pytest.mark.parametrize("after", ["soon", "-5", "nan", "inf", "99999999", "Mon, 01 Jan 99999999999 00:00:00 GMT"])
def test_an_odd_retry_after_neither_fails_nor_outlasts_the_patience(tmp_path, web, clock, after):
    TOKENS.tofile(tmp_path / "a.bin")
    web.edit = lambda *_: None if clock.now else answer(503, Retry_After=after)
    assert is_right(rows_at(f"{web.url}/a.bin"), 7) and clock.now <= 600


def test_attempts_still_counts_every_failure(place, clock, caplog):
    rows = rows_at(place.put("a.bin", TOKENS), place.store(attempts=3))
    place.server.fault = lambda path: 503
    place.server.requests = 0
    with pytest.raises(OSError, match=r"failed \(3 attempts\)"):
        rows[7]
    assert place.server.requests == 3 + (place.protocol == "s3")  # s3fs repeats the one that obstore made.
    assert not caplog.messages


@pytest.mark.parametrize("status", [401, 403, 404, 409, 501])
def test_what_waiting_cannot_mend_is_not_waited_for(place, clock, status):
    url = place.put("a.bin", TOKENS)
    rows = rows_at(url, place.store())
    place.server.edit = lambda *_: answer(status)
    for call in (lambda: rows[7], lambda: rows_at(url, place.store())):
        began = clock.now
        with pytest.raises((OSError, js.DataError)):
            call()
        assert clock.now - began < 4


@pytest.mark.parametrize("protocol", ["http", "s3", "gs", "hf"])
def test_an_address_where_nothing_listens_fails_within_seconds(clock, caplog, protocol):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{unused.getsockname()[1]}"
        url, options = {
            "http": (endpoint, {}),
            "s3": ("s3://bucket", s3_options(endpoint)),
            "gs": ("gs://bucket", {"token": "anon", "endpoint_url": endpoint, "project": "p"}),
            "hf": ("hf://datasets/org/data", {"endpoint": endpoint, "token": False}),
        }[protocol]
        with pytest.raises(OSError, match=r"failed \(6 attempts\)"):
            rows_at(f"{url}/a.bin", js.Store(options=options))
    assert clock.now < 4 and not caplog.messages


def test_a_server_that_goes_away_is_waited_for_even_by_a_copy_that_never_reached_it(tmp_path, clock, monkeypatch):
    TOKENS.tofile(tmp_path / "a.bin")
    first = Server(tmp_path)
    first.edit = lambda request, status, headers, data: (status, {**headers, "Connection": "close"}, data)
    rows = pickle.loads(pickle.dumps(rows_at(f"{first.url}/a.bin")))
    first.close()
    restarted = []

    def wait(seconds):
        clock.now += seconds
        if clock.now > 60 and not restarted:
            restarted.append(Server(tmp_path, first.server_port))

    monkeypatch.setattr(clock, "wait", wait)
    assert is_right(rows, 7)
    restarted[0].close()


@pytest.mark.parametrize("prefetch", [0, 2])
def test_closing_the_loader_ends_the_wait_and_its_requests(place, caplog, monkeypatch, prefetch):
    monkeypatch.setattr(client, "_last_waits", client.PerProcess())
    loader = js.Loader(rows_at(place.put("a.bin", TOKENS), place.store()).shuffle(0).batch(4), prefetch=prefetch)
    before = set(threading.enumerate())
    place.server.edit = lambda *_: answer(503, Retry_After="500")
    closer = threading.Thread(target=lambda: (eventually(lambda: "is failing" in caplog.text), loader.close()))
    closer.start()
    with pytest.raises(ValueError, match="closed"):
        next(loader)
    closer.join()
    eventually(lambda: not [thread for thread in set(threading.enumerate()) - before if "jaxstream" in thread.name])


INTERRUPTED = """
import signal, sys, jaxstream as js
signal.signal(signal.SIGINT, signal.default_int_handler)
batches = js.windows(js.open_tokens(sys.argv[1], dtype="uint16"), 1000).shuffle(0).batch(4)
print("open", flush=True)
input()
next(iter(batches))
"""


def test_ctrl_c_ends_the_wait_and_the_process(tmp_path, web):
    TOKENS.tofile(tmp_path / "a.bin")
    process = start_python("-c", INTERRUPTED, f"{web.url}/a.bin", stdin=-1)
    assert process.stdout.readline() == "open\n"
    web.edit = lambda *_: answer(503, Retry_After="500")
    print(file=process.stdin, flush=True)
    assert "is failing (status 503)" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in finish(process, -signal.SIGINT)
