"""Contexts: the clusters that a user has logged in to, and which of them is current."""

import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from serviced_sched.client.config import (
    find_running_up,
    local_cluster_file,
    read_text,
    server_urls,
    xdg_folder,
)
from serviced_sched.model.errors import BadInput, NotFound, did_you_mean, parsed_field
from serviced_sched.model.names import check_host_name, valid_name
from serviced_sched.model.value import Value
from serviced_sched.security.identity_folder import IdentityFolder
from serviced_sched.security.private_files import write_private

UP = "up"  # This name always stands for the running `up`.


class Login(Value, frozen=True, tag="login", tag_field="kind"):
    """The context that `login` stores."""

    servers: tuple[str, ...]  # the URLs that the user gave, such as a port-forward's
    token: str
    ca: str = ""  # PEM; empty for the system's CAs
    schedulers: tuple[str, ...] = ()  # the URLs that the cluster gave

    @property
    def urls(self) -> tuple[str, ...]:
        """An address that was added to the file by hand may have no scheme or port."""
        urls = (server_urls([each], "https")[0] for each in (*self.servers, *self.schedulers))
        return tuple(dict.fromkeys(urls))

    def updated(self, ca: str, schedulers: Sequence[str]) -> "Login":
        """Returns the context with what the cluster now says about itself.

        An address that the user gave is dropped only if it was a scheduler's, and no longer is.
        """
        gone = set(self.schedulers) - set(schedulers)
        servers = tuple(server for server in self.servers if server not in gone)
        return Login(servers, self.token, ca, tuple(schedulers)) if schedulers else self


class HostContext(Value, frozen=True, tag="host", tag_field="kind"):
    """The context of a host that has joined. Its agent keeps the identity folder current."""

    data_dir: str
    host: str
    local_url: str = ""  # a scheduler's own API

    @property
    def folder(self) -> IdentityFolder:
        return IdentityFolder(Path(self.data_dir), self.host)


Context = Login | HostContext


class Contexts(msgspec.Struct, omit_defaults=True):
    """The content of the contexts' file."""

    current: str = ""
    # The `up` that ran when `current` was chosen. One that starts later was no part
    # of that choice.
    chosen_over: str = ""
    contexts: dict[str, Context] = {}

    def get(self, name: str) -> Context:
        if name not in self.contexts:
            hint = did_you_mean(name, self.contexts) or (
                "; `serviced-sched context list` shows them, and `login` adds one"
            )
            raise NotFound(f"there is no context named {name!r}{hint}")
        return self.contexts[name]

    def use(self, name: str) -> None:
        if name != UP:
            self.get(name)
        self.current, self.chosen_over = name, running_up_id()

    def remove(self, name: str) -> None:
        """No other context becomes current, because it would get commands meant for this one."""
        self.get(name)
        del self.contexts[name]
        if self.current == name or not self.contexts:
            self.current = self.chosen_over = ""


def running_up_id() -> str:
    """Returns a text that differs for each start of `up`. It is empty if none is running."""
    with suppress(OSError):
        return str(local_cluster_file().stat().st_mtime_ns) if find_running_up() else ""
    return ""


def contexts_file() -> Path:
    return xdg_folder("XDG_CONFIG_HOME") / "contexts.json"


def load_contexts() -> Contexts:
    try:
        path = contexts_file()
        path.parent.stat()
    except (OSError, RuntimeError):  # A service's user may have no home, or another user's.
        return Contexts()
    try:
        return msgspec.json.decode(read_text(path), type=Contexts)
    except BadInput as error:
        if isinstance(error.__context__, FileNotFoundError | NotADirectoryError):
            return Contexts()
        raise
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadInput(f"{path}: is damaged ({error}); delete it, and log in again") from None


@contextmanager
def edit_contexts(*, dry_run: bool = False) -> Iterator[Contexts]:
    """Yields the contexts, and stores them afterwards. Other commands wait for their turn."""
    if dry_run:
        yield load_contexts()
        return
    path = contexts_file()
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(path.parent, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield (saved := load_contexts())
            write_private(path, msgspec.json.format(msgspec.json.encode(saved)) + b"\n")
        finally:
            os.close(lock)
    except OSError as error:
        raise BadInput(
            f"{path}: cannot be written: {error.strerror}; set XDG_CONFIG_HOME to a folder of yours"
        ) from None


def check_context_name(name: str) -> str:
    if name == UP:
        raise BadInput(f"context: {UP!r} always means the running `up`; choose another name")
    return parsed_field("context", check_host_name, name)


def save_context(
    name: str, servers: Sequence[str], ca_pem: str, token: str, schedulers: Sequence[str] = ()
) -> None:
    """Stores a context, in place of any of that name, and makes it current."""
    check_context_name(name)
    with edit_contexts() as saved:
        saved.contexts[name] = Login(tuple(servers), token, ca_pem, tuple(schedulers))
        saved.use(name)


def update_context(name: str, old: Login, new: Login) -> None:
    """Stores what a client has learned, unless the user has logged in or out meanwhile."""
    with suppress(BadInput), edit_contexts() as saved:  # A read-only file must still be usable.
        if saved.contexts.get(name) == old:
            saved.contexts[name] = new


def save_host_context(data_dir: Path, host: str, local_url: str = "") -> str:
    """Stores the context of a host that has joined, and returns its name.

    Only a scheduler has a `local_url`. A worker has no token, so its context becomes current only
    if no other is.
    """
    name = valid_name(f"host-{host}", dots=True)
    with edit_contexts() as saved:
        saved.contexts[name] = HostContext(str(data_dir.absolute()), host, local_url)
        if local_url or not saved.current:
            saved.use(name)
    return name


def remove_host_context(data_dir: Path, host: str) -> None:
    """Forgets the context of a host that has left, if this user has one."""
    folder = IdentityFolder(data_dir.absolute(), host).path
    for name, context in load_contexts().contexts.items():
        if isinstance(context, HostContext) and context.folder.path == folder:
            with edit_contexts() as saved:
                saved.remove(name)
