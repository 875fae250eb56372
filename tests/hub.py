"""A stand-in for the Hugging Face Hub, and for any web server, on this machine."""

import base64
import hashlib
import json
import socket
import struct
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # repository to commit to files
        self.pages = {}
        self.requests = []  # each with its path and its authorization
        self.mishaps = []  # what befalls the next downloads of a page
        self.private = {}

    def commit(self, repo, files):
        name = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits.setdefault(repo, {})[name] = files
        return name


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, body=b"", status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def break_off(self, body, mishap):
        self.send_response(200)
        if mishap == "cut chunk":
            self.send_header("Transfer-Encoding", "chunked")
            body = f"{len(body):x}\r\n".encode() + body
        else:
            self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body[:100])
        if mishap == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()

    def do_GET(self):
        self.server.requests.append((self.path, self.headers.get("Authorization")))
        path = unquote(urlsplit(self.path).path)
        if path in self.server.pages and self.server.mishaps:
            return self.break_off(self.server.pages[path], self.server.mishaps.pop())
        if path in self.server.pages:
            return self.answer(self.server.pages[path])
        parts = path.removeprefix("/api/models").strip("/").split("/", 4)
        repo = "/".join(parts[:2])
        if repo == "org/gated":
            return self.answer(status=403, X_Error_Code="GatedRepo")
        if repo in self.server.private and repo not in self.server.commits:  # created, and still empty
            return self.answer([])
        if repo not in self.server.commits:
            return self.answer(status=404, X_Error_Code="RepoNotFound")
        commits = self.server.commits[repo]
        commit = list(commits)[-1] if parts[3] == "main" else parts[3]
        if commit not in commits:
            return self.answer(status=404, X_Error_Code="RevisionNotFound")
        if parts[2] == "tree":
            return self.answer([{"type": "file", "path": name, "size": 1, "oid": commit} for name in commits[commit]])
        if parts[4] not in commits[commit]:
            return self.answer(status=404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        data = commits[commit][parts[4]]
        return self.answer(data, X_Repo_Commit=commit, ETag=f'"{hashlib.sha1(data).hexdigest()}"')

    do_HEAD = do_GET

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path.endswith("/repos/create"):
            asked = json.loads(body)
            repo = f"{asked['organization']}/{asked['name']}"
            self.server.private[repo] = asked.get("private") or asked.get("visibility") == "private"
            return self.answer({"url": f"{self.server.url}/{repo}"})
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            return self.answer({"files": [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in files]})
        repo = "/".join(self.path.split("/")[3:5])
        files = dict([{}, *self.server.commits.get(repo, {}).values()][-1])
        for entry in map(json.loads, body.splitlines()):
            if entry["key"] == "file":
                files[entry["value"]["path"]] = base64.b64decode(entry["value"]["content"])
            elif entry["key"] == "deletedFile":
                del files[entry["value"]["path"]]
        commit = self.server.commit(repo, files)
        return self.answer({"commitOid": commit, "commitUrl": f"{self.server.url}/{repo}/commit/{commit}"})


@contextmanager
def local_hub(monkeypatch, cache):
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(cache),
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        for name, value in {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(cache), "HF_TOKEN": "hf_test"}.items():
            monkeypatch.setenv(name, value)
        yield hub
        hub.shutdown()
