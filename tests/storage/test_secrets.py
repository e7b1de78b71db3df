import base64
import json
import logging
import traceback
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

import jaxstream as js
from tests.sources.test_formats import megatron
from tests.storage.servers import answer, s3_options
from tests.storage.test_requests import TOKENS, is_right, rows_at, senders
from tests.support import command, listed, refused, state_after

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")

SECRET = "hunter2hunter2"


def told(error):
    """All that a log or an error tracker could get from the error, suppressed causes too."""
    if error is None:
        return ""
    return "".join(
        [*traceback.format_exception_only(error), repr(error), told(error.__cause__), told(error.__context__)]
    )


@pytest.fixture
def caplog(caplog):
    """Hear every library, since a credential must not reach their messages either."""
    caplog.handler.filters.clear()
    return caplog


@pytest.fixture(params=["header", "query", "login"])
def guarded(request, tmp_path, web):
    """The address of a token file, and a store, with a credential in one of them."""
    (tmp_path / "d").mkdir()
    (np.arange(600) % 50).astype("<u2").tofile(tmp_path / "d/a.bin")
    url = {
        "query": f"{web.url}/d/a.bin?X-Sig=a/b{SECRET}&e=1",
        "login": f"{web.url}/d/a.bin".replace("//", f"//me:{SECRET}@"),
    }
    options = {"headers": {"Authorization": f"Bearer {SECRET}"}} if request.param == "header" else {}
    store = js.Store(options=options, attempts=1, cache_dir=tmp_path / "pages")
    return url.get(request.param, f"{web.url}/d/a.bin"), store


@pytest.mark.parametrize("fault", [401, 403, 404, 500, "redirects", "garbage"])
def test_no_error_holds_a_credential(web, guarded, fault):
    url, store = guarded
    store = js.Store(options=store.options, attempts=1)
    batches = js.windows(js.open_tokens(url, dtype="uint16", store=store), 8).batch(2)
    odd = {"redirects": lambda request: answer(302, Location=request.path), "garbage": lambda _: (200, {"a b": 1}, b"")}
    web.edit = lambda request, *_: odd[fault](request) if fault in odd else answer(fault)
    for call in (
        lambda: batches[0],
        lambda: js.open_tokens(url, store=store),
        lambda: js.FileList.find(url, store=store),
    ):
        with pytest.raises((OSError, js.DataError), match=r"d/a\.bin") as caught:
            call()
        assert SECRET not in told(caught.value)


def test_nothing_shown_or_stored_holds_a_credential(tmp_path, guarded, caplog, monkeypatch):
    url, store = guarded
    caplog.set_level(logging.DEBUG, "jaxstream")
    monkeypatch.setenv("JAXSTREAM_CACHE", str(tmp_path / "indexes"))
    corpus = js.open_tokens(url, dtype="uint16", eos_id=49, store=store)
    batches = js.packed(corpus, 64).batch(2)
    with pytest.raises(js.DataError) as caught:
        js.open_tokens(url, store=store)
    info = command("info", url, "--dtype", "uint16", "--store-options", json.dumps(store.options)).output
    said = [corpus, corpus.name, store, batches, batches.explain(0), state_after(batches, 1), info, told(caught.value)]
    said += [js.FileList.find(url, store=store), caplog.text]
    assert "d/a.bin" in repr(corpus) and "d/a.bin" in repr(batches.explain(0)) and SECRET not in repr(said)
    stored = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len(stored) > 3 and not [path for path in stored if SECRET.encode() in bytes(path) + path.read_bytes()]


def test_a_login_reaches_a_files_neighbours_and_a_corpuss_shards(tmp_path, web):
    megatron(tmp_path, 0, [[1, 2], [3]])
    js.write_tokens(tmp_path / "ours", [[4, 5]])
    web.edit = lambda request, *_: None if "Authorization" in request.headers else answer(401)
    url = web.url.replace("//", f"//me:{SECRET}@")
    assert listed(js.open_tokens([f"{url}/p0.bin", f"{url}/ours"])) == [[1, 2], [3], [4, 5]]


def test_addresses_that_differ_only_in_their_query_stay_apart(tmp_path, web, caplog):
    (tmp_path / "get.txt").write_text("line\n")
    files = js.FileList.find(f"{web.url}/get.txt?id={{1..3}}&key={SECRET}").with_extensions("txt")
    assert list(files) == [f"{web.url}/get.txt?id={i}&key={SECRET}" for i in (1, 2, 3)]
    assert len(js.prepare(files, tmp_path / "out", workers=1, progress=False)) == 3
    assert SECRET not in (tmp_path / "out/manifest.json").read_text()
    with refused("credentials") as refusal:
        files.to_json()
    with js.allow("credentials"):
        assert js.FileList.from_json(files.to_json()) == files
    assert SECRET not in caplog.text + str(refusal.value)
    assert "?id=2" in js.FileList.find(f"{web.url}/get.txt?id={{1..3}}&download=true").to_json()


def test_a_store_that_repeats_the_key_in_its_refusal(bucket, s3_proxy):
    server, _ = s3_proxy
    body = f"<Error><Code>ExpiredToken</Code><Message>{SECRET} has expired</Message></Error>".encode()
    server.edit = lambda *_: answer(400, body)
    with pytest.raises(OSError, match="<hidden> has expired") as caught:
        js.FileList.find(f"{bucket[0]}/*", store=js.Store(options={**s3_options(server.url), "token": SECRET}))
    assert SECRET not in told(caught.value)


AMBIENT = dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_TOKEN"), SECRET)


def all_sent(server):
    return "".join(f"{path} {headers}" for _, path, headers in server.log)


@pytest.mark.parametrize("keys", ["options", "with a token", "client_kwargs", "profile", "anon"])
def test_the_environments_credentials_never_reach_an_endpoint_with_its_own(
    tmp_path, bucket, s3_proxy, monkeypatch, keys
):
    url, _, client = bucket
    server, _ = s3_proxy
    client.pipe(f"{url}/a.bin", TOKENS.tobytes(), ACL="public-read")
    (tmp_path / "profiles").write_text("[own]\naws_access_key_id = own\naws_secret_access_key = own\n")
    for name, value in {**AMBIENT, "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "profiles")}.items():
        monkeypatch.setenv(name, value)
    options = {
        "options": {"key": "own", "secret": "own"},
        "with a token": {"key": "own", "secret": "own", "token": "own token"},
        "client_kwargs": {"client_kwargs": {"aws_access_key_id": "own", "aws_secret_access_key": "own"}},
        "profile": {"profile": "own"},
        "anon": {"anon": True},
    }[keys]
    assert is_right(rows_at(f"{url}/a.bin", js.Store(options={"endpoint_url": server.url, **options})), 7)
    by_s3fs, signer, token = senders(server)[-1]
    assert not by_s3fs and ("Credential=own/" in signer) == (keys != "anon") and token == options.get("token")
    assert SECRET not in all_sent(server)


def test_the_environments_credentials_are_used_when_no_others_are_given(bucket, s3_proxy, monkeypatch):
    url, _, client = bucket
    server, _ = s3_proxy
    client.pipe(f"{url}/a.bin", TOKENS.tobytes())
    for name, value in AMBIENT.items():
        monkeypatch.setenv(name, value)
    assert is_right(rows_at(f"{url}/a.bin", js.Store(options={"endpoint_url": server.url})), 7)
    by_s3fs, signer, token = senders(server)[-1]
    assert not by_s3fs and f"Credential={SECRET}/" in signer and token == SECRET


def test_obstore_takes_up_renewed_credentials(tmp_path, bucket, s3_proxy, monkeypatch):
    url, _, client = bucket
    server, _ = s3_proxy
    client.pipe(f"{url}/a.bin", TOKENS.tobytes())
    keys = tmp_path / "keys.json"

    def issue(token):  # They run out soon, so botocore asks for new ones each time.
        end = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()
        issued = {"AccessKeyId": "own", "SecretAccessKey": "own", "SessionToken": token, "Expiration": end}
        keys.write_text(json.dumps({"Version": 1, **issued}))

    (tmp_path / "config").write_text(f"[profile renewed]\ncredential_process = cat {keys}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setattr("jaxstream.storage.backends.shortcut._CREDENTIALS_LIFE", timedelta(0))
    issue("first")
    rows = rows_at(f"{url}/a.bin", js.Store(options={"endpoint_url": server.url, "profile": "renewed"}))
    issue("second")
    assert is_right(rows, 7)
    by_s3fs, _, token = senders(server)[-1]
    assert not by_s3fs and token == "second"


@pytest.mark.parametrize("setting", ["key for encryption", "endpoint and payer"])
def test_obstore_takes_no_other_setting_from_the_environment(bucket, s3_proxy, web, monkeypatch, setting):
    url, _, client = bucket
    server, store = s3_proxy
    client.pipe(f"{url}/a.bin", TOKENS.tobytes())
    key = base64.b64encode(bytes(32)).decode()
    encrypting = {"AWS_SERVER_SIDE_ENCRYPTION": "sse-c", "AWS_SSE_CUSTOMER_KEY_BASE64": key}
    elsewhere = {"AWS_ENDPOINT_URL": web.url, "AWS_ENDPOINT_URL_S3": web.url, "AWS_REQUEST_PAYER": "true"}
    for name, value in (encrypting if setting == "key for encryption" else elsewhere).items():
        monkeypatch.setenv(name, value)
    assert is_right(rows_at(f"{url}/a.bin", store()), 7)
    assert not web.log and key not in all_sent(server) and "payer" not in all_sent(server).lower()


def test_no_store_with_its_own_options_is_sent_a_login_of_the_environment(tmp_path, place, monkeypatch):
    url = place.put("a.bin", TOKENS)
    (tmp_path / "netrc").write_text(f"default login me password {SECRET}\n")
    for name, value in {**AMBIENT, "HF_TOKEN": SECRET, "NETRC": str(tmp_path / "netrc")}.items():
        monkeypatch.setenv(name, value)
    assert is_right(rows_at(url, place.store()), 7)
    assert SECRET not in all_sent(place.server) and "Basic" not in all_sent(place.server)
