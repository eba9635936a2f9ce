"""Runs an agent until it is stopped, for `agent`, and for `bootstrap` and `join --foreground`."""

import logging
import socket
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NoReturn

from serviced_sched.agent.agent import Agent
from serviced_sched.agent.config import AgentConfig
from serviced_sched.agent.ensemble.keeper import EnsembleKeeper
from serviced_sched.agent.ensemble.managed import ManagedZooKeeper
from serviced_sched.api.server import ApiServer
from serviced_sched.cli.launch import startup
from serviced_sched.cli.launch.config import (
    SettingSources,
    open_listener,
    read_agent_config,
    read_ensemble,
    read_logging,
    read_zookeeper_security,
    uses_own_ensemble,
)
from serviced_sched.cli.launch.exposure import check_agent_exposure
from serviced_sched.cli.launch.joined import (
    external_access,
    follow_address,
    remember_settings,
    use_identity,
)
from serviced_sched.cli.launch.network_config import read_network
from serviced_sched.cli.launch.process import (
    exit_now,
    start_logging,
    tune_interpreter,
    warm_up,
    watch_stop_signals,
)
from serviced_sched.cli.launch.stores import (
    check_member_address,
    find_managed_zookeeper,
    listens_everywhere,
    open_store,
)
from serviced_sched.model.units import format_list
from serviced_sched.store.zookeeper.store import ZooKeeperStore

log = logging.getLogger(__name__)

_CHECK_INTERVAL = 0.1


def run_agent(
    sources: SettingSources,
    listener: socket.socket | None = None,
    when_ready: Callable[[], object] | None = None,
) -> NoReturn:
    stopping = watch_stop_signals()
    use_identity(sources)
    exposure = check_agent_exposure(sources)
    listener = listener or open_listener(sources)
    managed = find_managed_zookeeper(sources)
    settings = _read_settings(sources, listener, managed)

    start_logging(*read_logging(sources))
    if exposure:
        log.warning("%s", exposure)
    if unused := sources.unused:
        names = format_list([name.replace("_", "-") for name in unused], len(unused))
        log.warning("this host has its own identity, and no longer uses %s; remove them", names)
    if managed:
        check_member_address(managed.folder, settings.address)
        managed.update(listens_everywhere=listens_everywhere(sources, settings.address))
        managed.ensure_running()
    store, store_name = open_store(sources, settings.session_timeout)
    member = Agent(settings, store, store_name)
    follow_address(settings)
    remember_settings(sources)
    keeper = EnsembleKeeper(managed, member) if managed else None
    member.zookeeper_access = managed.access if managed else partial(external_access, sources)
    server = ApiServer(member, listener)
    startup.leave_unused_network(settings)
    startup.start_dns(member, sources)
    if isinstance(store, ZooKeeperStore) and not managed:
        startup.secure_zookeeper(store, read_zookeeper_security(sources), stopping)
    if "scheduler" in settings.roles:
        warm_up()
    tune_interpreter()
    member.start()
    if keeper:
        keeper.start()
    server.start()
    log.info("%s (%s) serves the API at %s", settings.name, ", ".join(settings.roles), settings.url)
    refusal = None
    while not refusal and not stopping.wait(_CHECK_INTERVAL):
        refusal = member.refusal or (keeper.refusal if keeper else None)
        if when_ready and member.is_ready:
            when_ready()
            when_ready = None
    server.stop()
    if keeper:
        member.stop_leading()
        keeper.stop()
    member.stop()
    server.wait_for_commands()
    if refusal:
        log.error("%s", refusal)
        exit_now(2)
    log.info("stopped; %sany instances keep running", "ZooKeeper and " if managed else "")
    exit_now(0)


def _read_settings(
    sources: SettingSources, listener: socket.socket, managed: ManagedZooKeeper | None
) -> AgentConfig:
    settings = read_agent_config(sources, listener)
    if not (network := read_network(sources, settings)):
        return settings
    ports = [listener.getsockname()[1], *(managed.ports if managed else ())]
    ensemble = read_ensemble(sources)[0] if uses_own_ensemble(sources.identity) else ""
    return replace(settings, network=startup.with_control_ports(network, ports, ensemble))
