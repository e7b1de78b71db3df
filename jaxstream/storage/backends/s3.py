"""`s3://`, through s3fs."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from jaxstream.storage.backends import shortcut
from jaxstream.storage.backends.base import Backend, Entry, Reply, range_header, size_in_reply
from jaxstream.storage.failures import boto_reply


class S3Backend(Backend):
    extra = "s3"

    def __init__(self, protocol: str, options: Mapping[str, Any], timeout: float, concurrency: int) -> None:
        super().__init__(protocol, options, timeout, concurrency)
        self.system.retries = 1  # `Client` makes the other attempts. It heeds `Retry-After`, and can be cancelled.
        self._suits_shortcut = shortcut.suits(options)
        self._shortcuts: dict[str, shortcut.Shortcut] = {}
        self._located: set[str] = set()
        self._is_failing = False

    def _options(self, given: dict[str, Any]) -> dict[str, Any]:
        # The client's default of 10 connections would cap the concurrency.
        config = {"max_pool_connections": self.concurrency, "retries": {"total_max_attempts": 1}}
        return {**given, "config_kwargs": {**config, **given.get("config_kwargs", {})}}

    def _call(self, method: str, **arguments: Any) -> Any:
        return self.system.call_s3(method, timeout=self.timeout, **self.system.req_kw, **arguments)

    def _object(self, address: str) -> dict[str, str]:
        """Returns the arguments that name an object, or the version of it that the address asks for."""
        path, _, version_id = address.partition("?versionId=")
        bucket, key, _ = self.system.split_path(path)
        return {"Bucket": bucket, "Key": key, **({"VersionId": version_id} if version_id else {})}

    def stat(self, address: str) -> Entry:
        named = self._object(address)
        if not named["Key"]:
            return Entry("", folder=True)
        reply = self._call("head_object", **named)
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
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        self.system.put_file(path, address, chunksize=1 << 31, **condition)  # In parts, it may lose the condition.

    def _read(self, address: str, start: int, stop: int, version: str | None) -> Reply:
        asked = {"Range": range_header(start, stop)["Range"], **({"IfMatch": version} if version else {})}
        reply = self._call("get_object", **self._object(address), **asked)

        async def body() -> Reply:
            try:
                # S3 sends the stored bytes whatever their Content-Encoding, so that header is left out.
                headers = {"Content-Length": reply.get("ContentLength", 0), "Content-Range": reply.get("ContentRange")}
                size = size_in_reply(address, start, stop, reply["ResponseMetadata"]["HTTPStatusCode"], headers)
                return Reply(await reply["Body"].read(), size, reply.get("ETag"))
            finally:
                reply["Body"].close()

        return self._wait(body)

    def read(self, address: str, start: int, stop: int, version: str | None) -> Reply:
        """Reads through obstore once s3fs has read from the bucket, except while the store is failing.

        Only the errors of s3fs tell the status and the headers of a reply.
        """
        if not self._suits_shortcut:
            return self._read(address, start, stop, version)
        named = self._object(address)
        bucket = named["Bucket"]
        quick = self._shortcuts.get(bucket)
        is_tried = quick is not None and not self._is_failing and quick.takes(named["Key"])
        if quick and is_tried:
            reply = quick.read(named["Key"], named.get("VersionId"), start, stop, version)
            if reply is not None:
                return reply
        try:
            reply = self._read(address, start, stop, version)
        except Exception:
            self._is_failing = True
            raise
        self._is_failing = False
        if quick is None:
            self._shortcuts.setdefault(bucket, self._shortcut(bucket, self._endpoint(bucket)))
        elif is_tried:
            quick.strike()
            self._locate(bucket, quick.endpoint)
        return reply

    def _endpoint(self, bucket: str) -> shortcut.Endpoint:
        """Returns what s3fs has made of the options, the environment and the user's profile."""
        settings = self._wait(self.system.get_s3, bucket).meta
        region = "us-east-1" if settings.region_name in (None, "aws-global") else settings.region_name
        virtual = (settings.config.s3 or {}).get("addressing_style") == "virtual"
        return shortcut.Endpoint(settings.endpoint_url, region, virtual)

    def _shortcut(self, bucket: str, endpoint: shortcut.Endpoint) -> shortcut.Shortcut:
        return shortcut.Shortcut(bucket, endpoint, _credentials(self.system, self.timeout), self.timeout)

    def _locate(self, bucket: str, endpoint: shortcut.Endpoint) -> None:
        """Asks once for the bucket's region. s3fs follows a bucket to another region by itself, and obstore fails."""
        if bucket in self._located:
            return
        self._located.add(bucket)
        try:
            reply = self._call("head_bucket", Bucket=bucket)["ResponseMetadata"]
        except Exception as error:  # A refusal names the region too.
            reply = boto_reply(error)
        region = reply.get("HTTPHeaders", {}).get("x-amz-bucket-region", endpoint.region)
        if region != endpoint.region:
            self._shortcuts[bucket] = self._shortcut(bucket, endpoint._replace(region=region))


def _credentials(system: Any, timeout: float) -> Callable[[], shortcut.Credentials] | None:
    """Returns a function that gives the credentials with which s3fs signs now, or None if it does not sign."""
    from fsspec.asyn import sync

    async def current() -> shortcut.Credentials:
        given = system.client_kwargs
        key = system.key or given.get("aws_access_key_id")
        if key:  # Keys that were given are never mixed with those of the environment.
            secret = system.secret or given.get("aws_secret_access_key")
            return key, secret, system.token or given.get("aws_session_token")
        found = await system.session.get_credentials()
        frozen = await found.get_frozen_credentials()
        return frozen.access_key, frozen.secret_key, frozen.token

    return None if system.anon else partial(sync, system.loop, current, timeout=timeout)
