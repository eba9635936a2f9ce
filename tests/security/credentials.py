"""The ZooKeeper passwords of these tests, and helpers that check who may do what."""

import pytest

from serviced_sched.store.zookeeper.config import Security, StoreDenied
from tests.store.helpers import eventually

S, W, S2, W2 = (f"{name}-0123456789abcdef01234567" for name in ("s", "w", "s2", "w2"))
SCHEDULER = Security(scheduler_passwords=(S,), worker_passwords=(W,))
WORKER = Security(worker_passwords=(W,))


def walk(client, path):
    yield path
    for name in client.get_children(path):
        yield from walk(client, f"{path}/{name}")


def rights(client, top):
    """Returns ZooKeeper's permission bits for each znode, by user."""
    return {
        path: {entry.id.id.partition(":")[0]: entry.perms for entry in client.get_acls(path)[0]}
        for path in walk(client, top)
    }


def denial(call, *arguments):
    """Repeats the call until ZooKeeper denies it, and returns the message."""

    def attempt():
        with pytest.raises(StoreDenied) as raised:
            call(*arguments)
        return str(raised.value)

    return eventually(attempt)
