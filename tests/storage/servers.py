"""Loopback servers: an HTTP file server, and a proxy for S3, both with delay and faults to order."""

import contextlib
import http.client
import re
import socket
import struct
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def from_folder(self):
        path = Path(self.server.source, unquote(self.path.partition("?")[0]).lstrip("/"))
        if path.is_dir() and self.path.endswith("/"):
            page = "".join(f'<a href="{quote(child.name)}{"/" * child.is_dir()}">' for child in path.iterdir()).encode()
            return 200, {"Content-Length": len(page), "Content-Type": "text/html"}, page
        if not path.is_file():
            return self.server.absent, {"Content-Length": 0}, b""
        data, status = path.read_bytes(), 200
        if (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))) and self.server.ranges:
            data, status = data[int(asked[1]) : int(asked[2]) + 1], 206
        return status, {"Content-Length": len(data), "ETag": f'"{path.stat().st_mtime_ns}"'}, data

    def from_upstream(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.source)) as upstream:
            upstream.request(self.command, self.path, body, dict(self.headers))
            reply = upstream.getresponse()
            return reply.status, {k: v for k, v in reply.getheaders() if k.lower() != "connection"}, reply.read()

    def do_GET(self):
        server = self.server
        status, headers, data = self.from_upstream() if isinstance(server.source, int) else self.from_folder()
        server.log.append((self.command, self.path, self.headers))
        status, headers, data = server.edit(self, status, headers, data) or (status, headers, data)
        ranged = self.command == "GET" and "Range" in self.headers
        with server.lock:
            fault = server.fault(self.path) if ranged else None
            server.requests += ranged
            server.sent += len(data) * ranged
            server.busy += 1
            server.most_busy = max(server.most_busy, server.busy)
        time.sleep(server.delay)
        with server.lock:
            server.busy -= 1
        if fault in ("hang", "reset"):
            server.stopping.wait(20 if fault == "hang" else 0)
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
            return
        if isinstance(fault, int):
            status, headers, data = fault, {"Content-Length": 0}, b""
        elif fault == "short":
            data = data[: len(data) // 2]
            headers = {"Content-Length": len(data)}
        elif fault == "cut":
            data, self.close_connection = data[: len(data) // 2], True
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    do_HEAD = do_POST = do_PUT = do_DELETE = do_GET


def answer(status, body=b"", **headers):
    """A reply for a server's `edit` to return."""
    return status, {"Content-Length": len(body), **{name.replace("_", "-"): v for name, v in headers.items()}}, body


class Server(ThreadingHTTPServer):
    """`source` is a folder to serve, or a loopback port to pass requests on to.

    `fault(path)` may spoil a ranged read, and `edit(request, status, headers, data)` may replace any reply.
    """

    request_queue_size = 256

    def __init__(self, source):
        super().__init__(("127.0.0.1", 0), Handler)
        self.source, self.url = source, f"http://127.0.0.1:{self.server_port}"
        self.lock, self.stopping = threading.Lock(), threading.Event()
        self.delay, self.fault, self.ranges, self.absent = 0, lambda path: None, True, 404
        self.log, self.edit = [], lambda *_: None
        self.requests = self.sent = self.busy = self.most_busy = 0
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        pass  # Clients hang up on purpose.

    def __exit__(self, *_):
        self.stopping.set()
        self.shutdown()
        self.server_close()


def s3_options(endpoint):
    return {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy", "client_kwargs": {"region_name": "us-east-1"}}
