"""Deletes the kernel's records of UDP flows that lead to an instance which no longer serves.

The kernel translates a flow's address only once. A TCP connection ends with its instance, but a UDP
client that keeps sending would keep its flow, and so the old instance's address, for ever.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress

from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.runtime.network.routing import Targets
from serviced_sched.runtime.network.tools import run_tool

_FLOW = re.compile(r"src=\S+ dst=(\S+) sport=\d+ dport=(\d+) .*?src=(\S+) ")


def stale_flows(
    listed: str, targets: Targets, own_addresses: Collection[str], ports: Collection[int]
) -> Iterator[tuple[str, str, str]]:
    """Yields each stale flow's destination, port and actual target.

    `ports` are UDP ingress ports.
    """
    for destination, port, target in sorted(set(_FLOW.findall(listed))):
        if destination in targets.services:
            wanted = targets.services[destination]
        elif destination in own_addresses and int(port) in ports:
            instances = targets.ingress.get((int(port), "udp"), [])
            wanted = [address for address, _ in instances] or [destination]
        else:
            continue
        if target not in wanted:
            yield destination, port, target


def needs_cleaning(old: Targets, new: Targets) -> bool:
    has_left = any(
        not set(instances) <= set(new.services.get(address, instances))
        for address, instances in old.services.items()
    )
    ports = {key for key in (*old.ingress, *new.ingress) if key[1] == "udp"}
    return has_left or any(old.ingress.get(key) != new.ingress.get(key) for key in ports)


def delete_stale_flows(old: Targets, new: Targets, own_addresses: Collection[str]) -> None:
    ports = {port for port, protocol in (*old.ingress, *new.ingress) if protocol == "udp"}
    listed = run_tool("conntrack", "-L", "-f", "ipv4", "-p", "udp")
    for destination, port, target in stale_flows(listed, new, own_addresses, ports):
        flow = "--orig-dst", destination, "--orig-port-dst", port, "--reply-src", target
        with suppress(RuntimeFailure):  # it has ended by itself
            run_tool("conntrack", "-D", "-p", "udp", *flow)
