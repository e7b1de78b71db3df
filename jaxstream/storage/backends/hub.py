"""`hf://`: repositories on the Hugging Face Hub, each read at one commit.

A pinned address carries its commit as if it were a login, `hf://commit:SHA@datasets/owner/name/file`. So names
can be joined to it as to any folder, and what is shown is what the user typed.
"""

import re
import threading
from collections.abc import Mapping
from typing import Any

from jaxstream.storage.backends.base import Backend, Entry, Reply, entry_of, range_header, size_in_reply

_PINNED = re.compile(r"hf://commit:(\w+)@(.*)", re.DOTALL)


class HubBackend(Backend):
    extra = "hf"

    def __init__(self, protocol: str, options: Mapping[str, Any], timeout: float, concurrency: int) -> None:
        super().__init__(protocol, options, timeout, concurrency)
        self._downloads: dict[str, str] = {}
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

    def read(self, address: str, start: int, stop: int, version: str | None) -> Reply:
        """Makes one request, for these bytes alone. The client's own reads fetch 5 MiB more."""
        from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

        if address not in self._downloads:
            with self._lock:
                self._downloads[address] = self.system.url(self._path(address))
        headers = {**build_hf_headers(token=self.system.token), **range_header(start, stop)}
        reply = get_session().get(self._downloads[address], headers=headers, timeout=self.timeout)
        hf_raise_for_status(reply)
        size = size_in_reply(address, start, stop, reply.status_code, reply.headers)
        return Reply(reply.content, size, version if _PINNED.match(address) else self.stat(address).version)
