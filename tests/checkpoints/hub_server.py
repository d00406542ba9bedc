"""A hub with one repository, on the loopback interface, for the real client to talk to."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPOSITORY = "org/model"
_ROUTE = re.compile(
    rf"(/api/models)?/{REPOSITORY}(/(?P<action>revision|tree|resolve)/(?P<revision>[^/]+)(/(?P<name>.+))?)?"
)


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.commit = "a" * 40
        self.others = {}  # the commit and the files of each branch besides main
        self.token = None  # that a private repository asks for
        self.storage = None  # another hub, to which downloads are redirected
        self.authorizations = set()
        self.requests, self.downloads = [], []
        self.gated = self.unreachable = self.hangs = False
        self.ranges, self.honours_ranges = [], True
        self.stall_on = None  # a file that is sent only in part
        self.stalled, self.released = threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def server_close(self):
        self.released.set()
        self.shutdown()
        super().server_close()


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
        hub, path, authorization = self.server, urlsplit(self.path).path, self.headers["Authorization"]
        hub.requests.append(unquote(path))
        hub.authorizations.add(authorization)
        if hub.hangs:
            hub.released.wait()
        if hub.unreachable or hub.hangs:
            return  # hangs up
        route = _ROUTE.fullmatch(path)
        revisions = {"main": (hub.commit, hub.files), **hub.others}
        revisions |= {commit: (commit, files) for commit, files in revisions.values()}
        if authorization not in (None, f"Bearer {hub.token}"):
            self.reply(401, headers=[("X-Error-Message", "Invalid credentials in Authorization header")])
        elif not route or (hub.token and not authorization):
            self.reply(401, headers=[("X-Error-Code", "RepoNotFound")])
        elif not (revision := revisions.get(unquote(route["revision"] or "main"))):
            self.reply(404, headers=[("X-Error-Code", "RevisionNotFound")])
        elif route["action"] == "resolve":
            self.send_file(*revision, unquote(route["name"]))
        else:
            commit, files = revision
            info = {"id": REPOSITORY, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": "0" * 40} for name in files]
            self.reply(200, json.dumps(tree if route["action"] == "tree" else info).encode())

    def send_file(self, commit, files, name):
        hub = self.server
        if name not in files:
            self.reply(404, headers=[("X-Error-Code", "EntryNotFound")])
        elif hub.gated:
            self.reply(401, headers=[("X-Error-Code", "GatedRepo")])
        elif hub.storage and self.command == "GET":
            self.reply(302, headers=[("Location", hub.storage.url + self.path)])
        elif wanted := self.headers["Range"]:
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            part = files[name][first : last + 1]
            hub.ranges.append((name, len(part)))
            with contextlib.suppress(ConnectionError):  # the client hangs up once it has enough
                self.reply(*((206 if part else 416, part) if hub.honours_ranges else (200, files[name])))
        elif self.command == "GET" and name == hub.stall_on:
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n" % len(files[name]))
            self.wfile.write(files[name][:10])
            hub.stalled.set()
            hub.released.wait()
        else:
            if self.command == "GET":
                hub.downloads.append(name)
            etag = hashlib.sha256(files[name]).hexdigest()
            self.reply(200, files[name], [("X-Repo-Commit", commit), ("ETag", f'"{etag}"')])

    do_HEAD = do_GET
