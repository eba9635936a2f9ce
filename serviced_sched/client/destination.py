"""Decides which cluster a client calls, how it verifies the agents, and which token it sends."""

import os
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from serviced_sched.client import config
from serviced_sched.client.config import Servers, find_running_up, server_urls
from serviced_sched.client.contexts import (
    UP,
    Context,
    Contexts,
    HostContext,
    Login,
    load_contexts,
    running_up_id,
    update_context,
)
from serviced_sched.model.errors import BadInput, Denied, Unreachable
from serviced_sched.model.identity import SCHEDULER_NAME, ca_name_prefix
from serviced_sched.security.tls import (
    client_context,
    explain_tls_error,
    is_unknown_issuer,
    is_wrong_name,
    named_context,
    peer_lacks_tls,
)


class Destination(NamedTuple):
    """One cluster's agents, in order of preference, with the CA and the token for them."""

    servers: tuple[str, ...]
    token: str = ""
    ca: Path | str | None = None  # a file, or PEM; None for the system's CAs
    name: str = ""  # of the context that it comes from, if any
    context: Context | None = None
    is_default: bool = False  # true if the user has chosen no cluster in any way
    is_narrowed: bool = False  # true if the user has picked some of the context's addresses

    def tls(self) -> ssl.SSLContext | None:
        """Returns the context that verifies the agents, or None to use the system's CAs.

        A cluster's CA also signs its workers' certificates, which list whatever addresses the
        workers asked for. So with that CA, only the schedulers' own name counts.
        """
        if not self.ca:
            return None
        context = _trust(self.ca)
        if not _has_cluster_ca(context):
            return context
        cas = map(ssl.DER_cert_to_PEM_cert, context.get_ca_certs(binary_form=True))
        return named_context(SCHEDULER_NAME, "".join(cas))

    def explain_tls_error(self, error: ssl.SSLError, host: str) -> tuple[str, str]:
        """Returns why a handshake failed, as words to follow the agent's URL, and the fix."""
        problem, fix = explain_tls_error(error, host, f"--ca-file or {config.CA_VARIABLE}")
        if peer_lacks_tls(error):
            return problem, "write http:// before the address, or give that agent tls-cert-file"
        if is_wrong_name(error) and self.ca and _has_cluster_ca(_trust(self.ca)):
            return "is not a scheduler", "give the address of one"
        if is_unknown_issuer(error) and self._has_own_ca:
            return problem, (
                f"it is not in the cluster of context {self.name}, or that cluster has a new CA; "
                "run `serviced-sched login` again, with --ca-fingerprint or --ca-file"
            )
        return problem, fix

    def explain_denial(self) -> str:
        """Returns words to append to an agent's refusal of the token."""
        context = self.context
        if isinstance(context, Login) and context.token == self.token:
            return f". To give context {self.name} a new token, run `serviced-sched login`"
        if context and not self.token:
            return ". This host is a worker, which has no token; `serviced-sched login` stores one"
        if context and self.token == config.token_in_environment():
            return f". The environment's token was sent, in place of that of context {self.name}"
        return ""

    def updated(self, fetch_directory: Callable[[], bytes]) -> "Destination":
        """Returns the destination with its cluster's present schedulers and CAs.

        `fetch_directory` must use a connection that this destination has verified. Only a cluster's
        own CA proves that a scheduler is answering, so no other context learns anything.
        """
        old = self.context
        if not self._has_own_ca:
            return self
        new: Context
        if isinstance(old, HostContext):
            new, found = old, _open_host_context(self.name, old, self.token)
        elif old and is_cluster_ca(old.ca):
            if (new := old.updated(*read_directory(fetch_directory()))) != old:
                update_context(self.name, old, new)
            found = Destination(new.urls, ca=new.ca)
        else:
            return self
        servers = self.servers if self.is_narrowed else found.servers or self.servers
        return self._replace(servers=servers, ca=found.ca, context=new)

    @property
    def _has_own_ca(self) -> bool:
        """Whether it comes from a context, and no --ca-file has replaced that context's CA."""
        return self.context is not None and not isinstance(self.ca, Path)


class _Directory(msgspec.Struct):
    cas: str
    schedulers: list[str]


def read_directory(answer: bytes) -> tuple[str, tuple[str, ...]]:
    """Returns the CAs and the schedulers' URLs in an answer of /v1/directory."""
    try:
        directory = msgspec.json.decode(answer, type=_Directory)
        if is_cluster_ca(directory.cas):
            urls = (server_urls([each], "https")[0] for each in directory.schedulers)
            return directory.cas, tuple(url for url in urls if url.startswith("https:"))
    except (msgspec.DecodeError, BadInput):
        pass
    raise Unreachable("the agent did not send its cluster's CA; see its log")


def is_cluster_ca(ca_pem: str) -> bool:
    """Returns whether `bootstrap` made this CA, as opposed to a CA of the user's own."""
    return bool(ca_pem) and _has_cluster_ca(_trust(ca_pem))


def find_destination(
    server: Servers | None = None,
    token: str | None = None,
    ca_file: Path | None = None,
    context: str | None = None,
) -> Destination:
    """Tries the arguments, the environment, the current context, `up` and the default address.

    An empty token means that the environment has none that can be used.
    """
    if token is None:
        token = config.token_in_environment()
    elif token:
        token = config.check_token_text(token, "token")
    if server is None and context is None:
        server, context = config.find_named_server(None), _context_in_environment()
    if context is not None:
        found = open_context(load_contexts(), context, token, ca_file)
        return found if server is None else _narrow(found, server) or _refuse_outsider(found)
    if server is not None:
        return _find_named(server, token, ca_file)
    saved = load_contexts()
    if name := _current_name(saved):
        return open_context(saved, name, token, ca_file)
    up = find_running_up()
    found = _find_named(up.server if up else config.DEFAULT_LISTEN, token, ca_file)
    return found._replace(is_default=True)


def is_cluster_named(server: Servers | None, context: str | None) -> bool:
    """Returns whether an argument or a variable says which cluster to call."""
    is_server_named = config.find_named_server(server) is not None
    return is_server_named or context is not None or _context_in_environment() is not None


def is_cluster_chosen(server: Servers | None, context: str | None) -> bool:
    """Returns whether a cluster is named, or is that of the current context."""
    return is_cluster_named(server, context) or load_contexts().current not in ("", UP)


def _context_in_environment() -> str | None:
    return os.environ.get(config.CONTEXT_VARIABLE, "").strip() or None


def _current_name(saved: Contexts) -> str:
    """Refuses to guess between a context and a later `up`, since either guess can do harm."""
    name = saved.current
    if name not in ("", UP) and running_up_id() not in ("", saved.chosen_over):
        raise BadInput(
            f"`up` is running, and the current context is {name}, so this could be for either "
            f"cluster; choose with `serviced-sched context use {UP}` or `serviced-sched context "
            f"use {name}`, or for one command with --context"
        )
    return name


def _find_named(server: Servers, token: str, ca_file: Path | None) -> Destination:
    """Lends the token of `up` or of the user's context, but only to their own addresses."""
    urls = server_urls(server, "https" if ca_file else "http")
    if (up := find_running_up()) and urls == (up.server,):
        return Destination(urls, token or up.token, ca_file)
    try:
        saved = load_contexts()
        name = _context_in_environment() or saved.current
        if name and (found := _narrow(open_context(saved, name, token, ca_file), server)):
            return found
    except (BadInput, Denied, Unreachable):
        pass  # The user named the addresses, so a context that cannot be read must not matter.
    return Destination(urls, token, ca_file)


def _narrow(found: Destination, server: Servers) -> Destination | None:
    """Returns the destination with only these addresses, or None if any is not one of its own."""
    for scheme in ("https", "http"):
        if set(urls := server_urls(server, scheme)) <= set(found.servers):
            return found._replace(servers=urls, is_narrowed=True)
    return None


def _refuse_outsider(found: Destination) -> Destination:
    raise BadInput(
        f"context {found.name} has only the addresses {', '.join(found.servers)}, and its token is "
        f"sent to no other; give either a context (--context, {config.CONTEXT_VARIABLE}) or a "
        f"server (--server, {config.SERVER_VARIABLE})"
    )


def open_context(
    saved: Contexts, name: str, token: str = "", ca_file: Path | None = None
) -> Destination:
    if name == UP:
        if not (up := find_running_up()):
            raise Unreachable(
                f"the context is {UP}, but no `up` is running; start one, or choose another "
                "cluster with `serviced-sched context use NAME`"
            )
        return Destination((up.server,), token or up.token, ca_file, UP)
    context = saved.get(name)
    if isinstance(context, Login):
        token = token or config.check_token_text(context.token, f"context {name}")
        found = Destination(context.urls, token, context.ca, name, context)
    else:
        found = _open_host_context(name, context, token)
    if not found.servers:
        raise BadInput(f"context {name} has no address; run `serviced-sched login ADDR` again")
    return found._replace(ca=ca_file or found.ca)


def _open_host_context(name: str, context: HostContext, token: str) -> Destination:
    folder = context.folder
    try:
        folder.ca_file.stat()
    except PermissionError:
        raise Denied(
            f"context {name} uses this host's identity in {folder.path}, which you may not read; "
            "use sudo, or get a token of your own from `sudo serviced-sched token create`, which "
            "says how to log in"
        ) from None
    except OSError as error:
        raise BadInput(
            f"context {name} uses this host's identity in {folder.path}, which cannot be read: "
            f"{error.strerror}; if the host has left, run `serviced-sched logout {name}`"
        ) from None
    enrolment = folder.enrolment()
    if not token and enrolment.role == "scheduler":
        token = config.read_token(folder.token_file)
    urls = dict.fromkeys(filter(None, (context.local_url, *enrolment.schedulers)))
    return Destination(tuple(urls), token, config.read_text(folder.ca_file), name, context)


def _trust(ca: Path | str) -> ssl.SSLContext:
    if isinstance(ca, Path):
        return client_context(ca)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_verify_locations(cadata=ca)
    except (ssl.SSLError, TypeError):  # The second is for text that is not ASCII.
        raise BadInput(
            "the CA's certificate is damaged; run `serviced-sched login` again"
        ) from None
    return context


def _has_cluster_ca(context: ssl.SSLContext) -> bool:
    subjects = (str(ca["subject"]) for ca in context.get_ca_certs())
    return any(ca_name_prefix("hosts") in subject for subject in subjects)
