"""Two hosts' volumes, a sender, and the target's route on a small server on loopback."""

import os
import socket
import stat
import threading
import time
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from types import SimpleNamespace

import uvicorn
from fastapi import FastAPI

from serviced_sched.agent.calls import AgentVerifier
from serviced_sched.agent.transfers.interface import Destination, Incoming, LocalVolume
from serviced_sched.agent.transfers.sender import VolumeSender
from serviced_sched.api.routes import transfers
from serviced_sched.model.errors import Denied
from serviced_sched.model.storage import VolumeId
from serviced_sched.model.task import Volume
from serviced_sched.model.transfer import Contact
from tests.support.waiting import until

VOLUME = VolumeId("shop", "volume", "data")


class Move:
    """`here` and `there` are the folders of the source's and the target's volume."""

    def __init__(self, bench, folder, port):
        self.here, self.there = folder / "a/shop/data", folder / "b/shop/data"
        self.source = self._disk(bench.runtime, self.here)
        self.target = self._disk(bench.new_runtime(host="b"), self.there)
        self.destination = Destination("b", Contact(url=f"http://127.0.0.1:{port}"), 7, VOLUME, "s")
        self.caller, self.senders, self.progress = None, [], []
        self.restart_source()

    def restart_source(self):
        self.senders.append(VolumeSender(self.source, AgentVerifier(None, str)))

    def send(self, final=False, bandwidth=0):
        """Returns the bytes that were sent to the target."""
        self.progress, before = [], self.received
        self.senders[-1].send(self.destination, bandwidth, self.progress.append, final=final)
        return self.received - before

    def settle(self):
        """Waits until the source's files are old enough for a round to remember them."""
        paths = (self.here, *self.here.rglob("*"))
        newest = max(path.lstat().st_ctime for path in paths)
        until(lambda: time.time() > newest + 2.05)

    def finish(self):
        sent = self.send(final=True)
        assert contents(self.there) == contents(self.here)
        return sent

    def admit(self, number, volume, secret):
        if (number, volume, secret) != (7, VOLUME, "s"):
            raise Denied("this host expects no such data")
        self.caller = caller = object()
        return Incoming(self.target, "a", lambda: self.caller is caller)

    received = 0

    def _disk(self, runtime, folder):
        folder.parents[1].mkdir(exist_ok=True)
        local = LocalVolume(runtime.data, "shop", Volume("bind", str(folder), "/data", size=1))
        runtime.data.create("shop", local.mount)
        return local


@contextmanager
def moving(bench, folder):
    app = FastAPI()
    app.include_router(transfers.router)

    async def counting(scope, receive, send):
        async def receive_and_count():
            message = await receive()
            move.received += len(message.get("bytes") or b"")
            return message

        await app(scope, receive_and_count, send)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        move = Move(bench, folder, listener.getsockname()[1])
        config = SimpleNamespace(name="b", identity=None)
        app.state.agent = SimpleNamespace(config=config, worker=SimpleNamespace(transfers=move))
        options = {"ws": "websockets-sansio", "ws_ping_interval": None, "lifespan": "off"}
        server = uvicorn.Server(uvicorn.Config(counting, log_config=None, **options))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield move
        finally:
            for sender in move.senders:
                sender.close()
            server.should_exit = True
            thread.join()
            for store, app_name, mount in (move.source, move.target):
                store.end_access(app_name, mount)


def contents(top):
    """Describes each entry under a folder by everything that a move must keep."""
    found, first_names = {}, {}
    below = (Path(parent, name) for parent, *names in os.walk(top) for name in names[0] + names[1])
    for path in sorted([top, *below]):
        seen, name = path.lstat(), str(path.relative_to(top))
        attributes = os.listxattr(path, follow_symlinks=False)
        found[name] = {
            "owner": (seen.st_uid, seen.st_gid),
            "mode": stat.filemode(seen.st_mode),
            "mtime": seen.st_mtime_ns,
            "device": seen.st_rdev,
            "same as": first_names.setdefault(seen.st_ino, name),
            "link": path.is_symlink() and path.readlink(),
            "data": stat.S_ISREG(seen.st_mode) and sha256(path.read_bytes()).hexdigest(),
            "attributes": {a: os.getxattr(path, a, follow_symlinks=False) for a in attributes},
        }
    return found
