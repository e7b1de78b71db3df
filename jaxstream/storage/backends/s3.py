"""`s3://`, through s3fs."""

import asyncio
from collections.abc import Mapping
from typing import Any

from jaxstream.storage.backends import base, shortcut
from jaxstream.storage.backends.base import Entry, Reply, range_header, size_in_reply


class Backend(base.Backend):
    extra = "s3"

    def __init__(self, protocol: str, options: Mapping[str, Any], timeout: float, concurrency: int) -> None:
        super().__init__(protocol, options, timeout, concurrency)
        self._shortcuts: dict[str, shortcut.Shortcut] | None = {} if shortcut.suits(options) else None

    def _options(self, given: dict[str, Any]) -> dict[str, Any]:
        # The client's default of 10 connections would cap the concurrency.
        return {**given, "config_kwargs": {"max_pool_connections": self.concurrency, **given.get("config_kwargs", {})}}

    def _call(self, method: str, **arguments: Any) -> Any:
        return self.system.call_s3(method, timeout=self.timeout, **self.system.req_kw, **arguments)

    def stat(self, address: str) -> Entry:
        bucket, key, _ = self.system.split_path(address)
        if not key:
            return Entry("", folder=True)
        reply = self._call("head_object", Bucket=bucket, Key=key)
        return Entry("", reply["ContentLength"], reply.get("ETag", ""))

    def page(self, folder: str, stem: str, deep: bool, cursor: Any) -> tuple[list[Entry], Any]:
        bucket, key, _ = self.system.split_path(folder)
        prefix, resume = key and f"{key}/", {"ContinuationToken": cursor} if cursor else {}
        page = self._call(
            "list_objects_v2", Bucket=bucket, Prefix=prefix + stem, Delimiter="" if deep else "/", **resume
        )
        files = [Entry(o["Key"][len(prefix) :], o["Size"], o.get("ETag", "")) for o in page.get("Contents", [])]
        folders = [Entry(o["Prefix"][len(prefix) : -1], folder=True) for o in page.get("CommonPrefixes", [])]
        return files + folders, page["NextContinuationToken"] if page.get("IsTruncated") else None

    async def _read(self, address: str, start: int, stop: int, version: str | None) -> Reply:
        bucket, key, _ = self.system.split_path(address)
        asked = {"Range": range_header(start, stop)["Range"], **({"IfMatch": version} if version else {})}
        reply = await self.system._call_s3("get_object", Bucket=bucket, Key=key, **self.system.req_kw, **asked)
        try:
            # S3 sends the stored bytes whatever their Content-Encoding, so that header is left out.
            headers = {"Content-Length": reply.get("ContentLength", 0), "Content-Range": reply.get("ContentRange")}
            size = size_in_reply(address, start, stop, reply["ResponseMetadata"]["HTTPStatusCode"], headers)
            return Reply(await reply["Body"].read(), size, reply.get("ETag"))
        finally:
            reply["Body"].close()

    async def _watched_read(self, address: str, start: int, stop: int, version: str | None) -> tuple[Reply, Any, Any]:
        """A read, the last request that was sent for it, and the credentials that signed that, if any did."""
        await self.system.set_session()
        client, task, sent = await self.system.get_s3(self.system.split_path(address)[0]), asyncio.current_task(), []

        def watch(request: Any, **_: Any) -> None:
            if asyncio.current_task() is task:
                sent.append(request)

        client.meta.events.register("before-send.s3.GetObject", watch)
        try:
            reply = await self._read(address, start, stop, version)
        finally:
            client.meta.events.unregister("before-send.s3.GetObject", watch)
        credentials = getattr(getattr(client, "_request_signer", None), "_credentials", None)
        return reply, sent[-1] if sent else None, credentials and await credentials.get_frozen_credentials()

    def read(self, address: str, start: int, stop: int, version: str | None) -> Reply:
        if self._shortcuts is not None:
            bucket, key, _ = self.system.split_path(address)
            quick = self._shortcuts.get(bucket) or self._shortcuts.setdefault(
                bucket, shortcut.Shortcut(bucket, self.timeout)
            )
            if quick.is_due():
                reply, request, credentials = self._wait(self._watched_read, address, start, stop, version)
                if request is not None:
                    quick.learn(request, key, credentials)
                return reply
            if quickly := quick.read(key, start, stop, version):
                return quickly
        return self._wait(self._read, address, start, stop, version)
