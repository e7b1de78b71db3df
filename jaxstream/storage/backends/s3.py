"""`s3://`, through s3fs."""

from typing import Any

from jaxstream.storage.backends import base
from jaxstream.storage.backends.base import Entry, Reply, range_header, size_in_reply


class Backend(base.Backend):
    extra = "s3"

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

    def read(self, address: str, start: int, stop: int, version: str | None) -> Reply:
        return self._wait(self._read, address, start, stop, version)
