"""`http://` and `https://`, over fsspec's aiohttp session."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlsplit

from jaxstream.storage.addresses import split_query
from jaxstream.storage.backends.base import Backend, Entry, Reply, Status, is_encoded, range_header, size_in_reply
from jaxstream.storage.backends.proxies import with_proxies


class HttpBackend(Backend):
    complete_listings = False  # An index page lists what its author chose to.

    def __init__(self, protocol: str, options: Mapping[str, Any], timeout: float, concurrency: int) -> None:
        super().__init__(protocol, options, timeout, concurrency)
        self._answers_head: set[str] = set()

    def _options(self, given: dict[str, Any]) -> dict[str, Any]:
        session = {"requote_redirect_url": False, **given.get("client_kwargs", {})}
        return {"get_client": _session, **given, "client_kwargs": with_proxies(session)}

    async def _send(self, method: str, address: str, headers: dict[str, str]) -> Any:
        import yarl

        # A signature covers the address as it is spelled, so only what cannot be sent at all is quoted.
        signed = split_query(address)[1]
        url = yarl.URL(quote(address, "%/:=&?~#+!$,;'@()*[]|"), encoded=True) if signed else None
        options = {"allow_redirects": True, **self.system.kwargs}
        options["headers"] = {**options.get("headers", {}), **headers}
        session = await self.system.set_session()
        reply = await session.request(method, url or self.system.encode_url(address), **options)
        if reply.status >= 300:
            reply.release()
            raise Status(reply.status, reply.reason or "", reply.headers)
        return reply

    async def _stat(self, method: str, address: str) -> Entry:
        async with await self._send(method, address, {"Accept-Encoding": "identity"}) as reply:
            return Entry("", reply.content_length, _version(reply.headers) or "", gzipped=is_encoded(reply.headers))

    def stat(self, address: str) -> Entry:
        """Asks with GET too, because some servers have no HEAD, and an address may be signed for GET alone."""
        host = urlsplit(address).netloc
        try:
            entry = self._wait(self._stat, "HEAD", address)
            if entry.size is not None:
                self._answers_head.add(host)
                return entry
        except Status as error:
            is_final = error.status == 404 and host in self._answers_head
            if is_final or "Retry-After" in error.headers:
                raise
        except ConnectionError:
            pass
        return self._wait(self._stat, "GET", address)

    def page(self, folder: str, stem: str, deep: bool, cursor: Any) -> tuple[list[Entry], Any]:
        links = self.system.ls(f"{folder}/", detail=False, timeout=self.timeout)
        names = {link[len(folder) + 1 :] for link in links if link.startswith(f"{folder}/") and "?" not in link}
        parts = {name.partition("/")[:2] for name in names}
        return [Entry(name, folder=bool(slash)) for name, slash in parts if name], None

    async def _read(self, address: str, start: int, stop: int, version: str | None) -> Reply:
        headers = range_header(start, stop)
        if version and version.startswith('"'):  # Only a strong ETag can be a condition.
            headers["If-Match"] = version
        async with await self._send("GET", address, headers) as reply:
            size = size_in_reply(address, start, stop, reply.status, reply.headers)
            return Reply(await reply.read(), size, _version(reply.headers, version))

    def read(self, address: str, start: int, stop: int, version: str | None) -> Reply:
        return self._wait(self._read, address, start, stop, version)


async def _session(**options: Any) -> Any:
    """Returns a session with no limit on connections, since aiohttp's 100 would cap the store's concurrency."""
    import aiohttp

    return aiohttp.ClientSession(
        **{"connector": options.pop("connector", None) or aiohttp.TCPConnector(limit=0), **options}
    )


def _version(headers: Mapping[str, str], known: str | None = None) -> str | None:
    """Returns the ETag, or else the date. A proxy may weaken or drop an ETag, which makes no other version."""
    tag = headers.get("ETag")
    date = headers.get("Last-Modified")
    if not known:
        return tag or date
    if known.endswith(" GMT"):
        return date
    return known if tag and tag.removeprefix("W/") == known.removeprefix("W/") else tag
