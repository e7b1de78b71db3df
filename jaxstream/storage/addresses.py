"""Addresses, which may hold credentials, and the URLs that stand for them wherever people can read them."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from typing import Any

from jaxstream.order.arrays import digest

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_PROTOCOL = re.compile(r"[a-z][a-z0-9+]*://")
_CREDENTIAL = re.compile(r"(sig|token|key|secret|credential|auth|pass)[^&=]*=|[^&=]{20}", re.IGNORECASE)
_LOGIN = re.compile(r"(?<=://)[^/\s]*:[^/\s]*@|(?:(?<=http://)|(?<=https://))[^/?\s]*@")
_QUERY = re.compile(r"(?<=\S)\?(?!<hidden )[^\s'\"]+")
# A pattern cannot have a version. The query is hidden once the address is shown.
_VERSIONED = re.compile(r"s3a?://[^?*\[]+\?(versionId=.|<hidden )|gc?s://[^?*\[]+\?(generation=[0-9]+$|<hidden )")
_SECRET_OPTION = re.compile(r"key|secret|token|pass|auth|cred|cookie|header|param|proxy|connection_string", re.I)


def is_remote(url: str) -> bool:
    return _PROTOCOL.match(url) is not None


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def names_version(address: str) -> bool:
    """Returns whether the address asks for one version of an object in a bucket.

    >>> names_version("s3://bucket/a.bin?versionId=7"), names_version("gs://bucket/a.bin?generation=7")
    (True, True)
    """
    return "?" in address and _VERSIONED.match(address) is not None


def split_query(address: str) -> tuple[str, str]:
    """Returns what comes before a web address's `?` or an object's version, and the rest.

    In any other path, `?` is part of a name.
    """
    has_query = is_http(address) or names_version(address)
    path, mark, query = address.partition("?") if has_query else (address, "", "")
    return path, mark + query


def as_url(path: str | os.PathLike[str]) -> str:
    """Returns a URL as it is, or an absolute path, so that a later change of directory does no harm."""
    text = os.fspath(path).removeprefix("file://")
    if not is_remote(text):
        return os.path.abspath(os.path.expanduser(text))
    return text if split_query(text)[1] else text.rstrip("/")


def as_urls(paths: Paths) -> list[str]:
    urls = [as_url(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if not urls:
        raise ValueError("no path was given")
    return urls


def name_order(url: str) -> list[str]:
    """Returns the sort key of a path: by code point, a folder at a time, whatever the locale or the store."""
    return url.split("/")


def shared_folder(folders: Iterable[str]) -> str:
    """Returns the deepest folder that is, or holds, each of these."""
    levels = zip(*(folder.split("/") for folder in folders), strict=False)
    return "/".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))


def shown_together(addresses: list[str]) -> str:
    return shown(addresses[0]) + (f" and {len(addresses) - 1} more" if len(addresses) > 1 else "")


def unpinned(address: str) -> str:
    """Returns a Hub address without the commit that it was found at. `backends.hub` says how one is pinned."""
    return shown(address) if address.startswith("hf://") else address


def shown(address: str) -> str:
    """Returns the address without its login, and with a hash for its query, which may be all that tells two apart.

    >>> shown("https://me:password@example.org/a.bin?signature=secret")
    'https://example.org/a.bin?<hidden d80c202c772b>'
    """
    if ("@" not in address and "?" not in address) or not is_remote(address):
        return address
    path, query = split_query(address)
    hidden = query if not query or query.startswith("?<hidden ") else f"?<hidden {digest(query)[:12]}>"
    return _LOGIN.sub("", path, count=1) + hidden


def holds_credential(address: str) -> bool:
    """Returns whether a web address has a login, or a query with a long value or one that is named like a secret.

    >>> holds_credential("https://example.org/a.bin?sig=1"), holds_credential("https://example.org/a.bin?download=true")
    (True, False)
    """
    path, query = split_query(address)
    return is_http(address) and (_LOGIN.search(path) is not None or _CREDENTIAL.search(query) is not None)


def scrubbed(text: str, address: str, options: Mapping[str, Any]) -> str:
    """Returns what a client or a server said of a request, less logins, queries and the secrets in `options`."""
    text = _QUERY.sub("?<hidden>", _LOGIN.sub("", text))
    quoted = [*re.findall(r"=([^&]{8,})", split_query(address)[1]), *_secrets(options, False)]
    # "Bearer X" may come back as X alone. Very short words would match by chance.
    for secret in sorted({word for value in quoted for word in value.split() if len(word) > 4}, key=len, reverse=True):
        text = text.replace(secret, "<hidden>")
    return text


def _secrets(value: Any, secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secrets(inner, secret or bool(_SECRET_OPTION.search(str(name))))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secrets(inner, secret)
    elif secret and isinstance(value, str):
        yield value
