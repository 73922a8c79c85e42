"""Servers on loopback that answer as the hub, a bucket and a web site do, and can misbehave."""

import hashlib
import json
import os
import re
import ssl
import subprocess
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

import pytest

TOKEN = "hf_SecretOfTheTests"
PAGE = 3


@pytest.fixture(autouse=True)
def nothing_but_loopback(monkeypatch, tmp_path):
    """None of the user's credentials, proxies or endpoints, and no metadata service."""
    for name in os.environ:
        if re.match(r"AWS_|GOOGLE_|CLOUDSDK_|HF_|HUGGING|XDG_|SERVICE_ACC|(?i:\w+_proxy)", name):
            monkeypatch.delenv(name)
    for name, folder in [("HOME", "home"), ("TMPDIR", "temporary")]:
        (tmp_path / folder).mkdir()
        monkeypatch.setenv(name, str(tmp_path / folder))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for name in ["AWS_SKIP_SIGNATURE", "GOOGLE_SKIP_SIGNATURE"]:
        monkeypatch.setenv(name, "true")
    for name in ["AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK"]:
        monkeypatch.setenv(name, "true")


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict
    key: str | None = None
    """The file that it got."""
    sent: int = 0

    @property
    def start(self):
        return int(re.match(r"bytes=(\d+)", self.headers.get("range", "bytes=0"))[1])


@dataclass
class Reply:
    status: int
    headers: dict
    body: bytes = b""
    is_cut: bool = False


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        site, url = self.server.site, urlsplit(self.path)
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, url.path, dict(parse_qsl(url.query)), headers)
        site.requests.append(request)
        reply = site.answer(request)
        reply = site.meddle(request, reply) or reply
        self.send_response(reply.status)
        for name, value in ({"Content-Length": len(reply.body)} | reply.headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            request.sent = len(reply.body) // 2 if reply.is_cut else len(reply.body)
            self.wfile.write(reply.body[: request.sent])
        self.close_connection = reply.is_cut

    do_HEAD = do_GET

    def handle(self):
        with suppress(ConnectionError, ssl.SSLError):
            super().handle()

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128


class Site:
    """Serves the files under `folder`. `meddle` may give another reply, or wait."""

    has_ranges = has_tags = True

    def __init__(self, folder, certificate=None):
        self.folder, self.requests, self.meddle = folder, [], lambda request, reply: None
        self.server = Server(("127.0.0.1", 0), Handler)
        self.server.site = self
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            self.server.socket = context.wrap_socket(self.server.socket, server_side=True)
        self.url = f"http{'s' if certificate else ''}://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.server.shutdown()
        self.server.server_close()

    def fetched(self):
        """The bytes that were sent of each file."""
        totals = {}
        for request in self.requests:
            if request.key and request.sent:
                totals[request.key] = totals.get(request.key, 0) + request.sent
        return totals

    def answer(self, request):
        return self.file(request, unquote(request.path[1:]))

    def version(self, key):
        found = (self.folder / key).stat()
        return hashlib.sha1(f"{key} {found.st_size} {found.st_mtime_ns}".encode()).hexdigest()

    def file(self, request, key):
        path = self.folder / key
        if not path.is_file():
            return Reply(404, {"X-Error-Code": "EntryNotFound"})
        request.key, size = key, path.stat().st_size
        headers = {"Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
        headers |= {"ETag": f'"{self.version(key)}"'} if self.has_tags else {}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("range", ""))
        if not (wanted and self.has_ranges):
            return Reply(200, headers, path.read_bytes())
        start, end = int(wanted[1]), min(int(wanted[2]) + 1, size)
        if start >= size:
            return Reply(416, {})
        with path.open("rb") as file:
            body = os.pread(file.fileno(), end - start, start)
        return Reply(206, headers | {"Content-Range": f"bytes {start}-{end - 1}/{size}"}, body)


class Hub(Site):
    """One private dataset, `lab/demos`, whose large files are on another origin."""

    def __init__(self, folder):
        super().__init__(folder)
        self.storage = Site(folder)
        self.commit = "1" * 40
        self.revisions = {"main", "v2.1", "refs/pr/7"}

    def close(self):
        self.storage.close()
        super().close()

    def fetched(self):
        return super().fetched() | self.storage.fetched()

    def answer(self, request):
        pattern = r"(?:/api)?/datasets/lab/demos/(revision|tree|resolve)/([^/]+)/?(.*)"
        found = re.fullmatch(pattern, request.path)
        if not found or request.headers.get("authorization") != f"Bearer {TOKEN}":
            return Reply(401, {"X-Error-Code": "RepoNotFound"})
        verb, revision, key = map(unquote, found.groups())
        if revision not in {*self.revisions, self.commit}:
            return Reply(404, {"X-Error-Code": "RevisionNotFound"})
        if verb == "revision":
            return Reply(200, {}, json.dumps({"id": "lab/demos", "sha": self.commit}).encode())
        return self.tree(request, key) if verb == "tree" else self.resolve(request, key)

    def tree(self, request, key):
        if not (self.folder / key).is_dir():
            return Reply(404, {"X-Error-Code": "EntryNotFound"})
        is_deep = request.query.get("recursive", "").lower() == "true"
        paths = sorted((self.folder / key).glob("**/*" if is_deep else "*"))
        start, page, headers = int(request.query.get("cursor", 0)), [], {}
        for path in paths[start : start + PAGE]:
            key = str(path.relative_to(self.folder))
            kind, size = ("file", path.stat().st_size) if path.is_file() else ("directory", 0)
            page.append({"type": kind, "oid": self.version(key), "size": size, "path": key})
        if start + PAGE < len(paths):
            link = f"{self.url}{request.path}?recursive={is_deep}&cursor={start + PAGE}"
            headers["Link"] = f'<{link}>; rel="next"'
        return Reply(200, headers, json.dumps(page).encode())

    def resolve(self, request, key):
        headers = {"X-Repo-Commit": self.commit}
        if key.endswith((".json", ".jsonl")) or not (self.folder / key).is_file():
            reply = self.file(request, key)
            return Reply(reply.status, reply.headers | headers, reply.body)
        headers["X-Linked-Etag"] = f'"{self.version(key)}"'
        headers["X-Linked-Size"] = (self.folder / key).stat().st_size
        signed = f"{self.storage.url}/{quote(key)}?Signature=Secret{len(self.requests)}"
        return Reply(302, headers | {"Location": signed})


class Bucket(Site):
    """The bucket `demos`, by the XML calls that S3 and Google Cloud Storage share."""

    def answer(self, request):
        bucket, _, key = unquote(request.path[1:]).partition("/")
        if bucket != "demos":
            return Reply(404, {}, b"<Error><Code>NoSuchBucket</Code></Error>")
        if key:
            return self.file(request, key)
        prefix, start = request.query.get("prefix", ""), request.query.get("continuation-token", "")
        keys = [str(p.relative_to(self.folder)) for p in self.folder.rglob("*") if p.is_file()]
        keys = sorted(key for key in keys if key.startswith(prefix) and key > start)
        if "delimiter" in request.query:
            keys = [key for key in keys if "/" not in key[len(prefix) :]]
        body = "".join(
            f"<Contents><Key>{escape(key)}</Key><Size>{(self.folder / key).stat().st_size}</Size>"
            f'<LastModified>2026-01-01T00:00:00Z</LastModified><ETag>"{self.version(key)}"</ETag>'
            "</Contents>"
            for key in keys[:PAGE]
        )
        if len(keys) > PAGE:
            body += f"<NextContinuationToken>{escape(keys[PAGE - 1])}</NextContinuationToken>"
        return Reply(200, {}, f"<ListBucketResult>{body}</ListBucketResult>".encode())


def certificate(folder):
    files = [folder / "own.pem", folder / "own.key"]
    line = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
    extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    words = [*line.split(), *extensions.split(), "-out", files[0], "-keyout", files[1]]
    subprocess.run(words, check=True, capture_output=True)
    return files


@pytest.fixture
def served(tmp_path):
    """The folder that the servers show."""
    (tmp_path / "served").mkdir()
    return tmp_path / "served"


@pytest.fixture
def serve(served):
    servers = []

    def start(kind=Site, *arguments):
        servers.append(kind(served, *arguments))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture
def hub(serve, monkeypatch):
    hub = serve(Hub)
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.delenv("HF_HUB_OFFLINE")
    return hub
