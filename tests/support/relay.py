import socket
import threading
from contextlib import suppress


class Relay:
    """A TCP relay that can imitate a partition: nothing fails, and nothing arrives."""

    def __init__(self, target_address, listen="127.0.0.1"):
        host, _, port = target_address.rpartition(":")
        self._target = (host, int(port))
        self._listener = socket.create_server((listen, 0))
        self.address = f"{listen}:{self._listener.getsockname()[1]}"
        self._open()

    def _open(self):
        self.sent = bytearray()  # all that clients have sent, whether or not it has arrived
        self._flowing = threading.Event()
        self._flowing.set()
        self._lock = threading.Lock()
        self._closed = False
        self._sockets = {self._listener}
        _spawn(self._accept)

    def cut(self):
        """Hold all bytes and hang-ups, in both directions, on old connections and new ones."""
        self._flowing.clear()

    def heal(self):
        """Delivers what was held, and relays normally again."""
        self._flowing.set()

    def close(self):
        """Drop every connection, with whatever was held."""
        with self._lock:
            self._closed = True
            _hang_up(*self._sockets)
        self._flowing.set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _accept(self):
        with self._listener, suppress(OSError):
            while True:
                _spawn(self._serve, self._listener.accept()[0])

    def _connect(self):
        return socket.create_connection(self._target)

    def _deliver(self, data, source, sink):
        sink.sendall(data)

    def _serve(self, client):
        with suppress(OSError), client:
            self._flowing.wait()
            with self._connect() as server:
                with self._lock:
                    if self._closed:
                        return
                    self._sockets |= {client, server}
                replies = _spawn(self._pump, server, client, lambda _: None)
                self._pump(client, server, self.sent.extend)
                replies.join()
                with self._lock:
                    self._sockets -= {client, server}

    def _pump(self, source, sink, record):
        with suppress(OSError):
            if sink.family != socket.AF_UNIX:
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                record(data)
                self._flowing.wait()
                self._deliver(data, source, sink)
        self._flowing.wait()
        _hang_up(sink)


def _spawn(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, name="relay", daemon=True)
    thread.start()
    return thread


def _hang_up(*sockets):
    # Unlike closing, this also wakes a thread that is blocked on the socket.
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
