"""A loopback object store that takes 30 ms a request. It answers plain HTTP, path-style S3 and GCS's JSON API."""

import asyncio
import json
import os
import re
import socket
import subprocess
import sys
import urllib.request
from collections.abc import Callable
from email.utils import formatdate
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

from aiohttp import web

DELAY = 0.03
PAGE = 1000


class SlowStore:
    """Serves a folder from another process. Its subfolders are the buckets."""

    def __init__(self, folder: Path) -> None:
        # The clients must not look for a cloud's metadata server, or for their own updates.
        os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true", GCSFS_NO_TELEMETRY="1")
        os.environ.update(LITDATA_DISABLE_VERSION_CHECK="1")
        command = [sys.executable, "-m", "benchmarks.slowstore", str(folder)]
        self._server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert self._server.stdout is not None
        self.url = f"http://127.0.0.1:{int(self._server.stdout.readline())}"

    def options(self, place: str) -> dict[str, Any]:
        """Returns the `Store` options that reach this server, for a place's protocol."""
        s3 = {
            "endpoint_url": self.url,
            "key": "dummy",
            "secret": "dummy",
            "client_kwargs": {"region_name": "us-east-1"},
        }
        return {"s3": s3, "gs": {"endpoint_url": self.url, "token": "anon"}}.get(place.partition(":")[0], {})

    def counts(self) -> dict[str, int]:
        """Returns the `requests` answered so far, and their `bytes`."""
        with urllib.request.urlopen(f"{self.url}/counts") as reply:
            return json.load(reply)

    def cost(self, run: Callable[[], Any]) -> dict[str, int]:
        before = self.counts()
        run()
        return {name: count - before[name] for name, count in self.counts().items()}

    def __enter__(self) -> "SlowStore":
        return self

    def __exit__(self, *_: Any) -> None:
        self._server.communicate()


def _listing(bucket: Path, request: web.Request) -> web.Response:
    """Answers S3's ListObjectsV2, for one folder."""
    prefix = request.query.get("prefix", "")
    first = int(request.query.get("continuation-token", 0))
    folder, _, stem = prefix.rpartition("/")
    names = (
        sorted(name for name in os.listdir(bucket / folder) if name.startswith(stem))
        if (bucket / folder).is_dir()
        else []
    )
    items = []
    for name in names[first : first + PAGE]:
        status = (bucket / folder / name).stat()
        key = escape(f"{folder}/{name}".lstrip("/"))
        if (bucket / folder / name).is_dir():
            items.append(f"<CommonPrefixes><Prefix>{key}/</Prefix></CommonPrefixes>")
            continue
        items.append(
            f'<Contents><Key>{key}</Key><Size>{status.st_size}</Size><ETag>"{status.st_mtime_ns}"</ETag></Contents>'
        )
    more = f"<IsTruncated>true</IsTruncated><NextContinuationToken>{first + PAGE}</NextContinuationToken>"
    body = f"<ListBucketResult>{''.join(items)}{more * (first + PAGE < len(names))}</ListBucketResult>"
    return web.Response(text=body, content_type="application/xml")


async def _answer(folder: Path, request: web.Request) -> web.Response:
    gcs = re.fullmatch(r"(/download)?/storage/v1/b(/[^/]+)/o(/.*)", request.path)
    path = f"{folder}{gcs[2] + gcs[3] if gcs else request.path}"
    if "list-type" in request.query:
        return _listing(Path(path), request)
    if request.method == "PUT":
        if "Expect" in request.headers:
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        os.makedirs(os.path.dirname(path), exist_ok=True)
        Path(path).write_bytes(await request.content.read())
    if not os.path.isfile(path):
        return web.Response(status=404)
    status = os.stat(path)
    size = status.st_size
    version = str(status.st_mtime_ns)
    if gcs and not gcs[1]:
        return web.json_response({"size": size, "generation": version})
    headers = {
        "ETag": f'"{version}"',
        "x-goog-generation": version,
        "Last-Modified": formatdate(status.st_mtime, usegmt=True),
    }
    if request.method != "GET":
        return web.Response(headers={**headers, "Content-Length": str(size * (request.method == "HEAD"))})
    start, stop, _ = request.http_range.indices(size)
    with open(path, "rb", buffering=0) as file:
        body = os.pread(file.fileno(), stop - start, start)
    if "Range" not in request.headers:
        return web.Response(body=body, headers=headers)
    return web.Response(status=206, body=body, headers={**headers, "Content-Range": f"bytes {start}-{stop - 1}/{size}"})


async def serve(folder: Path) -> None:
    counts = {"requests": 0, "bytes": 0}

    async def answer(request: web.Request) -> web.Response:
        if request.path == "/counts":
            return web.json_response(counts)
        await asyncio.sleep(DELAY)
        reply = await _answer(folder, request)
        counts["requests"] += 1
        counts["bytes"] += len(reply.body or b"")
        return reply

    runner = web.ServerRunner(web.Server(answer, access_log=None))
    await runner.setup()
    listener = socket.create_server(("127.0.0.1", 0), backlog=512)
    await web.SockSite(runner, listener, backlog=512).start()
    print(listener.getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(serve(Path(sys.argv[1])))
