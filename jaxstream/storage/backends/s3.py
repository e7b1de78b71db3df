"""`s3://`, through s3fs."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from jaxstream.storage.backends import shortcut
from jaxstream.storage.backends.base import Backend, Entry, Reply, range_header, size_in_reply


class S3Backend(Backend):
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
        prefix = key and f"{key}/"
        resume = {"ContinuationToken": cursor} if cursor else {}
        page = self._call(
            "list_objects_v2", Bucket=bucket, Prefix=prefix + stem, Delimiter="" if deep else "/", **resume
        )
        files = [Entry(o["Key"][len(prefix) :], o["Size"], o.get("ETag", "")) for o in page.get("Contents", [])]
        folders = [Entry(o["Prefix"][len(prefix) : -1], folder=True) for o in page.get("CommonPrefixes", [])]
        return files + folders, page["NextContinuationToken"] if page.get("IsTruncated") else None

    def put_over(self, path: str, address: str, version: str | None) -> None:
        self.system.put_file(path, address, **({"IfMatch": version} if version else {"IfNoneMatch": "*"}))

    def _read(self, address: str, start: int, stop: int, version: str | None) -> Reply:
        bucket, key, _ = self.system.split_path(address)
        asked = {"Range": range_header(start, stop)["Range"], **({"IfMatch": version} if version else {})}
        reply = self._call("get_object", Bucket=bucket, Key=key, **asked)

        async def body() -> Reply:
            try:
                # S3 sends the stored bytes whatever their Content-Encoding, so that header is left out.
                headers = {"Content-Length": reply.get("ContentLength", 0), "Content-Range": reply.get("ContentRange")}
                size = size_in_reply(address, start, stop, reply["ResponseMetadata"]["HTTPStatusCode"], headers)
                return Reply(await reply["Body"].read(), size, reply.get("ETag"))
            finally:
                reply["Body"].close()

        return self._wait(body)

    @contextlib.contextmanager
    def _watched(self, bucket: str) -> Iterator[list[Any]]:
        """Yields a list of the reads that the client sends meanwhile, as they are after signing and redirection."""
        sent: list[Any] = []

        def watch(request: Any, **_: Any) -> None:
            sent.append(request)

        self.system.connect(timeout=self.timeout)
        events = self._wait(self.system.get_s3, bucket).meta.events
        events.register("before-send.s3.GetObject", watch)
        try:
            yield sent
        finally:
            events.unregister("before-send.s3.GetObject", watch)

    async def _credentials(self) -> shortcut.Credentials | None:
        system = self.system
        given = system.client_kwargs
        if system.anon:
            return None
        key = system.key or given.get("aws_access_key_id")
        if key:
            return (
                key,
                system.secret or given.get("aws_secret_access_key"),
                system.token or given.get("aws_session_token"),
            )
        found = await system.session.get_credentials()
        return found and tuple(await found.get_frozen_credentials())[:3]

    def read(self, address: str, start: int, stop: int, version: str | None) -> Reply:
        if self._shortcuts is None:
            return self._read(address, start, stop, version)
        bucket, key, _ = self.system.split_path(address)
        quick = self._shortcuts.get(bucket) or self._shortcuts.setdefault(
            bucket, shortcut.Shortcut(bucket, self.timeout)
        )
        if not quick.is_due():
            return quick.read(key, start, stop, version) or self._read(address, start, stop, version)
        with self._watched(bucket) as sent:
            reply = self._read(address, start, stop, version)
        quick.learn(sent, key, self._wait(self._credentials))
        return reply
