"""Several agents in one process, on the embedded store."""

import json
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import typer

from serviced_sched.agent.agent import Agent
from serviced_sched.agent.settings import Settings
from serviced_sched.api.server import ApiServer
from serviced_sched.cli.definitions import write_privately
from serviced_sched.cli.options import read_text
from serviced_sched.cli.serving import listen_on, specific_host, url_of
from serviced_sched.client.locating import Target, checked_token, local_cluster_file
from serviced_sched.model.errors import BadInput, Unreachable
from serviced_sched.model.task import RuntimeName
from serviced_sched.runtime.docker import DockerRuntime
from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.store.interface import Store
from serviced_sched.store.mirror import Mirror
from serviced_sched.store.sqlite import SqliteDatabase

_LOOPBACK = "127.0.0.1"
_START_TIMEOUT = 120.0
_START_POLL_INTERVAL = 0.02


@contextmanager
def local_cluster(
    folder: Path,
    hosts: int,
    listen: str,
    *,
    cpu: int | None,
    memory: int | None,
    needs_docker: bool,
) -> Iterator[Target]:
    """Ready on entry. On exit every instance is stopped, and the state is kept."""
    _make_private_folder(folder)
    with ExitStack() as stack:
        database = stack.enter_context(closing(SqliteDatabase(folder / "store.sqlite")))
        token = _token(folder / "token")
        with closing(database.connect()) as store:
            docker = needs_docker or _has_images(store) or _docker_answers()
        runtimes: tuple[RuntimeName, ...] = ("docker", "process") if docker else ("process",)
        agents: list[Agent] = []
        stack.callback(_stop, agents)
        for number in range(1, hosts + 1):
            listener = listen_on(listen if number == 1 else f"{_LOOPBACK}:0")
            settings = Settings(
                name=f"host-{number}",
                data_dir=folder,
                roles=("scheduler", "worker") if number == 1 else ("worker",),
                token=token,
                url=url_of(specific_host(listener) or _LOOPBACK, listener.getsockname()[1]),
                address=_LOOPBACK,
                publish_address=_LOOPBACK,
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
        yield target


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
    path, data = local_cluster_file(), json.dumps(target._asdict()).encode()
    _make_private_folder(path.parent)
    write_privately(path, data)
    try:
        yield
    finally:
        with suppress(OSError):
            if path.read_bytes() == data:  # else a later `up` has taken over
                path.unlink()


def _token(path: Path) -> str:
    if given := os.environ.get("SERVICED_SCHED_TOKEN"):
        return checked_token(given)
    if not path.exists():
        write_privately(path, secrets.token_hex(24).encode())
    return checked_token(read_text(path))


def _make_private_folder(path: Path) -> None:
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"{path}: cannot be made a folder: {error.strerror}") from None


def _has_images(store: Store) -> bool:
    services = Mirror(store, time.time, lambda: None).fresh_snapshot().services
    return any(service.task.image for service in services.values())


def _docker_answers() -> bool:
    """Without Docker, and with no need of it, the hosts should not show as degraded."""
    try:
        DockerRuntime("none", "none", _LOOPBACK).observe()
    except RuntimeFailure:
        return False
    return True
