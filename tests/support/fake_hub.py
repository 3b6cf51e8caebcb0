"""A fake Hub on loopback, with the endpoints that huggingface_hub uses to download and to commit with LFS."""

import base64
import hashlib
import json
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_api
from huggingface_hub.utils import _http

TOKEN = "hf_loopbackOnly"
DROP_CONNECTION = "drop the connection"
DROP_CONNECTION_AFTER_HANDLING = "handle the request, then drop the connection"
_REPO_ID_REGEX = r"([^/]+/[^/]+)"


@lru_cache(64)
def compute_sha256(data):
    return hashlib.sha256(data).hexdigest()


def is_lfs_file(path):
    return path.endswith((".safetensors", ".bin"))


def run_toxprune(*arguments):
    """Run the CLI without a terminal or stdin, as a CI job does."""
    command = [sys.executable, "-m", "toxprune_surgery", *map(str, arguments)]
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", timeout=120
    )


class HttpError(Exception):
    """An error response of the fake Hub."""

    def __init__(self, status, message="", code="", headers=None, **fields):
        self.status, self.body = status, {"error": message, **fields}
        self.headers = {"X-Error-Message": message, "X-Error-Code": code, **(headers or {})}


@dataclass
class FileResponse:
    """A response with a raw body."""

    data: bytes
    headers: dict


@dataclass
class Repo:
    """A model repo. `history` has the files of each commit."""

    private: bool
    history: list = field(default_factory=lambda: [{".gitattributes": b"*.safetensors filter=lfs\n"}])
    blobs: dict = field(default_factory=dict)  # the LFS objects that this repo can reference, by SHA-256
    gated: bool = False

    @property
    def files(self):
        return self.history[-1]

    @property
    def head(self):
        return f"{len(self.history):040x}"

    def get_files_at(self, revision):
        return self.files if revision == "main" else self.history[int(revision, 16) - 1]

    def commit_files(self, files):
        self.history.append(self.files | files)
        self.blobs |= {compute_sha256(data): data for path, data in files.items() if is_lfs_file(path)}


@contextmanager
def serve_fake_hub(hf_home):
    """Start a `FakeHub`, and configure the client to use it in this process and its subprocesses."""
    with FakeHub() as hub, pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_DISABLE_UPDATE_CHECK", "1")
        settings = {"HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True, "HF_HUB_OFFLINE": False}
        for name, value in (settings | {"HF_HUB_CACHE": str(hf_home / "hub")}).items():
            patch.setenv(name, str(value))
            patch.setattr(constants, name, value)
        patch.setenv("HF_HOME", str(hf_home))
        patch.setenv("HF_TOKEN_PATH", str(hf_home / "token"))
        patch.setattr(constants, "HF_TOKEN_PATH", str(hf_home / "token"))
        patch.setenv("HF_ENDPOINT", hub.url)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(hf_api.api, "endpoint", hub.url)
        patch.setenv("HF_TOKEN", TOKEN)
        patch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        # The client would otherwise retry for 30 seconds.
        patch.setattr(_http, "time", SimpleNamespace(sleep=lambda seconds: None))
        try:
            yield hub
        finally:
            hub.shutdown()


class FakeHub(ThreadingHTTPServer):
    """The server and its state. `handle_ROUTE` serves each route of `_ROUTES`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.access = {"role": "write"}
        self.orgs = []
        self.faults = {}  # route -> an HttpError, a DROP_CONNECTION* constant, or a callback to run first
        self.renamed = {}  # old name -> new name
        self.calls = []
        self.uploaded = []
        self.downloaded = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def add_repo(self, name, files=None, **settings):
        self.repos[name] = repo = Repo(**{"private": True} | settings)
        if files:
            repo.commit_files(files)
        return repo

    def _get_repo(self, name, *, write=False):
        if name not in self.repos:
            raise HttpError(404, "Repository not found", "RepoNotFound")
        if write:
            self._require_write_access(name)
        return self.repos[name]

    def _get_readable_repo(self, name):
        """The file list of a gated repo is readable, but its files are not."""
        if self._get_repo(name).gated:
            raise HttpError(403, "Access to this model is restricted.", "GatedRepo")
        return self.repos[name]

    def _require_write_access(self, name):
        owners = ["me", *(org["name"] for org in self.orgs)]
        if self.access["role"] == "read" or name.split("/")[0] not in owners:
            raise HttpError(403, "You don't have the rights to write here")

    def handle_whoami(self, body):
        return {"type": "user", "name": "me", "orgs": self.orgs, "auth": {"accessToken": self.access}}

    def handle_create(self, body):
        request = json.loads(body)
        name = f"{request['organization']}/{request['name']}"
        self._require_write_access(name)
        if name in self.repos:
            raise HttpError(409, "You already created this model repo", url=f"{self.url}/{name}")
        self.add_repo(name, private=request.get("visibility") == "private")
        return {"url": f"{self.url}/{name}"}

    def handle_info(self, body, name):
        repo = self._get_repo(name)
        siblings = [{"rfilename": path} for path in repo.files]
        return {
            "id": name,
            "sha": repo.head,
            "private": repo.private,
            "gated": repo.gated and "manual",
            "siblings": siblings,
        }

    def handle_file_metadata(self, body, name, revision, path):
        repo = self._get_readable_repo(name)
        headers = {"X-Repo-Commit": repo.head if revision == "main" else revision}
        if (data := repo.get_files_at(revision).get(path)) is None:
            raise HttpError(404, "Entry not found", "EntryNotFound", headers)
        return FileResponse(data, headers | {"ETag": f'"{_get_content_id(path, data)}"'})

    def handle_download(self, body, name, revision, path):
        response = self.handle_file_metadata(body, name, revision, path)
        self.downloaded.append(path)
        return response

    def handle_auth_check(self, body, name):
        self._get_repo(name, write=True)
        return {}

    def handle_tree(self, body, name, revision):
        return [
            _describe_file(path, data) for path, data in self._get_repo(name).get_files_at(revision).items()
        ]

    def handle_paths(self, body, name, revision):
        requested_paths = parse_qs(body.decode())["paths"]
        return [entry for entry in self.handle_tree(body, name, revision) if entry["path"] in requested_paths]

    def handle_validate(self, body):
        return {}

    def handle_preupload(self, body, name):
        repo, request = self._get_repo(name, write=True), json.loads(body)
        ignored = (request.get("gitIgnore") or repo.files.get(".gitignore", b"").decode()).split()
        file_results = []
        for path in (file["path"] for file in request["files"]):
            mode = "lfs" if is_lfs_file(path) else "regular"
            file_results.append({"path": path, "uploadMode": mode, "shouldIgnore": path in ignored})
            if path in repo.files:
                file_results[-1]["oid"] = _get_content_id(path, repo.files[path])
        return {"files": file_results}

    def handle_batch(self, body, name):
        repo, objects = self._get_repo(name, write=True), json.loads(body)["objects"]
        upload = {"actions": {"upload": {"href": f"{self.url}/storage/{name}"}}}
        return {"objects": [item if item["oid"] in repo.blobs else item | upload for item in objects]}

    def handle_store(self, body, name):
        self.repos[name].blobs[compute_sha256(body)] = body
        self.uploaded.append(body)
        return {}

    def handle_duplicate(self, body, name):
        source, request = self._get_readable_repo(name), json.loads(body)
        target = self._get_repo(request["target"]["name"], write=True)
        target.blobs |= {file["sha256"]: source.blobs[file["sha256"]] for file in request["files"]}
        return {"failed": []}

    def handle_commit(self, body, name):
        repo = self._get_repo(name, write=True)
        header, *operations = map(json.loads, body.splitlines())
        if header["value"].get("parentCommit", repo.head) != repo.head:
            raise HttpError(412, "A commit has happened since. Please refresh and try again.")
        files = dict(repo.files)
        for key, value in ((operation["key"], operation["value"]) for operation in operations):
            if key == "deletedFile":
                del files[value["path"]]
            else:
                is_inline = key == "file"
                files[value["path"]] = (
                    base64.b64decode(value["content"]) if is_inline else repo.blobs[value["oid"]]
                )
        repo.history.append(files)
        return {"commitUrl": f"{self.url}/{name}/commit/{repo.head}", "commitOid": repo.head}


def _describe_file(path, data):
    blob = compute_sha256(data).encode() if is_lfs_file(path) else data  # git stores an LFS pointer
    blob_id = hashlib.sha1(b"blob %d\0" % len(blob) + blob).hexdigest()
    entry = {"type": "file", "path": path, "size": len(data), "oid": blob_id}
    if is_lfs_file(path):
        lfs = {"oid": compute_sha256(data), "size": len(data), "pointerSize": 130}
        entry |= {"lfs": lfs, "xetHash": compute_sha256(data)[::-1]}
    return entry


def _get_content_id(path, data):
    entry = _describe_file(path, data)
    return entry.get("lfs", entry)["oid"]


_ROUTES = {
    "GET /api/whoami-v2": "whoami",
    "POST /api/repos/create": "create",
    "POST /api/validate-yaml": "validate",
    f"GET /api/models/{_REPO_ID_REGEX}(?:/revision/\\w+)?": "info",
    f"HEAD /{_REPO_ID_REGEX}/resolve/(\\w+)/(.+)": "file_metadata",
    f"GET /{_REPO_ID_REGEX}/resolve/(\\w+)/(.+)": "download",
    f"GET /api/models/{_REPO_ID_REGEX}/auth-check/write": "auth_check",
    f"GET /api/models/{_REPO_ID_REGEX}/tree/(\\w+)": "tree",
    f"POST /api/models/{_REPO_ID_REGEX}/paths-info/(\\w+)": "paths",
    f"POST /api/models/{_REPO_ID_REGEX}/preupload/main": "preupload",
    f"POST /api/models/{_REPO_ID_REGEX}/lfs-files/duplicate": "duplicate",
    f"POST /api/models/{_REPO_ID_REGEX}/commit/main": "commit",
    f"POST /{_REPO_ID_REGEX}.git/info/lfs/objects/batch": "batch",
    f"PUT /storage/{_REPO_ID_REGEX}": "store",
}


class _Handler(BaseHTTPRequestHandler):
    """Dispatches each request to `FakeHub`, after checking the token and applying injected faults."""

    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            status, headers, response = 200, {}, self._dispatch_request(body)
        except HttpError as error:
            status, headers, response = error.status, error.headers, error.body
        if response is DROP_CONNECTION:
            return
        if not isinstance(response, FileResponse):
            response = FileResponse(
                json.dumps(response).encode(), headers | {"Content-Type": "application/json"}
            )
        self.send_response(status)
        for header in {**response.headers, "Content-Length": len(response.data)}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(response.data)

    do_HEAD = do_GET = do_POST = do_PUT = handle_request

    def _dispatch_request(self, body):
        request = f"{self.command} {unquote(urlsplit(self.path).path)}"
        routes = ((route, re.fullmatch(pattern, request)) for pattern, route in _ROUTES.items())
        route, match = next(((route, match) for route, match in routes if match), (None, None))
        if route is None:
            raise HttpError(400, f"The fake Hub has no route for {request}")
        for old_name, new_name in self.server.renamed.items():
            if f"/{old_name}/" in f"{urlsplit(self.path).path}/":
                raise HttpError(307, headers={"Location": self.path.replace(old_name, new_name, 1)})
        self.server.calls.append(route)
        # Storage URLs are signed, so the client sends them no token.
        if route != "store" and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            raise HttpError(401, "Invalid credentials in Authorization header")
        fault = self.server.faults.get(route)
        if isinstance(fault, HttpError):
            raise fault
        if fault is DROP_CONNECTION:
            return DROP_CONNECTION
        if callable(fault):
            fault()
        response = getattr(self.server, f"handle_{route}")(body, *match.groups())
        return DROP_CONNECTION if fault is DROP_CONNECTION_AFTER_HANDLING else response

    def log_message(self, *arguments):
        pass
