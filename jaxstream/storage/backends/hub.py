"""`hf://`: repositories on the Hugging Face Hub, each read at one commit.

A pinned address carries its commit as if it were a login, `hf://commit:SHA@datasets/owner/name/file`. So names
can be joined to it as to any folder, and what is shown is what the user typed.
"""

import functools
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from jaxstream.storage import job
from jaxstream.storage.backends.base import Backend, Entry, Reply, entry_of, range_header, size_in_reply

_PINNED = re.compile(r"hf://commit:(\w+)@(.*)", re.DOTALL)
_EXPIRED = (400, 401, 403, 404, 410)  # What the hosts of signed addresses answer once one has run out.
_DOWNLOADS_KEPT = 16_384


@dataclass
class Download:
    """A file's address on the Hub, and the `target` to which the Hub last redirected it, which may be the same."""

    source: str
    target: str | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class HubBackend(Backend):
    extra = "hf"

    def __init__(self, protocol: str, options: Mapping[str, Any], timeout: float, concurrency: int) -> None:
        super().__init__(protocol, options, timeout, concurrency)
        self._downloads = functools.lru_cache(_DOWNLOADS_KEPT)(self._new_download)
        self._downloads_lock = threading.Lock()
        # The client lists a whole folder to look up one file, and remembers it. Many threads would each list it.
        self._lock = threading.Lock()

    def _options(self, given: dict[str, Any]) -> dict[str, Any]:
        return {"skip_instance_cache": True, **given}  # A shared one remembers, from before a login, what is missing.

    def pin(self, address: str, pins: dict[str, str]) -> str:
        from huggingface_hub import HfApi

        if _PINNED.match(address) or address.startswith("hf://buckets/"):  # A bucket has no commits.
            return address
        place = self.system.resolve_path(address)
        name = f"{place.repo_type} {place.repo_id} {place.revision}"
        if name not in pins:
            api = HfApi(endpoint=self.system.endpoint, token=self.system.token)
            about = api.repo_info(
                place.repo_id, repo_type=place.repo_type, revision=place.revision, timeout=self.timeout
            )
            pins[name] = str(about.sha)
        return f"hf://commit:{pins[name]}@{address.removeprefix('hf://')}"

    def _path(self, address: str) -> str:
        """Returns the address as the client spells it."""
        pinned = _PINNED.match(address)
        if not pinned:
            self.system.invalidate_cache(address)
            return address
        place = self.system.resolve_path(pinned[2])
        kind = "" if place.repo_type == "model" else f"{place.repo_type}s/"
        return f"{kind}{place.repo_id}@{pinned[1]}/{place.path_in_repo}".rstrip("/")

    def stat(self, address: str) -> Entry:
        with self._lock:
            return entry_of("", self.system.info(self._path(address)))

    def page(self, folder: str, stem: str, deep: bool, cursor: Any) -> tuple[list[Entry], Any]:
        with self._lock:
            path = self._path(folder)
            infos = list(self.system.find(path, detail=True).values()) if deep else self.system.ls(path, detail=True)
        return self._inside(f"hf://{path.removeprefix('hf://')}", infos), None

    def _new_download(self, address: str, version: str | None) -> Download:
        with self._lock:
            return Download(self.system.url(self._path(address)))

    def _download(self, address: str, version: str | None) -> Download:
        """Returns what is known of where a file is. A target holds one content, so it is kept only with a version."""
        is_pinned = _PINNED.match(address) is not None
        if not (is_pinned or version):
            return self._new_download(address, None)
        with self._downloads_lock:  # Threads that come together must get the same one.
            return self._downloads(address, None if is_pinned else version)

    def _send(self, method: str, url: str, headers: dict[str, str]) -> Any:
        """Makes a request, with the token only if it goes to the Hub. The session drops it when it is redirected."""
        from huggingface_hub.utils import build_hf_headers, get_session

        is_hub = urlsplit(url)[:2] == urlsplit(self.system.endpoint)[:2]
        identity = build_hf_headers(token=self.system.token if is_hub else False)
        return get_session().request(method, url, headers={**identity, **headers}, timeout=self.timeout)

    def _get(self, download: Download, headers: dict[str, str]) -> Any:
        """Asks the Hub only for a file's first range, or when its redirect has expired, since it limits requests."""
        with job.holding(download.lock):
            target = download.target
            if target is None:
                reply = self._send("GET", download.source, headers)
                if reply.history or reply.status_code < 300:
                    download.target = str(reply.url)
                return reply
        reply = self._send("GET", target, headers)
        if reply.status_code not in _EXPIRED or target == download.source:
            return reply
        with job.holding(download.lock):
            if download.target == target:  # No other thread has renewed it.
                renewal = self._send("HEAD", download.source, {"Accept-Encoding": "identity"})
                if not renewal.history and renewal.status_code >= 300:
                    return renewal
                download.target = str(renewal.url)
            target = str(download.target)
        return self._send("GET", target, headers)

    def read(self, address: str, start: int, stop: int, version: str | None) -> Reply:
        """Asks for these bytes alone. The client's own reads fetch 5 MiB more."""
        from huggingface_hub.utils import hf_raise_for_status

        reply = self._get(self._download(address, version), range_header(start, stop))
        hf_raise_for_status(reply)
        size = size_in_reply(address, start, stop, reply.status_code, reply.headers)
        return Reply(reply.content, size, version if _PINNED.match(address) else self.stat(address).version)
