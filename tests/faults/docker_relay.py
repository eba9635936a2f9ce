"""One host's connection to the Docker daemon, which can fail while the daemon itself works."""

import re
import socket
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.relay import Relay

_START = re.compile(rb"POST \S*/containers/\w+/start")
_ERROR_BODY = b'{"message": "no space left on device"}'
_FAILURE = b"HTTP/1.1 500 Failed\r\nContent-Length: %d\r\n\r\n%b" % (len(_ERROR_BODY), _ERROR_BODY)


class _UnixRelay(Relay):
    def __init__(self, path, target):
        self.fails_starts = False
        self._target, self._listener = target, socket.socket(socket.AF_UNIX)
        path.unlink(missing_ok=True)
        self._listener.bind(str(path))
        self._listener.listen()
        self._open()

    def _connect(self):
        daemon = socket.socket(socket.AF_UNIX)
        daemon.connect(self._target)
        return daemon

    def _deliver(self, data, source, sink):
        if self.fails_starts and _START.match(data):
            source.sendall(_FAILURE)
        else:
            sink.sendall(data)


class DockerRelay:
    def __init__(self, daemon_path):
        self._folder = tempfile.TemporaryDirectory()  # a socket's path must be short
        self.path, self._daemon_path = Path(self._folder.name, "docker.sock"), daemon_path
        self._relay = _UnixRelay(self.path, daemon_path)

    def close(self):
        self._relay.close()
        self._folder.cleanup()

    @contextmanager
    def refusing(self):
        self._relay.close()
        try:
            yield
        finally:
            self._relay = _UnixRelay(self.path, self._daemon_path)

    @contextmanager
    def hanging(self):
        """Holds all requests. They reach the daemon after the block ends."""
        self._relay.cut()
        try:
            yield
        finally:
            self._relay.heal()

    @contextmanager
    def failing_starts(self):
        self._relay.fails_starts = True
        try:
            yield
        finally:
            self._relay.fails_starts = False
