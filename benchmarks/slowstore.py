"""A loopback object store that takes 30 ms a request. It answers plain HTTP and path-style S3 reads."""

import asyncio
import os
import socket
import sys
from pathlib import Path

from aiohttp import web

DELAY = 0.03


async def serve(folder: Path) -> None:
    counts = {"requests": 0, "bytes": 0}

    async def answer(request: web.Request) -> web.Response:
        if request.path == "/counts":
            return web.json_response(counts)
        await asyncio.sleep(DELAY)
        counts["requests"] += 1
        path = folder / request.path.lstrip("/")
        if not path.is_file():
            return web.Response(status=404)
        if request.method == "HEAD":
            return web.Response(headers={"Content-Length": str(path.stat().st_size), "ETag": '"1"'})
        with open(path, "rb", buffering=0) as file:
            span = request.http_range
            body = os.pread(file.fileno(), span.stop - span.start, span.start)
        counts["bytes"] += len(body)
        return web.Response(status=206, body=body)

    runner = web.ServerRunner(web.Server(answer, access_log=None))
    await runner.setup()
    listener = socket.create_server(("127.0.0.1", 0), backlog=512)
    await web.SockSite(runner, listener, backlog=512).start()
    print(listener.getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(serve(Path(sys.argv[1])))
