"""An agent's DNS: whether it answers, where, and whom it asks about other names."""

from ipaddress import ip_address

from serviced_sched.agent.agent import Agent
from serviced_sched.agent.names.lookups import Lookups
from serviced_sched.agent.names.server import NameServer
from serviced_sched.agent.names.transport import PORT, Address, Sockets, bind, system_resolvers
from serviced_sched.cli.launching.agent_settings import Sources
from serviced_sched.cli.launching.serving import split_address
from serviced_sched.formats.native.values import parse_flag
from serviced_sched.store.attendance import steady_time


def answer_dns(agent: Agent, sources: Sources) -> None:
    """It answers until the process ends."""
    upstream = upstream_of(sources)
    for_containers = (
        sources.one("dns", parse_flag) is not False and "worker" in agent.settings.roles
    )
    outside = sources.one("dns_listen", _bound)
    if not (for_containers or outside):
        return
    lookups = Lookups(agent.store, lambda: agent.membership.joined, steady_time)
    server = NameServer(lookups, upstream)
    if outside:
        server.listen(outside)
    if for_containers:
        agent.names = server
    if agent.network:  # its daemon passes on the questions about published ports
        sockets = bind("127.0.0.1", 0)
        agent.network.agent_dns_port = sockets.streams.getsockname()[1]
        NameServer(lookups, ()).listen(sockets)


def upstream_of(sources: Sources) -> list[Address]:
    return sources.each("dns_upstream", _address) or system_resolvers()[0]


def _address(text: str) -> Address:
    host, port = split_address(text)
    return str(ip_address(host)), port or PORT


def _bound(text: str) -> Sockets:
    try:
        return bind(*_address(text))
    except OSError as error:
        raise ValueError(f"cannot listen on {text}: {error.strerror}") from None
