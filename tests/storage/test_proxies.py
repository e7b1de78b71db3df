"""The proxies of the environment. The proxy is a loopback server, and so is every store behind it."""

import base64

import huggingface_hub
import pytest
import s3fs

import jaxstream as js
from tests.storage.servers import Server, answer
from tests.storage.test_requests import TOKENS, is_right, rows_at
from tests.storage.test_secrets import SECRET, told

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture
def setenv(monkeypatch):
    """A function that sets the only variables about proxies."""

    def forget():  # These clients read the variables when they connect, and are shared.
        huggingface_hub.close_session()
        s3fs.S3FileSystem.clear_instance_cache()

    def set_only(**variables):
        for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
            monkeypatch.delenv(name.upper(), raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        forget()

    yield set_only
    forget()


def asked(server):
    return len(server.log)


@pytest.mark.parametrize("name", ["HTTP_PROXY", "http_proxy"])
def test_every_request_goes_through_the_proxy_with_its_login(place, setenv, name):
    url = place.put("a.bin", TOKENS)
    with Server(place.server.server_port) as proxy:
        setenv(**{name: proxy.url.replace("//", f"//me:{SECRET}@")})
        store = place.store()
        assert is_right(rows_at(url, store), 7) and len(js.FileList.find(f"{place.url}/*.bin", store=store)) == 1
        if place.protocol != "http":
            js.write_tokens(f"{place.url}/c", [[1]], store=store)
    login = "Basic " + base64.b64encode(f"me:{SECRET}".encode()).decode()
    assert asked(proxy) == asked(place.server)
    assert {headers["Proxy-Authorization"] for _, _, headers in proxy.log} == {login}


@pytest.mark.parametrize("exempt", ["example.org,127.0.0.1", "127.0.0.1:{port}", "*"])
def test_no_request_goes_through_the_proxy_to_a_host_in_no_proxy(place, setenv, exempt):
    url = place.put("a.bin", TOKENS)
    with Server(place.server.server_port) as proxy:
        setenv(HTTP_PROXY=proxy.url, NO_PROXY=exempt.format(port=place.server.server_port))
        assert is_right(rows_at(url, place.store()), 7)
    assert not asked(proxy)


def test_https_asks_its_own_proxy_for_a_tunnel_and_no_error_holds_the_login(place, setenv):
    secure = place.server.url.replace("http:", "https:")
    options = {name: secure if value == place.server.url else value for name, value in place.store().options.items()}
    with Server(place.server.server_port) as proxy:
        setenv(HTTPS_PROXY=proxy.url.replace("//", f"//me:{SECRET}@"))
        proxy.around = lambda *_: answer(407)
        with pytest.raises(OSError, match=r"407|proxy") as caught:
            rows_at(f"{place.url}/a.bin".replace("http:", "https:"), js.Store(options=options, attempts=1))
    assert {(command, path) for command, path, _ in proxy.log} == {("CONNECT", secure.removeprefix("https://"))}
    assert SECRET not in told(caught.value)


def test_each_step_of_a_redirect_chooses_its_own_way(tmp_path, web, setenv):
    TOKENS.tofile(tmp_path / "a.bin")
    with Server(tmp_path) as near, Server(web.server_port) as proxy:
        near.edit = lambda request, *_: answer(302, Location=web.url + request.path)
        setenv(HTTP_PROXY=proxy.url.removeprefix("http://"), NO_PROXY=f"127.0.0.1:{near.server_port}")
        assert is_right(rows_at(f"{near.url}/a.bin"), 7)
    assert asked(near) == asked(proxy) == asked(web)


def test_the_stores_own_options_come_before_the_environment(tmp_path, web, setenv):
    TOKENS.tofile(tmp_path / "a.bin")
    with Server(web.server_port) as ambient, Server(web.server_port) as chosen:
        setenv(HTTP_PROXY=ambient.url)
        for options in ({"proxy": chosen.url}, {"client_kwargs": {"trust_env": False}}):
            assert is_right(rows_at(f"{web.url}/a.bin", js.Store(options=options)), 7)
    assert not asked(ambient) and 0 < asked(chosen) < asked(web)
