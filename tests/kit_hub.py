"""A dataset hub on 127.0.0.1. It answers the requests that huggingface_hub makes, with the headers that it reads."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

PAGE = 3  # files in one page of a listing


def sha(content):
    return hashlib.sha1(content).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.gated, self.downloads, self.is_down = {}, set(), [], False

    def push(self, repo, files, branch="main"):
        files = {path: content.encode() if isinstance(content, str) else content for path, content in files.items()}
        commit = sha(repr(files).encode())
        self.commits.setdefault(repo, {}).update({branch: (commit, files), commit: (commit, files)})
        return commit


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        """/api/datasets/REPO[/revision/REV], /api/datasets/REPO/tree/REV and /datasets/REPO/resolve/REV/PATH"""
        hub, url = self.server, urlsplit(self.path)
        parts = [unquote(part) for part in url.path.removeprefix("/api").split("/")[2:]]
        repo, (action, revision, *path) = "/".join(parts[:2]), parts[2:] or ["revision", "main"]
        if hub.is_down:
            return self.reply(503)
        if repo not in hub.commits:
            return self.reply(401, X_Error_Code="RepoNotFound")
        if revision not in hub.commits[repo]:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        commit, files = hub.commits[repo][revision]
        if action == "revision":
            return self.reply(200, json.dumps({"id": repo, "sha": commit}).encode())
        if action == "tree":
            return self.listing(files, url)
        if repo in hub.gated and self.headers["Authorization"] != "Bearer let-me-in":
            return self.reply(401, X_Error_Code="GatedRepo")
        content = files.get("/".join(path))
        if content is None:
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        if self.command == "GET":
            hub.downloads.append("/".join(path))
        return self.reply(200, content, X_Repo_Commit=commit, ETag=f'"{sha(content)}"')

    do_HEAD = do_GET

    def listing(self, files, url):
        start = int(url.query.removeprefix("cursor=")) if url.query.startswith("cursor=") else 0
        entries = [{"type": "file", "path": path, "size": len(files[path]), "oid": sha(files[path])} for path in files]
        more = {"Link": f'<{self.server.url}{url.path}?cursor={start + PAGE}>; rel="next"'}
        self.reply(200, json.dumps(entries[start : start + PAGE]).encode(), **more if start + PAGE < len(files) else {})
