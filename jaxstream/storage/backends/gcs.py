"""`gs://`: the JSON API, over gcsfs's endpoint, session and credentials.

gcsfs's own reads hide the reply's headers, which say what version was read, and spend half a minute retrying a 401.
"""

import json
from typing import Any
from urllib.parse import quote

from jaxstream.storage.backends.base import Backend, Entry, Reply, Status, gzipped, range_header, size_in_reply

_LISTED = "kind,nextPageToken,prefixes,items(name,size,generation,contentEncoding)"


class GcsBackend(Backend):
    extra = "gcs"

    def _get(self, url: str, query: dict[str, Any], headers: dict[str, str], check: Any = None) -> tuple[Any, bytes]:
        """Returns the reply, which `check` may refuse before the body is read, and its body."""
        system = self.system
        if system.requester_pays:
            query["userProject"] = system.requester_pays if isinstance(system.requester_pays, str) else system.project
        query = {name: value for name, value in query.items() if value}

        async def send() -> tuple[Any, bytes]:
            async with (await system._set_session()).get(url, params=query, headers=headers) as reply:
                if reply.status >= 300:
                    raise Status(reply.status, _message(await reply.read()))
                if check:
                    check(reply)
                return reply, await reply.read()

        self._sign(headers)
        try:
            return self._wait(send)
        except Status as error:
            if error.status != 401 or system.credentials.credentials is None:
                raise
        self._sign(headers)  # The token may have run out on the way.
        return self._wait(send)

    def _sign(self, headers: dict[str, str]) -> None:
        try:
            self.system.credentials.apply(headers)
        except Exception as error:  # gcsfs calls this a 401, though the token service may only be busy.
            raise ConnectionError(f"the credentials could not be refreshed: {error.__cause__ or error}") from None

    def stat(self, address: str) -> Entry:
        bucket, key, generation = self.system.split_path(address)
        if not key:
            return Entry("", folder=True)
        url = f"{self.system.base}b/{bucket}/o/{quote(key, safe='')}"
        return _entry("", json.loads(self._get(url, {"generation": generation}, {})[1]))

    def page(self, folder: str, stem: str, deep: bool, cursor: Any) -> tuple[list[Entry], Any]:
        bucket, key, _ = self.system.split_path(folder)
        prefix = key and f"{key}/"
        query = {"prefix": prefix + stem, "delimiter": "" if deep else "/", "pageToken": cursor, "fields": _LISTED}
        page = json.loads(self._get(f"{self.system.base}b/{bucket}/o", query, {})[1])
        files = [_entry(item["name"][len(prefix) :], item) for item in page.get("items", [])]
        folders = [Entry(name[len(prefix) : -1], folder=True) for name in page.get("prefixes", [])]
        return files + folders, page.get("nextPageToken")

    def read(self, address: str, start: int, stop: int, version: str | None) -> Reply:
        def size(reply: Any) -> int | None:
            if reply.headers.get("x-goog-stored-content-encoding") == "gzip":
                raise gzipped(address)
            return size_in_reply(address, start, stop, reply.status, reply.headers)

        reply, data = self._get(
            self.system.url(address), {"ifGenerationMatch": version}, range_header(start, stop), size
        )
        # GCS always names the generation. An emulator that does not may have ignored the condition too.
        return Reply(data, size(reply), reply.headers.get("x-goog-generation") or self.stat(address).version)

    def put_over(self, path: str, address: str, version: str | None) -> None:
        self.system.put_file(path, address, if_generation_match=int(version or 0))


def _entry(name: str, item: dict[str, Any]) -> Entry:
    return Entry(
        name, int(item["size"]), str(item.get("generation", "")), gzipped=item.get("contentEncoding") == "gzip"
    )


def _message(body: bytes) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return body.decode(errors="replace")
