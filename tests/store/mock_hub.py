"""A Hugging Face hub on loopback, with the two routes that a download uses."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_ID = r"(?P<repository>[^/]+/[^/]+)"
_INFO = re.compile(rf"/api/models/{_ID}(/revision/\w+)?")
_FILE = re.compile(rf"/{_ID}/resolve/\w+/(?P<name>.+)")


class MockHub:
    def __init__(self):
        self.repositories = {}
        """Each one's file contents, by name."""
        self.listed_sizes = {}
        """What the listing says of a file instead of its true size."""
        self.parameters = {}
        """The count that the listing gives for a repository's safetensors, if any."""
        self.gated = set()
        self.downloads = []
        self.stalls = False
        """Whether a download stops halfway, until its client leaves."""
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,)).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()


def _blob_id(content):
    return hashlib.sha1(content).hexdigest()


def _commit(files):
    """Any change to a repository's files is a new commit."""
    return _blob_id(repr([(name, _blob_id(content)) for name, content in files.items()]).encode())


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        route = _INFO.fullmatch(path) or _FILE.fullmatch(path)
        if not route:
            return self._reply(404)
        repository = route["repository"]
        if repository not in hub.repositories:
            # To a stranger, a private repository and a missing one look the same.
            return self._reply(401, headers={"X-Error-Code": "RepoNotFound"})

        files = hub.repositories[repository]
        if route.re is _INFO:
            sizes = {name: len(files[name]) for name in files} | hub.listed_sizes
            siblings = [
                {"rfilename": name, "blobId": _blob_id(files[name]), "size": sizes[name]}
                for name in files
            ]
            info = {"id": repository, "sha": _commit(files), "siblings": siblings}
            if count := hub.parameters.get(repository):
                info["safetensors"] = {"parameters": {"BF16": count}, "total": count}
            return self._json(info)
        # A gated repository lists its files to anyone and withholds only their contents.
        if repository in hub.gated:
            return self._reply(401, headers={"X-Error-Code": "GatedRepo"})
        return self._file(route["name"], files)

    def do_HEAD(self):
        self.do_GET()

    def _file(self, name, files):
        if name not in files:
            return self._reply(404, headers={"X-Error-Code": "EntryNotFound"})
        if self.command == "GET":
            self.server.hub.downloads.append(name)
        headers = {"X-Repo-Commit": _commit(files), "ETag": f'"{_blob_id(files[name])}"'}
        return self._reply(200, files[name], headers)

    def _json(self, value):
        self._reply(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def _reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.server.hub.stalls and self.command == "GET" and _FILE.fullmatch(self.path):
            self.wfile.write(body[: len(body) // 2])
            self.rfile.read(1)
        elif self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
