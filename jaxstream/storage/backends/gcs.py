"""`gs://`: the JSON API, over gcsfs's endpoint, session and credentials.

gcsfs's own reads hide the reply's headers, which say what version was read, and spend half a minute retrying a 401.
"""

import json
from pathlib import Path
from typing import Any
from urllib.parse import quote

from jaxstream.storage.addresses import split_query
from jaxstream.storage.backends.base import Backend, Entry, Reply, Status, gzipped, range_header, size_in_reply
from jaxstream.storage.backends.proxies import with_proxies

_LISTED = "kind,nextPageToken,prefixes,items(name,size,generation,contentEncoding)"
_BYTES_A_TIMEOUT = 16 << 20  # An upload may take one time-out for each so many bytes.


class GcsBackend(Backend):
    extra = "gcs"

    def _options(self, given: dict[str, Any]) -> dict[str, Any]:
        return {**given, "session_kwargs": with_proxies(given.get("session_kwargs") or {})}

    def _send(
        self, url: str, query: dict[str, Any], headers: dict[str, str], check: Any = None, upload: bytes | None = None
    ) -> tuple[Any, bytes]:
        """Makes a GET, or a POST of `upload`. Returns the reply, which `check` may refuse unread, and its body."""
        system = self.system
        if system.requester_pays:
            query["userProject"] = system.requester_pays if isinstance(system.requester_pays, str) else system.project
        query = {name: value for name, value in query.items() if value}
        method = "GET" if upload is None else "POST"
        timeouts = 1 + len(upload or b"") // _BYTES_A_TIMEOUT

        async def send() -> tuple[Any, bytes]:
            session = await system._set_session()
            async with session.request(method, url, params=query, headers=headers, data=upload) as reply:
                if reply.status >= 300:
                    raise Status(reply.status, _message(await reply.read()), reply.headers)
                if check:
                    check(reply)
                return reply, await reply.read()

        self._sign(headers)
        try:
            return self._wait(send, timeouts=timeouts)
        except Status as error:
            if error.status != 401 or system.credentials.credentials is None:
                raise
        self._sign(headers)  # The token may have run out on the way.
        return self._wait(send, timeouts=timeouts)

    def _sign(self, headers: dict[str, str]) -> None:
        try:
            self.system.credentials.apply(headers)
        except Exception as error:  # gcsfs calls this a 401, though the token service may only be busy.
            raise ConnectionError(f"the credentials could not be refreshed: {error.__cause__ or error}") from None

    def _object(self, address: str) -> tuple[str, str, str | None]:
        """Returns the bucket, the key, and the generation if the address asks for one."""
        path, query = split_query(address)
        bucket, key, generation = self.system.split_path(path)
        return bucket, key, query.removeprefix("?generation=") or generation

    def stat(self, address: str) -> Entry:
        bucket, key, generation = self._object(address)
        if not key:
            return Entry("", folder=True)
        url = f"{self.system.base}b/{bucket}/o/{quote(key, safe='')}"
        return _entry("", json.loads(self._send(url, {"generation": generation}, {})[1]))

    def page(self, folder: str, stem: str, deep: bool, cursor: Any) -> tuple[list[Entry], Any]:
        bucket, key, _ = self.system.split_path(folder)
        prefix = key and f"{key}/"
        query = {"prefix": prefix + stem, "delimiter": "" if deep else "/", "pageToken": cursor, "fields": _LISTED}
        page = json.loads(self._send(f"{self.system.base}b/{bucket}/o", query, {})[1])
        files = [_entry(item["name"][len(prefix) :], item) for item in page.get("items", [])]
        folders = [Entry(name[len(prefix) : -1], folder=True) for name in page.get("prefixes", [])]
        return files + folders, page.get("nextPageToken")

    def read(self, address: str, start: int, stop: int, version: str | None) -> Reply:
        def size(reply: Any) -> int | None:
            if reply.headers.get("x-goog-stored-content-encoding") == "gzip":
                raise gzipped(address)
            return size_in_reply(address, start, stop, reply.status, reply.headers)

        path, _ = split_query(address)
        query = {"ifGenerationMatch": version}
        if path != address:
            query["generation"] = self._object(address)[2]
        reply, data = self._send(self.system.url(path), query, range_header(start, stop), size)
        # GCS always names the generation. An emulator that does not may have ignored the condition too.
        return Reply(data, size(reply), reply.headers.get("x-goog-generation") or self.stat(address).version)

    def put_over(self, path: str, address: str, version: str | None) -> None:
        """Makes the upload itself, because gcsfs before 2026.12 accepts a condition and does not send it."""
        bucket, key, _ = self._object(address)
        url = f"{self.system.base.removesuffix('/storage/v1/')}/upload/storage/v1/b/{bucket}/o"
        query = {"uploadType": "media", "name": key, "ifGenerationMatch": version or "0"}
        self._send(url, query, {"Content-Type": "application/octet-stream"}, upload=Path(path).read_bytes())


def _entry(name: str, item: dict[str, Any]) -> Entry:
    return Entry(
        name, int(item["size"]), str(item.get("generation", "")), gzipped=item.get("contentEncoding") == "gzip"
    )


def _message(body: bytes) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return body.decode(errors="replace")
