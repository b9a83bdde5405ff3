"""`FileStore` on a bucket, against a mock S3 server on loopback."""

import io
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from trainables.errors import UserError
from tuner.storage.file_store import FileStore

ALLOWED_PREFIX = "team/alice/"
TIMESTAMP = "<LastModified>2026-01-01T00:00:00Z</LastModified>"


class PrefixOnlyBucket(BaseHTTPRequestHandler):
    """One bucket whose policy allows only the keys, and the listings, under ALLOWED_PREFIX."""

    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def read_body(self):
        if self.headers["Transfer-Encoding"] == "chunked":
            body = read_chunks(self.rfile)
        else:
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        is_chunked = "aws-chunked" in self.headers.get("Content-Encoding", "")
        return read_chunks(io.BytesIO(body)) if is_chunked else body

    def route_request(self):
        url, objects, body = urlsplit(self.path), self.server.objects, self.read_body()
        query = parse_qs(url.query, keep_blank_values=True)
        key = unquote(url.path).removeprefix("/bucket").removeprefix("/")
        prefix = query.get("prefix", [""])[0]
        deleted_keys = re.findall("<Key>(.*?)</Key>", body.decode()) if "delete" in query else []
        if not all(
            object_key.startswith(ALLOWED_PREFIX) for object_key in deleted_keys or [key or prefix]
        ):
            return 403, "<Error><Code>AccessDenied</Code></Error>"
        if deleted_keys or self.command == "DELETE":
            for object_key in deleted_keys or [key]:
                objects.pop(object_key, None)
            return 200, "<DeleteResult/>"
        if not key:
            entries = (
                f"<Contents><Key>{name}</Key><Size>{len(content)}</Size>{TIMESTAMP}</Contents>"
                for name, content in sorted(objects.items())
                if name.startswith(prefix)
            )
            return 200, f"<ListBucketResult>{''.join(entries)}</ListBucketResult>"
        if self.command == "POST":  # the start or the end of a multipart upload of one part
            tag = f"{'Initiate' if 'uploads' in query else 'Complete'}MultipartUploadResult"
            return 200, f"<{tag}><UploadId>1</UploadId><ETag>e</ETag></{tag}>"
        if self.command == "PUT":
            source = unquote(self.headers.get("x-amz-copy-source", "")).partition("bucket/")[2]
            objects[key] = objects[source] if source else body
            return 200, "<CopyObjectResult><ETag>e</ETag></CopyObjectResult>" if source else ""
        return (200, objects[key]) if key in objects else (404, "")

    def respond(self):
        status, body = self.route_request()
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", "e")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = respond


def read_chunks(stream):
    content = b""
    while size := int(stream.readline().partition(b";")[0], 16):
        content += stream.read(size)
        stream.readline()
    while stream.readline().strip():  # trailers
        pass
    return content


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with ThreadingHTTPServer(("127.0.0.1", 0), PrefixOnlyBucket) as server:
        server.objects = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def create_file_store(server, prefix):
    query = f"scheme=http&region=us-east-1&endpoint_override=127.0.0.1:{server.server_port}"
    return FileStore(f"s3://mock:mock@bucket/{prefix}?{query}")


def test_file_store_writes_and_deletes_with_permissions_on_one_prefix(server):
    create_file_store(server, "team/alice").check_writable()
    store = create_file_store(server, "team/alice/uda-tuner-1")
    assert store.read("first") is None
    for name in ("first", "second"):
        store.write(name, name.encode())
    assert store.read("first") == b"first"
    store.delete_files({"first"})
    assert (store.read("first"), store.read("second")) == (None, b"second")
    store.delete_files({"second"})
    assert not [key for key in server.objects if "uda-tuner" in key]


def test_check_writable_rejects_forbidden_prefix(server):
    with pytest.raises(UserError, match=r"--storage: cannot write.*ACCESS_DENIED"):
        create_file_store(server, "team/bob").check_writable()
