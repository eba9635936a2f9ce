"""Several agents in one process, on the embedded store."""

import json
import os
import re
import secrets
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import typer

from serviced_sched.agent.agent import Agent
from serviced_sched.agent.config import ANY_CLUSTER, AgentConfig
from serviced_sched.api.server import ApiServer
from serviced_sched.cli import secret_sources
from serviced_sched.cli.commands.definitions import DefinitionFiles
from serviced_sched.cli.direct_store import check_usable, make_private_folder, open_database
from serviced_sched.cli.files import write_privately
from serviced_sched.cli.launch.config import read_keys
from serviced_sched.cli.launch.process import listen_on, specific_host, url_of
from serviced_sched.cli.options import parsed
from serviced_sched.cli.output import tell, warn_of
from serviced_sched.client.config import (
    Target,
    local_cluster_file,
    read_token,
    running_up,
    token_in_environment,
)
from serviced_sched.model.definitions import Definitions
from serviced_sched.model.errors import BadInput, Unreachable
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.task import RuntimeName
from serviced_sched.operations.builds.lookup import Found, Question, look_up
from serviced_sched.operations.builds.record import has_tag, last_build
from serviced_sched.operations.checks.data_changes import repeated
from serviced_sched.operations.checks.imports import imports_without_effect
from serviced_sched.operations.checks.projects import checked_projects
from serviced_sched.operations.secrets import store as store_secret
from serviced_sched.operations.services import Operations
from serviced_sched.operations.warnings import ports_on_one_machine
from serviced_sched.runtime.docker.image_source import DockerImages
from serviced_sched.runtime.docker.runtime import DockerRuntime
from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.security.keyring import Keyring, new_key
from serviced_sched.store import upgrade
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.sqlite import SqliteDatabase

_LOOPBACK = "127.0.0.1"
_START_TIMEOUT = 120.0
_START_POLL_INTERVAL = 0.02
_RESTORED = "this store was restored, so nothing is placed until `serviced-sched brake release`"


@contextmanager
def local_cluster(
    folder: Path,
    wanted: DefinitionFiles,
    hosts: int | None,
    listen: str,
    *,
    cpu: int | None,
    memory: int | None,
) -> Iterator[tuple[Target, int]]:
    """Ready on entry. On exit every instance is stopped, and the state is kept."""
    with ExitStack() as stack:
        database = stack.enter_context(closing(open_database(folder)))
        token = _token(folder / "token")
        secret_keys = _secret_keys(folder / "secret-key")
        front = parsed("listen", listen_on, listen)
        # Before any agent runs: a bad file then starts nothing, and a changed one nothing old.
        stored = _apply(database, wanted, Keyring(secret_keys, "host-1"))
        # A restored store may hold another cluster's hosts, which none of these stands for.
        own = sum(bool(re.fullmatch(r"host-\d+", name)) for name in stored.hosts)
        hosts = hosts or own or 1
        docker = any(s.task.image for s in stored.services.values()) or _docker_answers()
        runtimes: tuple[RuntimeName, ...] = ("docker", "process") if docker else ("process",)
        if own > hosts:
            tell("warning", _fewer_hosts(own, hosts))
        warn_of(ports_on_one_machine(wanted.definitions.services, hosts))
        if not stored.hosts:  # otherwise applying the files has warned of it
            warn_of(imports_without_effect(wanted.definitions.services, ["this machine"]))
        if stored.restored:
            tell("warning", _RESTORED)
        agents: list[Agent] = []
        stack.callback(_stop, agents)
        for number in range(1, hosts + 1):
            listener = front if number == 1 else listen_on(f"{_LOOPBACK}:0")
            settings = AgentConfig(
                name=f"host-{number}",
                data_dir=folder,
                roles=("scheduler", "worker") if number == 1 else ("worker",),
                token=token,
                secret_keys=secret_keys,
                leaves_cluster=ANY_CLUSTER,  # the store in its folder says which cluster it is
                url=url_of(specific_host(listener) or _LOOPBACK, listener.getsockname()[1]),
                address=_LOOPBACK,
                publish_address=_LOOPBACK,
                machine="up",
                runtimes=runtimes,
                cpu=cpu,
                memory=memory,
            )
            agents.append(Agent(settings, database.connect(), f"SQLite in {folder}"))
            server = ApiServer(agents[-1], listener)
            server.start()
            stack.callback(server.stop)
        # The scheduler comes last, so that it never takes the others for absent.
        _start(agents[1:])
        _start(agents[:1])
        target = Target(agents[0].settings.url, token)
        stack.enter_context(_advertised(target))
        yield target, hosts


def _apply(database: SqliteDatabase, wanted: DefinitionFiles, keyring: Keyring) -> Snapshot:
    with closing(database.connect()) as store, wanted.located():
        check_usable(store)
        cache = StoreCache(store, time.time, lambda: None)
        operations = Operations(store, cache, time.time)
        with cache.current():
            known = set(cache.secrets)
            # This process holds the file, so no older agent can be using it.
            for commit in upgrade.commits(cache, time.time()):
                store.commit(commit)
        # Even files that change nothing would start containers on the other project's data.
        checked_projects(cache.fresh_snapshot(), wanted.definitions)
        values = secret_sources.values(wanted.definitions.secret_sources, known)
        # Nothing runs yet, so a service that the files have renamed need not wait for --prune.
        renamed = repeated(cache.fresh_snapshot(), wanted.definitions.services)
        warn_of(f"{key} is removed, as the files have renamed it" for key in sorted(renamed))
        found = _builds(cache.fresh_snapshot(), wanted.definitions)
        definitions = replace(wanted.definitions, renamed=renamed, builds=found.builds)
        warnings = [*found.warnings, *operations.apply(definitions)["warnings"]]
        for source, value in values.items():
            store_secret(operations, cache, keyring, source.app, source.name, value)
        warn_of(secret_sources.drop_missing_secret_warnings(warnings, definitions, values))
        return cache.fresh_snapshot()


def _builds(stored: Snapshot, definitions: Definitions) -> Found:
    """All the hosts share this machine's Docker."""
    tagged = filter(has_tag, definitions.services)
    questions = [Question(service, last_build(stored, service), ["host-1"]) for service in tagged]
    return look_up(questions, {"host-1": DockerImages()})


def _fewer_hosts(before: int, hosts: int) -> str:
    return (
        f"this cluster had {before} hosts. Those after host-{hosts} are unreachable "
        "now, and keep their instances until their grace ends; another --data-dir starts afresh"
    )


def _start(agents: Sequence[Agent]) -> None:
    for agent in agents:
        agent.start()
    deadline = time.monotonic() + _START_TIMEOUT
    for agent in agents:
        while not agent.is_ready:
            if agent.refusal:
                raise agent.refusal
            if time.monotonic() > deadline:
                raise Unreachable(f"{agent.settings.name} did not start; the log above says why")
            time.sleep(_START_POLL_INTERVAL)


def _stop(agents: Sequence[Agent]) -> None:
    for agent in agents:
        agent.stop_leading()
    with suppress(OSError):  # the terminal may be gone
        typer.echo("Stopping.", err=True)
    with ThreadPoolExecutor(len(agents) or 1) as threads:
        list(threads.map(lambda agent: agent.stop(stop_instances=True), agents))


@contextmanager
def _advertised(target: Target) -> Iterator[None]:
    """Commands go to the latest `up`, and when it ends, to the one before it again."""
    path, earlier = local_cluster_file(), b""
    data = json.dumps(target._asdict() | {"pid": os.getpid()}).encode()
    make_private_folder(path.parent)
    with suppress(OSError):
        earlier = path.read_bytes() if running_up() else b""
    write_privately(path, data)
    try:
        yield
    finally:
        with suppress(OSError, BadInput):
            if path.read_bytes() != data:
                pass  # a later one has taken over
            elif earlier:
                write_privately(path, earlier)
            else:
                path.unlink()


def _token(path: Path) -> str:
    if given := token_in_environment():
        return given
    if not path.exists():
        write_privately(path, secrets.token_hex(24).encode())
    return read_token(path)


def _secret_keys(path: Path) -> tuple[str, ...]:
    if not path.exists():
        write_privately(path, f"{new_key()}\n".encode())
    return read_keys(path)


def _docker_answers() -> bool:
    """Without Docker, and with no need of it, the hosts should not show as degraded."""
    try:
        DockerRuntime("none", "none", _LOOPBACK).observe()
    except RuntimeFailure:
        return False
    return True
