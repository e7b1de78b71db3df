"""Ranges of S3 objects through obstore, which takes a small part of the processor time that s3fs takes.

obstore is never told the user's options. It repeats what s3fs was seen to send (endpoint, region, credentials),
and a request that it fails is made again through s3fs. So `Store(options=...)` means the same with it or without.
"""

import importlib.util
import os
import re
import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any
from urllib.parse import quote

from jaxstream.storage.backends.base import Reply

Credentials = tuple[str, str, str | None]
"""The key, the secret and the session token."""

LIFE = 60.0
"""Seconds until s3fs makes a request again. It renews credentials at least ten minutes before they run out."""

_STRIKES = 8
# With any other option, such as a proxy or a certificate, there is more to a request than can be seen in it.
_PLAIN = {"anon", "endpoint_url", "key", "secret", "token", "profile", "use_ssl", "cache_regions", "client_kwargs"}
_PLAIN_CLIENT = {"endpoint_url", "region_name", "aws_access_key_id", "aws_secret_access_key", "aws_session_token"}
_PLAIN_HEADERS = {"x-amz-date", "x-amz-content-sha256", "x-amz-security-token", "x-amz-checksum-mode"}

_usable = importlib.util.find_spec("obstore") is not None


def _after_fork() -> None:
    global _usable
    _usable = _usable and "obstore" not in sys.modules  # Its threads stayed in the parent.


os.register_at_fork(after_in_child=_after_fork)


def suits(options: Mapping[str, Any]) -> bool:
    """Returns whether obstore can be used in this process for a store with these options."""
    return _usable and set(options) <= _PLAIN and set(options.get("client_kwargs") or ()) <= _PLAIN_CLIENT


class Shortcut:
    """Reads one bucket through obstore."""

    def __init__(self, bucket: str, timeout: float) -> None:
        self._bucket = bucket
        self._timeout = timeout
        self._config: dict[str, Any] | None = None
        self._store: Any = None
        self._learned = -LIFE
        self._strikes = 0  # Failures in a row.

    def is_due(self) -> bool:
        """Returns whether the caller should make a request through s3fs now, and `learn` from it."""
        due = time.monotonic() > self._learned + LIFE
        if due:
            self._learned = time.monotonic()
        return due

    def learn(self, sent: list[Any], key: str, credentials: Credentials | None) -> None:
        """Takes after the last of botocore's requests that was for `key`, unless it was out of the ordinary."""
        from obstore.store import S3Store

        configs = (_config(request, self._bucket, key, credentials) for request in reversed(sent))
        config = next(filter(None, configs), None)
        if config != self._config:
            options: Any = {"allow_http": True, "timeout": timedelta(seconds=self._timeout)}
            settings: Any = {"config": config, "client_options": options, "retry_config": {"max_retries": 0}}
            self._store = config and S3Store(self._bucket, **settings)
        self._config = config
        self._strikes = 0

    def read(self, key: str, start: int, stop: int, version: str | None) -> Reply | None:
        """Returns the bytes [start, stop), or None if s3fs should make this request."""
        # obstore tidies a key's slashes, and might then read another object.
        if self._store is None or self._strikes >= _STRIKES or "" in key.split("/"):
            return None
        try:
            reply = self._store.get(key, options={"range": (start, stop), **({"if_match": version} if version else {})})
            about = reply.meta
            data = reply.bytes().to_bytes()
        except Exception:
            self._strikes += 1
            return None
        self._strikes = 0
        return Reply(data, about["size"], about["e_tag"])


def _config(request: Any, bucket: str, key: str, credentials: Credentials | None) -> dict[str, Any] | None:
    endpoint = request.url.removesuffix(f"/{quote(key)}")
    headers = {name.lower(): value for name, value in request.headers.items()}
    in_bucket = endpoint.endswith(f"/{bucket}") or re.fullmatch(rf"https?://{re.escape(bucket)}\.[^/]+", endpoint)
    if not in_bucket or {name for name in headers if name.startswith("x-amz-")} - _PLAIN_HEADERS:
        return None
    # Both endpoints, or one in the environment would win. This style takes the endpoint as the bucket's own.
    config = {"endpoint": endpoint, "aws_endpoint_url_s3": endpoint, "virtual_hosted_style_request": True}
    if "authorization" not in headers:
        return {**config, "skip_signature": True}
    signed = re.match(r"AWS4-HMAC-SHA256 Credential=(.+)/\d+/([^/]+)/s3/", os.fsdecode(headers["authorization"]))
    if not signed or credentials is None or signed[1] != credentials[0]:
        return None
    named = zip(("access_key_id", "secret_access_key", "session_token"), credentials, strict=True)
    return {**config, "region": signed[2], "skip_signature": False, **{name: value for name, value in named if value}}
