"""`HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY`, for the clients that do not follow them by themselves."""

import functools
import os
from collections.abc import Mapping
from typing import Any


def named_proxy(scheme: str) -> str | None:
    """Returns the proxy that the environment names for `http` or `https`. The name in lower case comes first."""
    proxy = os.environ.get(f"{scheme}_proxy", os.environ.get(f"{scheme.upper()}_PROXY"))
    if not proxy:
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def is_exempt(host: str | None, port: int | None) -> bool:
    """Returns whether `NO_PROXY` names this host."""
    import urllib.request  # Slow to import, and only a host with a proxy needs it.

    return bool(urllib.request.proxy_bypass(f"{host}:{port}" if port else str(host)))


def with_proxies(session: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options of an aiohttp session, made to follow the environment unless they set `trust_env`.

    That option would do it too, but it also sends logins from `~/.netrc`, and costs two threads' turns a request.
    """
    return dict(session) if "trust_env" in session else {"request_class": _proxied_request(), **session}


@functools.cache
def _proxied_request() -> type:
    import aiohttp
    import yarl

    class ProxiedRequest(aiohttp.ClientRequest):
        """A request that chooses its own proxy. Each redirect makes a new one."""

        def __init__(self, method: str, url: yarl.URL, **options: Any) -> None:
            proxy = named_proxy(url.scheme)
            if proxy and options.get("proxy") is None and not is_exempt(url.host, url.port):
                options["proxy"] = yarl.URL(proxy)
            super().__init__(method, url, **options)

    return ProxiedRequest
