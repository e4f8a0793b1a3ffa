"""Stand-ins on loopback for Cloud Storage and the Hub, and the environments that point every client at them."""

import contextlib
import functools
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, unquote, urlparse

from gcp_storage_emulator.handlers.buckets import create_bucket
from gcp_storage_emulator.server import RequestHandler
from gcp_storage_emulator.storage import Storage


class _Server(HTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def _serving(handler):
    with _Server(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Bucket:
    """gs://bucket on `gcp-storage-emulator`. It notes each download, and fails the requests that `fails` picks."""

    def __init__(self):
        self.storage = Storage(use_memory_fs=True)
        create_bucket("bucket", self.storage)
        self.downloads, self.fails = [], lambda method, path: None

    def names(self):
        return sorted(file["name"] for file in self.storage.get_file_list("bucket")[0])

    def read(self, name):
        return self.storage.get_file("bucket", name)

    def write(self, name, content):
        facts = {"kind": "storage#object", "bucket": "bucket", "name": name, "size": str(len(content))}
        self.storage.create_file("bucket", name, content, facts | {"generation": "1", "crc32c": "", "md5Hash": ""})

    def delete(self, name):
        self.storage.delete_file("bucket", name)


class _BucketHandler(RequestHandler):
    def __init__(self, bucket, *arguments):
        self._bucket = bucket
        super().__init__(bucket.storage, *arguments)

    def parse_request(self):
        if not super().parse_request():
            return False
        if status := self._bucket.fails(self.command, unquote(self.path)):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_error(status)
            return False
        return True

    def send_header(self, name, value):
        if name == "Content-Length" and "alt=media" in self.path:
            self._bucket.downloads.append((unquote(urlparse(self.path).path).partition("/o/")[2], int(value)))
        super().send_header(name, value)


@contextlib.contextmanager
def serving_bucket(empty_folder):
    bucket = Bucket()
    with _serving(functools.partial(_BucketHandler, bucket)) as address:
        # Each client is given its credentials, or the lack of any, so that none asks a metadata server for them.
        bucket.environment = {
            "NO_PROXY": "127.0.0.1",
            # gcsfs
            "STORAGE_EMULATOR_HOST": f"http://{address}",
            "FSSPEC_GCS": '{"token": "anon"}',
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            # TensorStore
            "TENSORSTORE_GCS_HTTP_URL": f"http://{address}",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "test",
            "GCE_METADATA_ROOT": address,
            # google-auth, which Orbax uses to ask what kind of bucket it has
            "NO_GCE_CHECK": "true",
            "GCE_METADATA_HOST": address,
            "CLOUDSDK_CONFIG": str(empty_folder),
            "GOOGLE_APPLICATION_CREDENTIALS": str(empty_folder / "none.json"),
        }
        yield bucket


class _HubHandler(BaseHTTPRequestHandler):
    """The calls with which `HfFileSystem` lists and reads a data set."""

    def __init__(self, repository, folder, *arguments):
        self._api, self._files, self._folder = f"/api/datasets/{repository}", f"/datasets/{repository}/resolve/", folder
        super().__init__(*arguments)

    def do_GET(self):
        url = urlparse(self.path)
        path = unquote(url.path)
        if path.startswith(f"{self._api}/tree/main"):
            folder = self._folder / path.removeprefix(f"{self._api}/tree/main").strip("/")
            if not folder.is_dir():
                return self._send(404, b"", {"X-Error-Code": "EntryNotFound"})
            return self._list(folder.rglob("*") if "recursive=true" in url.query.lower() else folder.iterdir())
        if path in (self._api, f"{self._api}/revision/main"):
            return self._send(200, json.dumps({"id": self._api.removeprefix("/api/datasets/")}).encode())
        if path.startswith(self._files):
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            return self._send(206, (self._folder / path.partition("/resolve/main/")[2]).read_bytes()[first : last + 1])
        return self._send(404, b"", {"X-Error-Code": "RepoNotFound"})

    def do_POST(self):
        names = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        self._list(self._folder / name for name in names if (self._folder / name).exists())

    def _list(self, paths):
        def entry(path):
            content = path.read_bytes() if path.is_file() else b""
            facts = {"path": str(path.relative_to(self._folder)), "oid": hashlib.sha1(content).hexdigest()}
            return facts | {"type": "file" if path.is_file() else "directory", "size": len(content)}

        self._send(200, json.dumps(list(map(entry, paths))).encode())

    def _send(self, status, content, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def log_message(self, *arguments):
        pass


class _ModelHandler(_HubHandler):
    """The calls with which `snapshot_download` fetches a model."""

    def do_GET(self):
        path, commit = unquote(urlparse(self.path).path), "0" * 40
        if "/resolve/" in path:
            content = (self._folder / path.rpartition("/")[2]).read_bytes()
            return self._send(200, content, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()})
        if "/tree/" in path:
            return self._list(self._folder.iterdir())
        files = [{"rfilename": file.name} for file in self._folder.iterdir()]
        return self._send(200, json.dumps({"id": "model", "sha": commit, "siblings": files}).encode())

    do_HEAD = do_GET


@contextlib.contextmanager
def serving_hub(repository, folder, home, handler=_HubHandler):
    """`folder` as hf://datasets/REPOSITORY. Gives the environment for a process that should see it."""
    with _serving(functools.partial(handler, repository, folder)) as address:
        yield {
            "NO_PROXY": "127.0.0.1",
            "HF_ENDPOINT": f"http://{address}",
            "HF_HOME": str(home),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
        }


serving_model = functools.partial(serving_hub, handler=_ModelHandler)
