"""Mock servers for the subset of the Hugging Face hub's HTTP API that loads one dataset or one model."""

import hashlib
import json
import posixpath
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

DATASET_COMMIT = "1" * 40
POLL_INTERVAL_S = 0.01


class HubRequestHandler(BaseHTTPRequestHandler):
    """The base of both handlers. `self.server.repository` is the repository to serve."""

    def send_reply(self, status, headers, body=b"", is_truncated=False):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if is_truncated else body)

    def log_message(self, *_):
        pass


@dataclass
class DatasetRepository:
    """A mock dataset repository with one commit. `files` maps paths in the repository to their content."""

    name: str
    files: dict[str, bytes]

    def list_entries(self):
        file_entries = [
            {"type": "file", "path": path, "size": len(content), "oid": DATASET_COMMIT}
            for path, content in self.files.items()
        ]
        directories = {posixpath.dirname(path) for path in self.files}
        return file_entries + [{"type": "directory", "path": path, "oid": DATASET_COMMIT} for path in directories]

    def list_tree(self, directory, is_recursive):
        entries = [
            entry for entry in self.list_entries() if entry["path"].startswith(directory) and entry["path"] != directory
        ]
        return [entry for entry in entries if is_recursive or posixpath.dirname(entry["path"]) == directory]

    def get_response_body(self, url_path, query):
        """Return the content for a request of `url_path`, or None if it does not exist."""
        if url_path.startswith(f"/datasets/{self.name}/resolve/"):
            return self.files.get(url_path.split("/", 6)[6])
        if not url_path.startswith(f"/api/datasets/{self.name}"):
            return None
        if "/tree/" in url_path:
            directory = "/".join(url_path.split("/")[7:])
            response = self.list_tree(directory, is_recursive="recursive=true" in query.lower())
        elif "/paths-info/" in url_path:
            response = [entry for entry in self.list_entries() if entry["path"] in unquote(query)]
        else:
            response = {
                "id": self.name,
                "sha": DATASET_COMMIT,
                "siblings": [{"rfilename": path} for path in self.files],
            }
        return json.dumps(response).encode()


class DatasetRequestHandler(HubRequestHandler):
    def do_GET(self):
        repository = self.server.repository
        url = urlparse(self.path)
        form_data = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        content = repository.get_response_body(unquote(url.path), url.query + form_data)
        headers = {"X-Repo-Commit": DATASET_COMMIT, "ETag": hashlib.sha256(content or b"").hexdigest()}
        range_header = self.headers.get("Range")
        if content is None:
            error_code = "EntryNotFound" if repository.name in url.path else "RepoNotFound"
            self.send_reply(404, headers | {"X-Error-Code": error_code})
        elif content and range_header:
            first_index, last_index = range_header.removeprefix("bytes=").split("-")
            self.send_reply(206, headers, content[int(first_index) : int(last_index or len(content)) + 1])
        else:
            self.send_reply(200, headers, content)

    do_HEAD = do_POST = do_GET


@dataclass
class ModelRepository:
    """The state of a mock model repository. A test may change it while the server runs."""

    name: str
    commits: dict[str, dict[str, bytes]]
    branches: dict[str, str]
    is_unresponsive: bool = False
    is_gated: bool = False
    truncated_files: set[str] = field(default_factory=set)
    downloaded_files: list[str] = field(default_factory=list)


class ModelRequestHandler(HubRequestHandler):
    def do_GET(self):
        repository = self.server.repository
        path = unquote(urlparse(self.path).path)
        if repository.is_unresponsive:
            self.server.stop_event.wait()
            return
        route = re.fullmatch(rf"(?:/api/models)?/{repository.name}(?:/(\w+)/([^/]+)/?(.*))?", path)
        if not route:
            self.send_reply(404, {"X-Error-Code": "RepoNotFound"})
            return
        action, revision, file_name = route.groups()
        commit = repository.branches.get(revision or "main", revision)
        files = repository.commits.get(commit)
        if files is None:
            self.send_reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif action == "tree":
            entries = [{"type": "file", "path": name, "size": len(files[name]), "oid": commit} for name in files]
            self.send_reply(200, {}, json.dumps(entries).encode())
        elif action != "resolve":
            self.send_reply(200, {}, json.dumps({"id": repository.name, "sha": commit}).encode())
        elif repository.is_gated:
            self.send_reply(403, {"X-Error-Code": "GatedRepo"})
        else:
            repository.downloaded_files.append(file_name)
            headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(files[file_name]).hexdigest()}
            self.send_reply(200, headers, files[file_name], is_truncated=file_name in repository.truncated_files)

    do_HEAD = do_GET


def serve_mock_dataset(name, files):
    """Return a context that yields the endpoint of a loopback server for a DatasetRepository."""
    return _serve_repository(DatasetRepository(name, files), DatasetRequestHandler)


def serve_model(repository):
    """Return a context that yields the endpoint of a loopback server for the ModelRepository `repository`."""
    return _serve_repository(repository, ModelRequestHandler)


@contextmanager
def _serve_repository(repository, handler_class):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler_class) as server:
        server.repository = repository
        server.stop_event = threading.Event()
        threading.Thread(target=server.serve_forever, args=(POLL_INTERVAL_S,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.stop_event.set()
            server.shutdown()
