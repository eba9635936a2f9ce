"""Creates the znodes above the records, and gives every znode its ACL.

Schedulers may do everything. Workers may read everything, and write in a few folders.

The root znode's data names both identities. So a worker can create a record that schedulers may
use, without knowing their password, and all agents agree on the identities while one is changed.
"""

import posixpath
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple, Self

import msgspec
from kazoo.exceptions import NoAuthError, NodeExistsError
from kazoo.security import ACL, OPEN_ACL_UNSAFE, Id, Permissions, make_digest_acl_credential

from serviced_sched.model.cluster import Role
from serviced_sched.model.value import Value
from serviced_sched.store import layout, records
from serviced_sched.store.zookeeper.config import EnsembleAddress, Security, StoreDenied
from serviced_sched.store.zookeeper.connection import DENIED, Connection

OPEN: list[ACL] = OPEN_ACL_UNSAFE


def worker_permissions(folder: str) -> int:
    """Returns what workers may do to a folder besides reading it, or 0 if they may not write there.

    They may also overwrite the records in a folder where they may create them.
    """
    kind = records.KINDS.get(folder)
    if not kind or kind.writer != "worker":
        return 0
    # A restarted agent deletes the transient record that its last run left behind.
    return int(Permissions.CREATE | (Permissions.DELETE if kind.transient else 0))


def identity(user: Role, password: str) -> str:
    return str(make_digest_acl_credential(user, password))


class Identities(Value, frozen=True):
    """The digests of the two passwords, as ACLs name them."""

    scheduler: str
    worker: str

    @classmethod
    def from_passwords(cls, security: Security) -> Self:
        return cls(
            identity("scheduler", security.scheduler_passwords[0]),
            identity("worker", security.worker_passwords[0]),
        )

    @classmethod
    def from_root(cls, data: bytes | None) -> Self | None:
        """Decodes the root znode's data. Returns None if the cluster has no passwords."""
        try:
            return msgspec.json.decode(data or b"", type=cls)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None

    def matches(self, user: Role, passwords: tuple[str, ...]) -> bool:
        expected = self.scheduler if user == "scheduler" else self.worker
        return any(identity(user, password) == expected for password in passwords)

    def acl(self, key_or_folder: str = "") -> list[ACL]:
        """Returns the ACL of a record or a folder. The default is for the root and its parents."""
        folder, _, name = key_or_folder.partition("/")
        granted = worker_permissions(folder)
        if granted and name:
            granted = Permissions.WRITE
        return [
            ACL(Permissions.ALL, Id("digest", self.scheduler)),
            ACL(Permissions.READ | granted, Id("digest", self.worker)),
        ]


def is_open(acl: list[ACL]) -> bool:
    return any(entry.id.scheme == "world" for entry in acl)


class Policy(NamedTuple):
    """The root znode's data and version. A commit that creates records checks that version."""

    identities: Identities | None  # None while the cluster is open
    version: int | None

    def acl(self, key_or_folder: str) -> list[ACL]:
        return self.identities.acl(key_or_folder) if self.identities else OPEN


OPEN_POLICY = Policy(None, None)


class Tree:
    """Creates and protects the root and the folders."""

    def __init__(self, address: EnsembleAddress) -> None:
        self._address, self._security = address, address.security
        # This holds for one connection only, because a new connection may find a new tree.
        self._cached_policy: tuple[Connection, Policy] | None = None

    def policy(self, connection: Connection, *, reread: bool = False) -> Policy:
        """Returns the root's policy. A scheduler that finds no cluster makes a protected root."""
        if not (user := self._security.user):
            return OPEN_POLICY
        cached = self._cached_policy
        if cached and cached[0] is connection and not reread:
            return cached[1]
        self._cached_policy = None
        policy, is_empty = self._read_root(connection)
        if is_empty and user == "scheduler":
            policy = self._claim_root(connection, policy)
        elif is_empty:  # A root that a worker made would be open, or closed to schedulers.
            problem = f"there is no cluster under {self._address.root} yet"
            raise connection.report(StoreDenied(problem, "start a scheduler, or check `root`"))
        if policy.identities and not policy.identities.matches(user, self._security.own_passwords):
            raise connection.report(self._security.locked_out(self._address.root))
        self._cached_policy = connection, policy
        return policy

    def make_folders(self, connection: Connection, folders: Collection[str]) -> None:
        policy = self.policy(connection, reread=True)
        if not self._security.user:
            self._make_parents(connection, OPEN)
            self._create(connection, self._address.root or "/", OPEN)
        for folder in sorted(folders):
            self._create(connection, self._address.path(folder), policy.acl(folder))

    def protect(self, connection: Connection) -> int:
        """Gives every znode its proper ACL, and returns how many it changed.

        The root changes first, then the folders, then the records. So it is safe to interrupt, and
        safe while others write.
        """
        policy = self._claim_root(connection, self._read_root(connection)[0])
        assert policy.identities
        repaired = self._set_acls(connection, policy, list(self._exclusive_parents(connection)))
        for paths in list_levels(connection, self._address.root):
            repaired += self._set_acls(connection, policy, paths)
        return repaired

    def _read_root(self, connection: Connection) -> tuple[Policy, bool]:
        """Returns the policy, and whether the root holds no cluster yet."""
        get = partial(connection.kazoo.get_async, self._address.root)
        _, reply = connection.exchange([connection.sync, get])
        if not reply:
            return OPEN_POLICY, True
        identities = Identities.from_root(reply[0])
        return Policy(identities, reply[1].version), not (identities or reply[1].numChildren)

    def _claim_root(self, connection: Connection, found: Policy) -> Policy:
        root, wanted = self._address.root, Identities.from_passwords(self._security)
        if found.identities != wanted:
            self._check_worker_password(connection, found.identities)
            self._make_parents(connection, wanted.acl())
            self._test_password(connection, wanted, root if found.version is not None else None)
            if found.version is None:
                self._create(connection, root, wanted.acl(), layout.encode(wanted))
            else:
                data = layout.encode(wanted)
                connection.exchange(
                    [partial(connection.kazoo.set_async, root, data, found.version)]
                )
        policy = self._read_root(connection)[0]
        if not policy.identities:  # An agent with no password has just made the root.
            return self._claim_root(connection, policy)
        self._set_acls(connection, policy, [root])
        # Workers write in these folders, but may not create them.
        for folder in records.folders_where(lambda kind: kind.writer == "worker"):
            self._create(connection, self._address.path(folder), policy.acl(folder))
        return policy

    def _check_worker_password(self, connection: Connection, current: Identities | None) -> None:
        """One scheduler's mistyped file must not lock every worker out."""
        if (
            current
            and current.matches("scheduler", self._security.scheduler_passwords)
            and not current.matches("worker", self._security.worker_passwords)
        ):
            problem = "this scheduler's worker password is not the cluster's, which stays in force"
            fix = (
                "copy it from another scheduler; to change it, keep the old one on the second line"
            )
            raise connection.report(StoreDenied(problem, fix))

    def _test_password(self, connection: Connection, wanted: Identities, root: str | None) -> None:
        """Tries the ACL first, since a server that hashes passwords another way locks us out."""
        path = posixpath.join(root or posixpath.dirname(self._address.root), "serviced-sched-trial")
        multi = connection.kazoo.transaction()
        multi.create(path, acl=wanted.acl())
        multi.set_data(path, b"")
        multi.check(path, 0)  # This always fails, which undoes the other two.
        ((_, write, _),) = connection.exchange([multi.commit_async])
        if isinstance(write, NoAuthError):
            problem = "ZooKeeper does not recognise the scheduler password in an ACL made from it"
            fix = "leave its DigestAuthenticationProvider enabled, with digestAlg at SHA1"
            raise connection.report(StoreDenied(problem, fix))

    def _make_parents(self, connection: Connection, acl: list[ACL]) -> None:
        missing = []
        for parent in reversed(self._address.parents):
            exists = partial(connection.kazoo.exists_async, parent)
            if connection.exchange([exists], may_be_denied=True)[0]:
                break
            missing.append(parent)
        for parent in reversed(missing):
            self._create(connection, parent, acl)

    def _create(self, connection: Connection, path: str, acl: list[ACL], data: bytes = b"") -> None:
        """Creates the znode unless it exists.

        It asks first, because ZooKeeper refuses a client without permission even if it exists.
        """
        if connection.exchange([partial(connection.kazoo.exists_async, path)])[0]:
            return
        multi = (
            connection.kazoo.transaction()
        )  # A transaction returns its errors instead of raising.
        multi.create(path, data, acl)
        ((result,),) = connection.exchange([multi.commit_async])
        if isinstance(result, NoAuthError):
            raise connection.denial("create znodes", posixpath.dirname(path))
        if isinstance(result, Exception) and not isinstance(result, NodeExistsError):
            raise connection.request_error(result)

    def _exclusive_parents(self, connection: Connection) -> Iterator[str]:
        """Yields the root's parents that hold only this cluster, and have nobody else's ACL."""
        for parent in reversed(self._address.parents):
            ask = partial(connection.kazoo.get_acls_async, parent)
            (reply,) = connection.exchange([ask], may_be_denied=True)
            if reply is DENIED or not reply or reply[1].numChildren != 1:
                return
            users = [entry.id.id.partition(":")[0] for entry in reply[0]]
            if reply[0] != OPEN and users != ["scheduler", "worker"]:
                return
            yield parent

    def _set_acls(self, connection: Connection, policy: Policy, paths: Sequence[str]) -> int:
        """Returns how many ACLs it changed. It leaves those that deny schedulers to `doctor`."""
        changes = [
            partial(connection.kazoo.set_acls_async, path, wanted)
            for path, acl in read_acls(connection, paths).items()
            if acl is not None and acl != (wanted := policy.acl(self._address.key_or_folder(path)))
        ]
        replies = connection.exchange(changes, may_be_denied=True)
        return sum(reply is not None and reply is not DENIED for reply in replies)


def list_levels(connection: Connection, root: str) -> Iterator[list[str]]:
    """Yields the root, then its folders, then their records. It lists each level only on demand."""
    paths = [root]
    for _ in ("folders", "records"):
        yield paths
        requests = (partial(connection.kazoo.get_children_async, path) for path in paths)
        listings = connection.exchange(requests, may_be_denied=True)
        paths = [
            f"{path}/{name}"
            for path, names in zip(paths, listings, strict=True)
            if names and names is not DENIED
            for name in names
        ]
    yield paths


def read_acls(connection: Connection, paths: Sequence[str]) -> dict[str, list[ACL] | None]:
    """Returns the ACL of each path that exists, or None if that ACL may not be read."""
    requests = (partial(connection.kazoo.get_acls_async, path) for path in paths)
    replies = connection.exchange(requests, may_be_denied=True)
    return {
        path: None if reply is DENIED else reply[0]
        for path, reply in zip(paths, replies, strict=True)
        if reply
    }
