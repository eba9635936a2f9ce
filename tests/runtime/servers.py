"""Local fakes of the servers that the Docker runtime talks to."""

import base64
import io
import json
import secrets
import select
import socket
import socketserver
import tarfile
import threading
from contextlib import suppress
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_MANIFEST_TYPE = "application/vnd.docker.distribution.manifest.v2+json"


def _serve(server):
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    return server


class Relay:
    """A socket that relays to the daemon's socket. It can be cut, and it records the requests."""

    def __init__(self, path, daemon_path):
        self.path = path
        self.requests = []
        self._daemon_path = daemon_path
        self._server = None

    def connect(self):
        relay = self

        class Handler(socketserver.BaseRequestHandler):
            def handle(self):
                with suppress(OSError):
                    relay._relay(self.request, self.server)

        self._server = socketserver.ThreadingUnixStreamServer(str(self.path), Handler)
        _serve(self._server)

    def cut(self):
        if server := self._server:
            self._server = None
            server.shutdown()
            server.server_close()
            self.path.unlink()

    def _relay(self, client, server):
        with socket.socket(socket.AF_UNIX) as daemon:
            daemon.connect(self._daemon_path)
            while self._server is server:
                for source in select.select([client, daemon], [], [], 0.05)[0]:
                    if not (data := source.recv(65536)):
                        return
                    if source is client:
                        self.requests.append(data.partition(b"\r\n")[0])
                    (daemon if source is client else client).sendall(data)


class Registry:
    """Serves one tiny image on loopback, to clients that give its password."""

    def __init__(self, architecture):
        self.auth = base64.b64encode(b"tester:" + secrets.token_hex(8).encode()).decode()
        self.requests = []
        self.has_layer = True
        self.is_public = False
        layer = _layer()
        rootfs = {"type": "layers", "diff_ids": [_digest(layer)]}
        config = json.dumps({"architecture": architecture, "os": "linux", "rootfs": rootfs})
        self._layer, self._config = layer, config.encode()
        self._server = _serve(ThreadingHTTPServer(("127.0.0.1", 0), self._handler()))
        self.address = f"127.0.0.1:{self._server.server_port}"
        self.image = f"{self.address}/private:1"

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def _documents(self):
        manifest = json.dumps(
            {
                "schemaVersion": 2,
                "mediaType": _MANIFEST_TYPE,
                "config": _descriptor("container.image.v1+json", self._config),
                "layers": [_descriptor("image.rootfs.diff.tar.gzip", self._layer)],
            }
        ).encode()
        blobs = [self._config, self._layer] if self.has_layer else [self._config]
        return {
            "/v2/": b"{}",
            "/v2/private/manifests/1": manifest,
            f"/v2/private/manifests/{_digest(manifest)}": manifest,
        } | {f"/v2/private/blobs/{_digest(blob)}": blob for blob in blobs}

    def _answer(self, path, authorization):
        self.requests.append(path)
        if authorization != f"Basic {self.auth}" and not self.is_public:
            return 401, _error("UNAUTHORIZED", "authentication required")
        if body := self._documents().get(path):
            return 200, body
        if "/blobs/" in path:
            return 404, _error("BLOB_UNKNOWN", "blob unknown to registry")
        return 404, _error("MANIFEST_UNKNOWN", "manifest unknown")

    def _handler(self):
        registry = self

        class Handler(BaseHTTPRequestHandler):
            def handle(self):
                # Docker tries TLS first. With containerd's image store it falls back to HTTP only
                # if it gets an HTTP answer, which is what a real registry sends.
                if self.request.recv(1, socket.MSG_PEEK).isalpha():
                    super().handle()
                else:
                    self.request.recv(65536)
                    self.request.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

            def do_GET(self):
                status, body = registry._answer(self.path, self.headers["Authorization"])
                is_manifest = status == 200 and "/manifests/" in self.path
                self.send_response(status)
                self.send_header("WWW-Authenticate", 'Basic realm="test"')
                self.send_header(
                    "Content-Type", _MANIFEST_TYPE if is_manifest else "application/json"
                )
                self.send_header("Content-Length", str(len(body)))
                self.send_header("Docker-Content-Digest", _digest(body))
                self.end_headers()
                if self.command == "GET":
                    self.wfile.write(body)

            do_HEAD = do_GET

            def log_message(self, *arguments):
                pass

        return Handler


def _layer():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo(secrets.token_hex(8)))
    return buffer.getvalue()


def _digest(content):
    return f"sha256:{sha256(content).hexdigest()}"


def _descriptor(kind, content):
    media_type = f"application/vnd.docker.{kind}"
    return {"mediaType": media_type, "size": len(content), "digest": _digest(content)}


def _error(code, message):
    return json.dumps({"errors": [{"code": code, "message": message}]}).encode()
