"""A hub with one repository, on the loopback interface, for the real client to talk to."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

REPOSITORY = "org/model"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.commit = "a" * 40
        self.requests, self.downloads = [], []
        self.gated = self.unreachable = False
        self.ranges, self.honours_ranges = [], True
        self.stall_on = None  # a file that is sent only in part
        self.stalled, self.released = threading.Event(), threading.Event()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=()):
        self.send_response(status)
        for header in (("Content-Length", len(body)), *headers):
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, unquote(self.path)
        hub.requests.append(path)
        name = path.removeprefix(f"/{REPOSITORY}/resolve/").partition("/")[2]
        if hub.unreachable:
            return  # hangs up
        if path == f"/api/models/{REPOSITORY}":
            listing = {"id": REPOSITORY, "sha": hub.commit, "siblings": [{"rfilename": name} for name in hub.files]}
            self.reply(200, json.dumps(listing).encode())
        elif name not in hub.files:
            self.reply(404, headers=[("X-Error-Code", "RepoNotFound")])
        elif hub.gated:
            self.reply(401, headers=[("X-Error-Code", "GatedRepo")])
        elif wanted := self.headers["Range"]:
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            part = hub.files[name][first : last + 1]
            hub.ranges.append((name, len(part)))
            with contextlib.suppress(ConnectionError):  # the client hangs up once it has enough
                self.reply(*((206 if part else 416, part) if hub.honours_ranges else (200, hub.files[name])))
        elif self.command == "GET" and name == hub.stall_on:
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n" % len(hub.files[name]))
            self.wfile.write(hub.files[name][:10])
            hub.stalled.set()
            hub.released.wait()
        else:
            if self.command == "GET":
                hub.downloads.append(name)
            etag = hashlib.sha256(hub.files[name]).hexdigest()
            self.reply(200, hub.files[name], [("X-Repo-Commit", hub.commit), ("ETag", f'"{etag}"')])

    do_HEAD = do_GET
