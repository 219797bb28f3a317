"""As much of the Hugging Face hub as downloading needs, on loopback, with faults on request."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REPO = "owner/tiny"


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # commit -> {file name: bytes}
        self.branches = {}
        self.faults = {}  # end of a path -> for its next GETs: status, 429's headers, "cut", "hang"
        self.downloads = []  # (file name, first byte)
        self.authorizations = set()
        self.is_closing = threading.Event()

    def publish(self, folder, branch="main", **extra_files):
        paths = (path for path in folder.rglob("*") if path.is_file())
        files = {str(p.relative_to(folder)): p.read_bytes() for p in paths} | extra_files
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.commits[commit], self.branches[branch] = files, commit
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer(None)

    def do_GET(self):
        queued = next((f for end, f in self.server.faults.items() if self.path.endswith(end)), [])
        self.answer(queued.pop(0) if queued else None)

    def answer(self, fault):
        hub = self.server
        hub.authorizations.add(self.headers.get("Authorization"))
        if isinstance(fault, dict):
            return self.send(429, fault)
        if fault == "hang":
            return hub.is_closing.wait(60)
        if isinstance(fault, int):
            return self.send(fault, {"X-Error-Code": "GatedRepo"} if fault == 403 else {})
        if f"/{REPO}/" not in self.path:
            return self.send(404, {"X-Error-Code": "RepoNotFound"})
        is_listing = self.path.startswith("/api/")
        revision, _, name = self.path.partition(f"/{REPO}/")[2].partition("/")[2].partition("/")
        commit = hub.branches.get(revision, revision)
        if commit not in hub.commits:
            return self.send(404, {"X-Error-Code": "RevisionNotFound"})
        if is_listing:
            siblings = [{"rfilename": name} for name in hub.commits[commit]]
            return self.send(200, {}, json.dumps({"sha": commit, "siblings": siblings}).encode())
        return self.send_file(commit, name, is_cut=fault == "cut")

    def send_file(self, commit, name, is_cut):
        content = self.server.commits[commit].get(name)
        if content is None:
            return self.send(404, {"X-Error-Code": "EntryNotFound"})
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        if self.command == "GET":
            self.server.downloads.append((name, start))
        return self.send(206 if start else 200, headers, content[start:], is_cut)

    def send(self, status, headers, content=b"", is_cut=False):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):  # a reader of headers hangs up early
                self.wfile.write(content[: len(content) // 2] if is_cut else content)

    def log_message(self, *arguments):
        pass
