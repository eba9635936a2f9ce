"""The cluster that `up` runs: several agents in one process, on a SQLite store."""

import json
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import typer

from serviced_sched.agent.agent import Agent
from serviced_sched.agent.config import ANY_CLUSTER, AgentConfig
from serviced_sched.api.server import ApiServer
from serviced_sched.cli import secret_sources
from serviced_sched.cli.commands.definitions import DefinitionFiles
from serviced_sched.cli.direct_store import (
    check_usable,
    database_file,
    make_private_folder,
    open_database,
)
from serviced_sched.cli.files import write_private_file
from serviced_sched.cli.launch.config import read_keys
from serviced_sched.cli.launch.process import listen_on, specific_host, url_of
from serviced_sched.cli.options import parse_option
from serviced_sched.cli.output import print_message, print_warnings
from serviced_sched.client.config import (
    ServerAndToken,
    find_running_up,
    local_cluster_file,
    read_token,
    token_in_environment,
)
from serviced_sched.model.api import ApplyResult
from serviced_sched.model.definitions import Definitions
from serviced_sched.model.errors import BadInput, Unreachable
from serviced_sched.model.secret import SecretSource
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.task import RuntimeName
from serviced_sched.operations.builds.lookup import ImageQuery, look_up_builds
from serviced_sched.operations.builds.record import (
    FoundBuilds,
    last_build,
    services_to_look_up,
    with_found_builds,
    with_named_builds,
)
from serviced_sched.operations.checks.imports import ineffective_import_warnings
from serviced_sched.operations.checks.projects import resolve_projects
from serviced_sched.operations.checks.renames import find_possibly_renamed
from serviced_sched.operations.operation import AgentContext
from serviced_sched.operations.runner import Operations
from serviced_sched.operations.secrets import SetSecretRequest, set_secret
from serviced_sched.operations.services import ApplyRequest, apply
from serviced_sched.operations.warnings import single_machine_port_warnings
from serviced_sched.runtime.docker.images import DockerImages
from serviced_sched.runtime.docker.runtime import DockerRuntime
from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.security.keyring import Keyring, new_key
from serviced_sched.store import upgrade
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.sqlite import SqliteDatabase

_LOOPBACK = "127.0.0.1"
_START_TIMEOUT = 120.0
_START_POLL_INTERVAL = 0.02
_RESTORED_WARNING = (
    "this store was restored, so nothing is placed until `serviced-sched brake release`"
)


@contextmanager
def run_local_cluster(
    folder: Path,
    files: DefinitionFiles,
    hosts: int | None,
    listen: str,
    *,
    cpu: int | None,
    memory: int | None,
) -> Iterator[tuple[ServerAndToken, int]]:
    """Starts the cluster, and yields its address, token and number of hosts once it is ready.

    On exit it stops every instance, and keeps the stored state.
    """
    with ExitStack() as stack:
        database = stack.enter_context(closing(open_database(folder)))
        token = _load_or_create_token(folder / "token")
        secret_keys = _load_or_create_keys(folder / "secret-key")
        first_listener = parse_option("listen", listen_on, listen)
        # The files are applied before any agent runs. A bad file then starts nothing, and a changed
        # file does not start the old version first.
        stored = _apply_files(database, files, Keyring(secret_keys, "host-1"))
        # A restored store may hold another cluster's hosts, which must not be counted here.
        previous_hosts = sum(bool(re.fullmatch(r"host-\d+", name)) for name in stored.hosts)
        hosts = hosts or previous_hosts or 1
        docker = any(s.task.image for s in stored.services.values()) or _docker_answers()
        runtimes: tuple[RuntimeName, ...] = ("docker", "process") if docker else ("process",)
        if previous_hosts > hosts:
            print_message("warning", _fewer_hosts_warning(previous_hosts, hosts))
        print_warnings(single_machine_port_warnings(files.definitions.services, hosts))
        # If there are hosts, applying the files has already given this warning.
        if not stored.hosts:
            print_warnings(
                ineffective_import_warnings(files.definitions.services, ["this machine"])
            )
        if stored.restored:
            print_message("warning", _RESTORED_WARNING)
        agents: list[Agent] = []
        stack.callback(_stop, agents)
        for number in range(1, hosts + 1):
            listener = first_listener if number == 1 else listen_on(f"{_LOOPBACK}:0")
            settings = AgentConfig(
                name=f"host-{number}",
                data_dir=folder,
                roles=("scheduler", "worker") if number == 1 else ("worker",),
                token=token,
                secret_keys=secret_keys,
                # The store in the folder decides which cluster this is.
                leaves_cluster=ANY_CLUSTER,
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
        # The scheduler starts last, so that it never sees the other hosts as absent.
        _start(agents[1:])
        _start(agents[:1])
        agent_access = ServerAndToken(agents[0].config.url, token)
        stack.enter_context(_publish_address(agent_access))
        yield agent_access, hosts


def preview_local_cluster(folder: Path, files: DefinitionFiles) -> ApplyResult:
    """Returns what `up` would change. It works on a copy of the store, which may be upgraded."""
    with tempfile.TemporaryDirectory() as copy:
        for file in folder.glob(f"{database_file(folder).name}*"):
            try:
                shutil.copy(file, copy)
            except OSError as error:
                raise BadInput(f"--data-dir: cannot read {file}: {error.strerror}") from None
        with closing(open_database(Path(copy))) as database, _open(database, files) as local:
            result = local.run_apply(local.definitions, dry_run=True)
    files.deployment.mention_unbuilt()
    return result


def _apply_files(database: SqliteDatabase, files: DefinitionFiles, keyring: Keyring) -> Snapshot:
    with _open(database, files, keyring) as local:
        if files.deployment.builds_images:  # That can take minutes, so any refusal comes first.
            local.run_apply(local.definitions, dry_run=True)
        definitions = with_named_builds(local.definitions, files.deployment.build_here())
        result = local.run_apply(definitions)
        for source, value in local.secrets.items():
            local.operations.run(set_secret, SetSecretRequest(source.app, source.name, value))
        print_warnings(result["warnings"])
        return local.cache.fresh_snapshot()


class _FilesAndStore(NamedTuple):
    """The files that `up` was given, and its store while no agent runs."""

    definitions: Definitions
    secrets: dict[SecretSource, bytes]
    cache: StoreCache
    operations: Operations

    def run_apply(self, definitions: Definitions, *, dry_run: bool = False) -> ApplyResult:
        found = _find_builds(self.cache.fresh_snapshot(), definitions)
        request = ApplyRequest(with_found_builds(definitions, found), dry_run=dry_run)
        result = self.operations.run(apply, request)
        renamed = sorted(definitions.renamed)
        warnings = [
            *(f"{key} is removed, as the files have renamed it" for key in renamed),
            *found.warnings,
            *result["warnings"],
        ]
        result["warnings"] = secret_sources.drop_missing_secret_warnings(
            warnings, definitions, self.secrets
        )
        return result


@contextmanager
def _open(
    database: SqliteDatabase, files: DefinitionFiles, keyring: Keyring | None = None
) -> Iterator[_FilesAndStore]:
    with closing(database.connect()) as store, files.add_file_locations():
        check_usable(store)
        cache = StoreCache(store, time.time, lambda: None)
        operations = Operations(store, cache, time.time, AgentContext(keyring=keyring))
        with cache.current():
            known = set(cache.secrets)
            # This process holds the file, so no older agent can be using it.
            for commit in upgrade.commits(cache, time.time()):
                store.commit(commit)
        # Even files that change nothing would start containers on the other project's data.
        resolve_projects(cache.fresh_snapshot(), files.definitions)
        values = secret_sources.read_values(files.definitions.secret_sources, known)
        # Nothing runs yet, so a service that the files have renamed need not wait for --prune.
        renamed = find_possibly_renamed(cache.fresh_snapshot(), files.definitions.services)
        definitions = with_named_builds(files.definitions, files.deployment.unbuilt or {})
        yield _FilesAndStore(replace(definitions, renamed=renamed), values, cache, operations)


def _find_builds(stored: Snapshot, definitions: Definitions) -> FoundBuilds:
    """Asks one host for the build behind each tag, since all hosts share this machine's Docker."""
    tagged = services_to_look_up(definitions)
    questions = [ImageQuery(service, last_build(stored, service), ["host-1"]) for service in tagged]
    return look_up_builds(questions, {"host-1": DockerImages()})


def _fewer_hosts_warning(before: int, hosts: int) -> str:
    return (
        f"this cluster had {before} hosts. Those after host-{hosts} are unreachable now, "
        "and keep their instances until their grace ends; to start over, use another --data-dir"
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
                raise Unreachable(f"{agent.config.name} did not start; the log above says why")
            time.sleep(_START_POLL_INTERVAL)


def _stop(agents: Sequence[Agent]) -> None:
    for agent in agents:
        agent.stop_leading()
    with suppress(OSError):  # The terminal may be gone.
        typer.echo("Stopping.", err=True)
    with ThreadPoolExecutor(len(agents) or 1) as threads:
        list(threads.map(lambda agent: agent.stop(stop_instances=True), agents))


@contextmanager
def _publish_address(agent_access: ServerAndToken) -> Iterator[None]:
    """Makes other commands use this `up` while it runs, and the previous `up` again afterwards."""
    path, earlier = local_cluster_file(), b""
    data = json.dumps(agent_access._asdict() | {"pid": os.getpid()}).encode()
    make_private_folder(path.parent)
    with suppress(OSError):
        earlier = path.read_bytes() if find_running_up() else b""
    write_private_file(path, data)
    try:
        yield
    finally:
        with suppress(OSError, BadInput):
            if path.read_bytes() != data:
                pass  # A later `up` has replaced the file.
            elif earlier:
                write_private_file(path, earlier)
            else:
                path.unlink()


def _load_or_create_token(path: Path) -> str:
    if token := token_in_environment():
        return token
    if not path.exists():
        write_private_file(path, secrets.token_hex(24).encode())
    return read_token(path)


def _load_or_create_keys(path: Path) -> tuple[str, ...]:
    if not path.exists():
        write_private_file(path, f"{new_key()}\n".encode())
    return read_keys(path)


def _docker_answers() -> bool:
    """Checks for Docker. If it is absent and not needed, the hosts must not show as degraded."""
    try:
        DockerRuntime("none", "none", _LOOPBACK).observe()
    except RuntimeFailure:
        return False
    return True
