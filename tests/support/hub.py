"""A loopback stand-in for the two endpoints of the Hugging Face Hub that downloads use."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

LISTING = re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)/revision/(?P<revision>.+)")
FILE = re.compile(r"/(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<name>.+)")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}
        self.downloads = []
        self.before_download = lambda name: None
        self.failing = False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, repo, files, revision="main"):
        """Point `revision` at a commit that holds `files` (name: bytes), and return that commit."""
        digests = sorted((name, hashlib.sha256(content).hexdigest()) for name, content in files.items())
        commit = hashlib.sha1(repr(digests).encode()).hexdigest()
        self.revisions[repo, revision] = self.revisions[repo, commit] = commit, files
        return commit

    def stop(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        route = LISTING.fullmatch(path) or FILE.fullmatch(path)
        if self.server.failing:
            return self.reply(500)
        if not route or not any(repo == route["repo"] for repo, _ in self.server.revisions):
            return self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if (key := (route["repo"], unquote(route["revision"]))) not in self.server.revisions:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        commit, files = self.server.revisions[key]
        if route.re is LISTING:
            listing = {"id": route["repo"], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, json.dumps(listing).encode())
        if (name := unquote(route["name"])) not in files:
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            self.server.before_download(name)
            self.server.downloads.append(name)
        etag = hashlib.sha256(files[name]).hexdigest()
        return self.reply(200, files[name], {"X-Repo-Commit": commit, "ETag": f'"{etag}"'})

    do_HEAD = do_GET

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass
