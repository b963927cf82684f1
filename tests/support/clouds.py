"""Stand-ins for Google Cloud Storage and Azure Blob Storage on loopback, for gcsfs and adlfs.

They answer the few requests that orch causes, in the shapes of the two REST APIs, and check no
signature.
"""

import base64
import contextlib
import json
import secrets
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

import fsspec.config
import pytest

BUCKET = "bucket"
MODIFIED = "Thu, 01 Jan 2026 00:00:00 GMT"


class Cloud(ThreadingHTTPServer):
    """One bucket. `forbidden` holds the HTTP methods that it refuses."""

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{handler.scheme}://{BUCKET}/some/prefix"
        self.objects, self.forbidden, self.written_s, self.throttled = {}, set(), {}, []

    def listing(self, prefix, delimiter):
        """The names that begin with `prefix`, and the folders among them."""
        names = sorted(name for name in list(self.objects) if name.startswith(prefix))
        if not delimiter:
            return names, []
        rests = [name.removeprefix(prefix).partition(delimiter) for name in names]
        folders = {prefix + first + cut for first, cut, _ in rests if cut}
        return [prefix + first for first, cut, _ in rests if not cut], sorted(folders)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command in self.server.forbidden:
            self.fail(403)
        else:
            self.route(unquote(url.path), dict(parse_qsl(url.query)), body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def answer(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, text in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(text))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


class Gcs(_Handler):
    scheme = "gs"

    @staticmethod
    def options(endpoint):
        # With no token named, gcsfs would ask the metadata service for one.
        return {"endpoint_url": endpoint, "token": "anon"}

    def route(self, path, query, body):
        objects, name = self.server.objects, path.partition(f"/b/{BUCKET}/o/")[2]
        if self.command == "POST":
            self.upload(body)
        elif not name:
            names, folders = self.server.listing(query.get("prefix", ""), query.get("delimiter"))
            items = list(map(self.describe, names))
            self.json(200, {"kind": "storage#objects", "items": items, "prefixes": folders})
        elif name not in objects:
            self.fail(404)
        elif self.command == "DELETE":
            del objects[name]
            self.answer(204)
        elif query.get("alt") == "media":
            self.answer(200, objects[name])
        else:
            self.json(200, self.describe(name))

    def upload(self, body):
        boundary = self.headers.get_boundary().encode()
        _, metadata, content, _ = body.split(b"--" + boundary)
        name = json.loads(metadata.partition(b"\n\n")[2])["name"]
        # GCS takes one write a second to a name.
        if time.monotonic() - self.server.written_s.get(name, -1) < 1:
            self.server.throttled.append(name)
            return self.fail(429)
        self.server.written_s[name] = time.monotonic()
        self.server.objects[name] = content.partition(b"\n\n")[2].removesuffix(b"\n")
        return self.json(200, self.describe(name))

    def describe(self, name):
        size = len(self.server.objects.get(name, b""))
        return {"kind": "storage#object", "bucket": BUCKET, "name": name, "size": str(size)}

    def json(self, status, document):
        self.answer(status, json.dumps(document).encode(), {"Content-Type": "application/json"})

    def fail(self, status):
        self.json(status, {"error": {"code": status, "message": self.responses[status][0]}})


class Azure(_Handler):
    scheme = "abfs"

    @staticmethod
    def options(endpoint):
        key = base64.b64encode(secrets.token_bytes(32)).decode()
        account = f"AccountName=account;AccountKey={key};BlobEndpoint={endpoint}/account"
        return {"connection_string": account}

    def route(self, path, query, body):
        objects, name = self.server.objects, path.partition(f"/{BUCKET}/")[2]
        stamp = {"ETag": '"1"', "Last-Modified": MODIFIED, "x-ms-blob-type": "BlockBlob"}
        if query.get("comp") == "list":
            self.list(*self.server.listing(query.get("prefix", ""), query.get("delimiter")))
        elif self.command == "PUT":
            objects[name] = body
            self.answer(201, headers=stamp)
        elif name not in objects:
            self.fail(404)
        elif self.command == "DELETE":
            del objects[name]
            self.answer(202)
        elif "x-ms-range" not in self.headers:
            self.answer(200, objects[name], stamp)
        elif size := len(objects[name]):
            self.answer(206, objects[name], stamp | {"Content-Range": f"bytes 0-{size - 1}/{size}"})
        else:
            self.fail(416)

    def list(self, names, folders):
        entries = [f"<BlobPrefix><Name>{escape(name)}</Name></BlobPrefix>" for name in folders]
        entries += (
            f"<Blob><Name>{escape(name)}</Name><Properties><BlobType>BlockBlob</BlobType>"
            f"<Last-Modified>{MODIFIED}</Last-Modified>"
            f"<Content-Length>{len(self.server.objects.get(name, b''))}</Content-Length>"
            "</Properties><Metadata><is_directory>false</is_directory></Metadata></Blob>"
            for name in names
        )
        page = f'<EnumerationResults ContainerName="{BUCKET}"><Blobs>{"".join(entries)}</Blobs>'
        body = f"{page}<NextMarker/></EnumerationResults>".encode()
        self.answer(200, body, {"Content-Type": "application/xml"})

    def fail(self, status):
        code = {403: "AuthorizationPermissionMismatch", 404: "BlobNotFound", 416: "InvalidRange"}
        self.answer(status, headers={"x-ms-error-code": code[status]})


@contextlib.contextmanager
def cloud(name):
    """Runs the stand-in for `gcs` or `azure`, and points this process's fsspec at it."""
    handler = {"gcs": Gcs, "azure": Azure}[name]
    with Cloud(handler) as server, pytest.MonkeyPatch.context() as patch:
        patch.setitem(fsspec.config.conf, handler.scheme, handler.options(server.endpoint))
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
