"""`join`: gets this host its identity with a join token. Each step can be repeated."""

import os
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from serviced_sched.agent.ensemble.managed import ManagedZooKeeper
from serviced_sched.agent.identity.join import join_cluster
from serviced_sched.agent.identity.schedulers import fetch_cas
from serviced_sched.cli.launch.addresses import address_towards
from serviced_sched.cli.launch.flags import AgentFlags
from serviced_sched.cli.launch.joined import (
    ENSEMBLE_SETTINGS,
    forget_external_access,
    save_external_access,
)
from serviced_sched.cli.launch.process import silence_store_log
from serviced_sched.cli.output import print_line, print_message
from serviced_sched.cli.setup import units
from serviced_sched.cli.setup.host import HostSetup
from serviced_sched.cli.setup.options import SetupOptions
from serviced_sched.client.config import read_text
from serviced_sched.model.errors import BadInput, NameHeld, Unreachable
from serviced_sched.model.joining import JoinAnswer
from serviced_sched.model.limits import SMALL_FILE_SIZE
from serviced_sched.security.certificates import cas_by_id
from serviced_sched.security.join_token import Invitation, parse_join_token, pin_of
from serviced_sched.security.keyring import Keyring
from serviced_sched.security.private_files import write_private

_VARIABLE = "SERVICED_SCHED_JOIN_TOKEN"
_PATIENCE = 30.0
_RETRY_INTERVAL = 0.5


def read_join_token(argument: str | None, file: Path | None) -> str:
    if argument is not None and file:
        raise BadInput("give the token once: as TOKEN, or with --join-token-file")
    if argument == "-" or str(file) == "-":
        return _read_standard_input()
    if file:
        return read_text(file)
    if (text := os.environ.get(_VARIABLE) if argument is None else argument) is not None:
        return text
    raise BadInput(
        "give the token that `serviced-sched join-token` prints on a scheduler: as TOKEN, with "
        "--join-token-file, or on standard input with `join -`"
    )


def _read_standard_input() -> str:
    if sys.stdin.isatty():
        print_message("note", "paste the token, and end with Ctrl-D on a line of its own")
    data = sys.stdin.buffer.read(SMALL_FILE_SIZE.most + 1)
    SMALL_FILE_SIZE.check(len(data), "standard input")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise BadInput("standard input: is not UTF-8 text; save the token as UTF-8") from None


def run_join(text: str, flags: AgentFlags, options: SetupOptions) -> None:
    token = parse_join_token(text)
    host = HostSetup(flags, options)
    if token.role == "worker":
        host.sources.drop(ENSEMBLE_SETTINGS)  # A host that moves to an identity still has them.
    has_joined = _has_joined_with(host, token)
    needs_zookeeper = token.role == "scheduler" and token.manages_zookeeper
    host.check(
        token.role, partial(address_towards, token.schedulers), needs_zookeeper=needs_zookeeper
    )
    silence_store_log()
    is_repeat = has_joined and (not needs_zookeeper or _has_same_member(host))
    if options.dry_run:
        if not (is_repeat or any(_is_up(url, token) for url in token.schedulers)):
            raise Unreachable(f"no scheduler of the token answers at {', '.join(token.schedulers)}")
        verb = "stay" if is_repeat else "ask to join as"
        host.describe_dry_run(f"{verb} a {token.role} of the cluster at {token.schedulers[0]}")
        return
    if is_repeat:
        host.update_addresses()
    else:
        pool = host.settings.pool if "pool" in host.sources else ""
        prepare = partial(_prepare_store, host, _identity_id(host))
        arguments = text, host.folder, host.name, host.addresses, host.urls, pool
        _join_with_retries(token, partial(join_cluster, *arguments, before_finish=prepare))
        write_private(_used_token_file(host), token.id)
    host.start(lambda: print_line(f"{host.name} is ready, as a {token.role}"))


def _join_with_retries(token: Invitation, attempt: Callable[[], object]) -> None:
    """Repeats the attempt while its failure may be temporary.

    A scheduler is up but has no store while ZooKeeper restarts. An agent that was killed holds
    its name until its session ends.
    """
    deadline, has_said_why = time.monotonic() + _PATIENCE, False
    while True:
        try:
            attempt()
            return
        except NameHeld:
            if time.monotonic() > deadline:
                raise
            if not has_said_why:
                print_message("note", "waiting for the earlier agent of this name to time out")
            has_said_why = True
        except Unreachable:
            is_late = time.monotonic() > deadline
            if is_late or not any(_is_up(url, token) for url in token.schedulers):
                raise
        time.sleep(_RETRY_INTERVAL)


def _is_up(url: str, token: Invitation) -> bool:
    with suppress(Unreachable):
        return any(pin_of(ca) in token.pins for ca in cas_by_id(fetch_cas(url, None)))
    return False


def _has_joined_with(host: HostSetup, token: Invitation) -> bool:
    """A supervisor repeats the same command at each start.

    That must work after the token has expired, and must not bring back a host that was removed.
    """
    with suppress(BadInput):
        is_same = host.before is not None and read_text(_used_token_file(host)) == token.id
        return is_same and time.time() < host.folder.holder().expires
    return False


def _used_token_file(host: HostSetup) -> Path:
    return host.folder.path / "joined-with"


def _identity_id(host: HostSetup) -> str:
    with suppress(BadInput):
        return host.folder.holder().identity if host.before else ""
    return ""


def _has_same_member(host: HostSetup) -> bool:
    member, wanted = host.saved_member(), (host.settings.address, host.zookeeper_port)
    return member is not None and (member.own.address, member.own.port) == wanted


def _prepare_store(host: HostSetup, former_identity: str, answer: JoinAnswer) -> None:
    """Sets up the host's way to the store, and ends any way that it had before."""
    access = answer.zookeeper
    zookeeper = ManagedZooKeeper(host.folder, Keyring(answer.secret_keys, host.name))
    forget_external_access(host.folder)
    if access and access.authority:
        member = host.saved_member()
        is_same_host = _identity_id(host) == former_identity != ""
        if not (is_same_host and member and not member.ending and _has_same_member(host)):
            address, port = host.settings.address, host.zookeeper_port
            zookeeper.join(access, address, port, host.zookeeper_home, host.unit)
        return
    if host.saved_member():
        zookeeper.leave()
        if host.unit:
            units.remove(host.unit)
        shutil.rmtree(zookeeper.path)  # It holds every record, and the schedulers have the latest.
    if access:
        save_external_access(host.folder, access)
