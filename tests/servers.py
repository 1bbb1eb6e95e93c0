"""A web site, a Hugging Face Hub and an S3 bucket, each a small server on loopback."""

import hashlib
import json
import re
import threading
from base64 import b64decode
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote

LONG_AGO = "Wed, 01 Jan 2020 00:00:00 GMT"


@dataclass
class Call:
    method: str
    path: str
    query: str
    headers: dict
    body: bytes

    @property
    def login(self):
        kind, _, value = self.headers.get("authorization", "").partition(" ")
        return b64decode(value).decode() if kind == "Basic" else value


class Server:
    """`before` sees each call first, and may answer it with (status, headers, body)."""

    def __init__(self):
        self.calls, self.before, self.port = [], lambda call: None, None

    @property
    def host(self):
        return f"127.0.0.1:{self.port}"

    @property
    def url(self):
        return f"http://{self.host}"

    @contextmanager
    def running(self):
        with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
            server.owner, self.port = self, server.server_port
            server.handle_error = lambda *_: None  # Clients hang up when they have seen enough.
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            try:
                yield self
            finally:
                server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        path, _, query = self.path.partition("?")
        headers = {name.lower(): value for name, value in self.headers.items()}
        sent = self.rfile.read(int(headers.get("content-length", 0)))
        owner, call = self.server.owner, Call(self.command, unquote(path), query, headers, sent)
        owner.calls.append(call)
        status, headers, body = owner.before(call) or owner.answer(call)
        self.send_response(status, f"For {self.path} and {call.login}")  # As careless servers do.
        for name, value in {"Content-Length": len(body), "Connection": "close", **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def log_message(self, *_):
        pass


def _tag(content):
    return f'"{hashlib.md5(content).hexdigest()}"'


class Site(Server):
    def __init__(self):
        super().__init__()
        self.files, self.headers_of = {}, lambda content: {"ETag": _tag(content)}

    def answer(self, call):
        if call.path not in self.files:
            return 404, {}, b""
        return 200, self.headers_of(self.files[call.path]), self.files[call.path]


class Hub(Server):
    """It has one repository, owner/name."""

    def __init__(self):
        super().__init__()
        self.commits, self.branches = {}, {}

    def commit(self, files, branch="main"):
        self.branches[branch] = sha = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[sha] = dict(files)
        return sha

    def answer(self, call):
        revisions = "|".join(map(re.escape, [*self.branches, *self.commits]))
        routes = rf"/(?:api/models/)?owner/name(?:/(resolve|tree|revision)/({revisions})/?(.*))?"
        if not (found := re.fullmatch(routes, call.path)):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        route, revision, name = found.groups()
        sha = self.branches.get(revision or "main", revision)
        files, headers = self.commits[sha], {"X-Repo-Commit": sha}
        if route == "tree":
            listing = [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in files]
            return 200, {}, json.dumps(listing).encode()
        if route != "resolve":
            return 200, {}, json.dumps({"id": "owner/name", "sha": sha}).encode()
        if name not in files:
            return 404, {**headers, "X-Error-Code": "EntryNotFound"}, b""
        return 200, {**headers, "ETag": _tag(files[name])}, files[name]


class Bucket(Server):
    """It is named `bucket`, and keeps versions. Its lists of uploads have one on a page."""

    def __init__(self):
        super().__init__()
        self.versions, self.uploads = {}, {}

    @property
    def environment(self):
        keys = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "secret"}
        return {**keys, "AWS_ENDPOINT_URL": self.url, "AWS_EC2_METADATA_DISABLED": "true"}

    def put(self, key, content):
        self.versions.setdefault(key, []).append(content)
        return len(self.versions[key]) - 1

    def answer(self, call):
        key = call.path.removeprefix("/bucket").lstrip("/")
        query = dict(parse_qsl(call.query, keep_blank_values=True))
        if "uploads" in query:
            return self._list_uploads(query)
        if "list-type" in query:
            return self._list(query.get("prefix", ""))
        if not key:
            return 200, {}, b""
        if call.method == "PUT":
            self.put(key, call.body)
            return 200, {"ETag": _tag(call.body)}, b""
        if call.method == "DELETE":
            (self.uploads if "uploadId" in query else self.versions).pop(key, None)
            return 204, {}, b""
        if key not in self.versions:
            return 404, {}, b"<Error><Code>NoSuchKey</Code></Error>"
        version = int(query.get("versionId", len(self.versions[key]) - 1))
        content = self.versions[key][version]
        if call.headers.get("if-match", _tag(content)) != _tag(content):
            return 412, {}, b"<Error><Code>PreconditionFailed</Code></Error>"
        headers = {"ETag": _tag(content), "Last-Modified": LONG_AGO, "x-amz-version-id": version}
        first, last = re.findall("[0-9]+", call.headers.get("range", f"0-{len(content)}"))
        return 200, headers, content[int(first) : int(last) + 1]

    def _list(self, prefix):
        entries = "".join(
            f"<Contents><Key>{key}</Key><Size>{len(versions[-1])}</Size></Contents>"
            for key, versions in self.versions.items()
            if key.startswith(prefix)
        )
        return 200, {}, f"<ListBucketResult>{entries}</ListBucketResult>".encode()

    def _list_uploads(self, query):
        keys = sorted(key for key in self.uploads if key.startswith(query["prefix"]))
        page = "".join(
            f"<IsTruncated>true</IsTruncated><NextKeyMarker>{key}</NextKeyMarker>"
            f"<NextUploadIdMarker>1</NextUploadIdMarker><Upload><Key>{key}</Key>"
            f"<UploadId>1</UploadId><Initiated>{self.uploads[key]}</Initiated></Upload>"
            for key in [key for key in keys if key > query.get("key-marker", "")][:1]
        )
        return 200, {}, f"<ListMultipartUploadsResult>{page}</ListMultipartUploadsResult>".encode()
