"""A hub on 127.0.0.1. It answers the requests that huggingface_hub makes, with the headers that it reads."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub

PAGE = 3  # files in one page of a listing


def sha(content):
    return hashlib.sha1(content).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.gated, self.downloads, self.is_down = {}, set(), [], False
        self.requests, self.too_many = [], set()  # each file in `too_many` is answered once with 429
        self.is_mirror = False  # a mirror's 404 says neither what is missing nor at which commit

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
        """/api/datasets/REPO[/revision/REV], /api/datasets/REPO/tree/REV and [/datasets]/REPO/resolve/REV/PATH"""
        hub, url = self.server, urlsplit(self.path)
        hub.requests.append(url.path)
        if url.path.startswith("/api/models"):
            return self.reply(404)
        parts = [unquote(part) for part in url.path.removeprefix("/api").removeprefix("/datasets").split("/")[1:]]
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
        if "/".join(path) in hub.too_many:
            hub.too_many.remove("/".join(path))
            return self.reply(429)
        content = files.get("/".join(path))
        if content is None and hub.is_mirror:
            return self.reply(404)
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


@contextmanager
def serving(monkeypatch, tmp_path):
    """A hub that this process and its children use, with an empty cache."""
    server = Hub()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    constants = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hf/hub"),
        "HF_ASSETS_CACHE": str(tmp_path / "hf/assets"),
        "HF_TOKEN_PATH": str(tmp_path / "hf/token"),
        "HF_HUB_OFFLINE": False,
    }
    for name, value in constants.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", constants["HF_ASSETS_CACHE"])
    monkeypatch.setenv("HF_ENDPOINT", server.url)  # for other processes
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    yield server
    server.shutdown()
    server.server_close()
