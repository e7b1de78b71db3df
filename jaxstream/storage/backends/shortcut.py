"""Ranges of S3 objects through obstore, which takes a small part of the processor time that s3fs takes.

obstore is given the endpoint, the region and the credentials that s3fs has settled on, and a request that it fails is
made again through s3fs. So `Store(options=...)` means the same with it or without.
"""

import importlib.util
import os
import re
import sys
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from jaxstream.storage.backends.base import Reply
from jaxstream.storage.backends.proxies import is_exempt, named_proxy

Credentials = tuple[str, str, str | None]
"""The key, the secret and the session token."""

_STRIKES = 8
_REST = 60.0
# obstore asks again five minutes before this ends, and botocore renews credentials ten minutes before they run out.
_CREDENTIALS_LIFE = timedelta(minutes=6)
# Any other option, such as a certificate or a payer, changes a request in a way that obstore is not told.
_PLAIN = {"anon", "endpoint_url", "key", "secret", "token", "profile", "use_ssl", "cache_regions", "client_kwargs"}
_PLAIN_CLIENT = {"endpoint_url", "region_name", "aws_access_key_id", "aws_secret_access_key", "aws_session_token"}

_usable = importlib.util.find_spec("obstore") is not None


def _after_fork() -> None:
    global _usable
    _usable = _usable and "obstore" not in sys.modules  # Its threads stayed in the parent.


os.register_at_fork(after_in_child=_after_fork)


def suits(options: Mapping[str, Any]) -> bool:
    """Returns whether obstore can be used in this process for a store with these options."""
    # With these set, obstore would send a key for encryption to any endpoint, and no setting of its own stops that.
    encrypts = any(name.upper().startswith(("AWS_SSE_", "AWS_SERVER_SIDE_ENCRYPTION")) for name in os.environ)
    plain = set(options) <= _PLAIN and set(options.get("client_kwargs") or ()) <= _PLAIN_CLIENT
    return _usable and plain and not encrypts


class Endpoint(NamedTuple):
    """Where s3fs sends its requests. With `virtual`, a bucket is part of the host's name and not of the path."""

    url: str
    region: str
    virtual: bool

    def of_bucket(self, bucket: str) -> str:
        """Returns the URL to which a key is added."""
        scheme, _, host = self.url.rstrip("/").partition("://")
        virtual = self.virtual
        if re.fullmatch(r"s3(\.[a-z0-9-]+)?\.amazonaws\.com", host):
            host = f"s3.{self.region}.amazonaws.com"
            virtual = "." not in bucket  # Amazon's certificates do not cover such a name.
        return f"{scheme}://{bucket}.{host}" if virtual else f"{scheme}://{host}/{bucket}"


class Shortcut:
    """Reads one bucket through obstore. Its requests are signed with what `credentials` returns, if that is given."""

    def __init__(
        self, bucket: str, endpoint: Endpoint, credentials: Callable[[], Credentials] | None, timeout: float
    ) -> None:
        self.endpoint = endpoint
        self._bucket = bucket
        self._credentials = credentials
        self._timeout = timeout
        self._store: Any = None
        self._strikes = 0
        self._rests_until = 0.0

    def _connect(self) -> Any:
        from obstore.store import S3Store

        url = self.endpoint.of_bucket(self._bucket)
        # obstore takes from the environment whatever is not given, so even the defaults are given.
        config: Any = {
            "endpoint": url,
            "aws_endpoint_url_s3": url,
            "virtual_hosted_style_request": True,  # This takes the endpoint as the bucket's own.
            "region": self.endpoint.region,
            "skip_signature": self._credentials is None,
            "request_payer": False,
            "aws_s3_express": False,
        }
        options: Any = {"allow_http": True, "timeout": timedelta(seconds=self._timeout), **_proxy_options(url)}
        retries: Any = {"max_retries": 0}
        provider = self._credentials and _provider(self._credentials)
        return S3Store(
            self._bucket, config=config, client_options=options, retry_config=retries, credential_provider=provider
        )

    def takes(self, key: str) -> bool:
        """Returns whether to try this key now. obstore tidies a key's slashes, and might then read another object."""
        return "" not in key.split("/") and time.monotonic() >= self._rests_until

    def read(self, key: str, version_id: str | None, start: int, stop: int, etag: str | None) -> Reply | None:
        """Returns the bytes [start, stop), or None if s3fs should make this request."""
        asked = {"range": (start, stop), "if_match": etag, "version": version_id}
        try:
            if self._store is None:
                self._store = self._connect()
            reply = self._store.get(key, options={name: value for name, value in asked.items() if value})
            about = reply.meta
            data = reply.bytes().to_bytes()
        except Exception:
            return None
        self._strikes = 0
        return Reply(data, about["size"], about["e_tag"])

    def strike(self) -> None:
        """Counts a request that failed here and not in s3fs. After several in a row, s3fs takes over for a while."""
        self._strikes += 1
        if self._strikes >= _STRIKES:
            self._rests_until = time.monotonic() + _REST


def _provider(credentials: Callable[[], Credentials]) -> Any:
    """Returns a `credential_provider`. Given keys in its place, obstore adds the environment's session token."""

    def provide() -> dict[str, Any]:
        key, secret, token = credentials()
        end = datetime.now(UTC) + _CREDENTIALS_LIFE
        return {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": end}

    return provide


def _proxy_options(url: str) -> dict[str, str]:
    """Returns the options that make obstore choose as the other clients do. It would ignore a port in `NO_PROXY`."""
    parts = urlsplit(url)
    proxy = named_proxy(parts.scheme)
    if proxy is None:
        return {}
    return {"proxy_url": proxy, "proxy_excludes": str(parts.hostname) if is_exempt(parts.hostname, parts.port) else ""}
