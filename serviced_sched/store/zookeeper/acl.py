"""Who may do what to each znode. Schedulers may do all; workers may read, and write a few folders.

The root's data names the two identities, so that a worker can make a record that schedulers may
use without knowing their password, and so that all agents agree on them while one is changed.
"""

from typing import Self

import msgspec
from kazoo.security import ACL, OPEN_ACL_UNSAFE, Id, Permissions, make_digest_acl_credential

from serviced_sched.model.membership import Role
from serviced_sched.model.value import Value
from serviced_sched.store import layout
from serviced_sched.store.zookeeper.security import Security

# What workers may do in a folder, besides reading it. They may also overwrite its records.
WORKER_FOLDERS: dict[str, int] = {
    layout.AGENTS: Permissions.CREATE | Permissions.DELETE,  # a restart replaces its predecessor
    layout.HOSTS: Permissions.CREATE,
    layout.STATUS: Permissions.CREATE,
}
OPEN: list[ACL] = OPEN_ACL_UNSAFE


def identity(user: Role, password: str) -> str:
    return str(make_digest_acl_credential(user, password))


class Identities(Value, frozen=True):
    scheduler: str
    worker: str

    @classmethod
    def wanted_by(cls, security: Security) -> Self:
        return cls(
            identity("scheduler", security.scheduler_passwords[0]),
            identity("worker", security.worker_passwords[0]),
        )

    @classmethod
    def in_root(cls, data: bytes | None) -> Self | None:
        """None for a cluster that is open."""
        try:
            return msgspec.json.decode(data or b"", type=cls)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None

    def knows(self, user: Role, passwords: tuple[str, ...]) -> bool:
        named = self.scheduler if user == "scheduler" else self.worker
        return any(identity(user, password) == named for password in passwords)

    def acl(self, key_or_folder: str = "") -> list[ACL]:
        """With no argument, that of the root and its parents."""
        folder, _, name = key_or_folder.partition("/")
        granted = 0
        if folder in WORKER_FOLDERS:
            granted = Permissions.WRITE if name else WORKER_FOLDERS[folder]
        return [
            ACL(Permissions.ALL, Id("digest", self.scheduler)),
            ACL(Permissions.READ | granted, Id("digest", self.worker)),
        ]


def is_open(acl: list[ACL]) -> bool:
    return any(entry.id.scheme == "world" for entry in acl)
