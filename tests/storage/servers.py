"""Loopback servers: an HTTP file server, a small Hub, and a proxy for emulators, all with delay and faults to order."""

import base64
import contextlib
import hashlib
import http.client
import json
import re
import socket
import struct
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlsplit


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
        return self.part_of(path.read_bytes(), ETag=f'"{path.stat().st_mtime_ns}"')

    def part_of(self, data, **headers):
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if asked and self.server.ranges:
            first = int(asked[1])
            last = min(int(asked[2]), len(data) - 1)
            if first > last:
                return answer(416)
            return answer(206, data[first : last + 1], Content_Range=f"bytes {first}-{last}/{len(data)}", **headers)
        return answer(200, data, **headers)

    def from_upstream(self):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.source)) as upstream:
            path = re.sub(r"^http://[^/]*", "", self.path)  # A request to a proxy has the whole address.
            upstream.request(self.command, path, self.body, dict(self.headers))
            reply = upstream.getresponse()
            return reply.status, {k: v for k, v in reply.getheaders() if k.lower() != "connection"}, reply.read()

    def do_GET(self):
        server = self.server
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if server.stopping.is_set():
            return self.send(*answer(410))
        sources = {int: self.from_upstream, Hub: lambda: server.source.reply(self)}
        status, headers, data = server.around(self, sources.get(type(server.source), self.from_folder))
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
            status = fault
            headers = {"Content-Length": 0}
            data = b""
        elif fault == "short":
            data = data[: len(data) // 2]
            headers = {"Content-Length": len(data)}
        elif fault == "cut":
            data = data[: len(data) // 2]
            self.close_connection = True
        self.send(status, headers, data)

    def send(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    do_HEAD = do_POST = do_PUT = do_DELETE = do_CONNECT = do_GET


def answer(status, body=b"", **headers):
    """A reply for a server's `edit` to return."""
    return status, {"Content-Length": len(body), **{name.replace("_", "-"): v for name, v in headers.items()}}, body


def query_of(request):
    return dict(parse_qsl(urlsplit(request.path).query))


def _described(path, files):
    data = files.get(path, b"")
    kind = "file" if path in files else "directory"
    return {"path": path, "type": kind, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}


class Hub:
    """The dataset `org/data`, with the calls of the Hugging Face Hub that its client makes for files."""

    def __init__(self):
        self.commits = {"0" * 40: {}}
        self.token = None
        self.page = 1000

    def push(self, changes):
        files = {**self.commits[max(self.commits)], **changes}
        self.commits[f"{len(self.commits):040d}"] = {name: data for name, data in files.items() if data is not None}

    def reply(self, request):
        path = unquote(urlsplit(request.path).path)
        call = re.fullmatch(r"(?:/api)?/datasets/org/data(?:/([\w-]+)/([^/]+)/?(.*))?", path)
        if not call or (self.token and request.headers.get("Authorization") != f"Bearer {self.token}"):
            return answer(401, X_Error_Code="RepoNotFound")
        kind = call[1] or "revision"
        commit = call[2] or "main"
        name = call[3]
        commit = max(self.commits) if commit == "main" else commit
        if commit not in self.commits:
            return answer(404, X_Error_Code="RevisionNotFound")
        files = self.commits[commit]
        if kind == "resolve":
            return request.part_of(files[name]) if name in files else answer(404, X_Error_Code="EntryNotFound")
        if kind == "tree":
            return self.tree(request, files, name and f"{name}/")
        about = {"id": "org/data", "sha": commit}
        if kind == "paths-info":  # Older clients ask this for each file.
            paths = [path for key, path in parse_qsl(request.body.decode()) if key == "paths"]
            about = [_described(path, files) for path in paths if any(f"{n}/".startswith(f"{path}/") for n in files)]
        elif kind == "preupload":
            offered = json.loads(request.body)["files"]
            about = {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in offered]}
        elif kind == "commit":
            lines = [json.loads(line)["value"] for line in request.body.splitlines()[1:]]
            self.push({v["path"]: base64.b64decode(v["content"]) if "content" in v else None for v in lines})
            about = {"commitOid": commit, "commitUrl": f"{request.server.url}/datasets/org/data/commit/{commit}"}
        return answer(200, json.dumps(about).encode())

    def tree(self, request, files, prefix):
        query = query_of(request)
        entries = {}
        for name in (name for name in sorted(files) if name.startswith(prefix)):
            parts = name[len(prefix) :].split("/")
            for depth in range(1, 1 + (len(parts) if query["recursive"].lower() == "true" else 1)):
                path = prefix + "/".join(parts[:depth])
                entries[path] = _described(path, files)
        if prefix and not entries:
            return answer(404, X_Error_Code="EntryNotFound")
        first = int(query.get("cursor", 0))
        following = f"{request.server.url}{urlsplit(request.path).path}?recursive={query['recursive']}"
        more = (
            {"Link": f'<{following}&cursor={first + self.page}>; rel="next"'}
            if first + self.page < len(entries)
            else {}
        )
        return answer(200, json.dumps([*entries.values()][first : first + self.page]).encode(), **more)


class Server(ThreadingHTTPServer):
    """`source` is a folder or a `Hub` to serve, or a loopback port to pass requests on to.

    `fault(path)` may spoil a ranged read, and `edit(request, status, headers, data)` may replace any reply.
    `around(request, serve)` may hold a request back, or answer it without calling `serve`.
    """

    request_queue_size = 256

    def __init__(self, source, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.source = source
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lock = threading.Lock()
        self.stopping = threading.Event()
        self.delay = 0
        self.fault = lambda path: None
        self.ranges = True
        self.absent = 404
        self.log = []
        self.edit = lambda *_: None
        self.around = lambda request, serve: serve()
        self.requests = self.sent = self.busy = self.most_busy = 0
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        pass  # Clients hang up on purpose.

    def __exit__(self, *_):
        """Answers 410 for a while before it closes, or reads that were begun ahead would wait out an outage."""
        self.stopping.set()
        closing = threading.Timer(3, self.close)
        closing.daemon = True
        closing.start()

    def close(self):
        self.shutdown()
        self.server_close()


def s3_options(endpoint):
    return {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy", "client_kwargs": {"region_name": "us-east-1"}}
