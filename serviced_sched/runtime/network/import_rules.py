"""Installs the nftables rules inside the network namespace of a container with `imports`.

The rules redirect the container's connections to localhost on to other services. They vanish with
the namespace, so nothing has to remove them. They also survive a restart of the agent or the
daemon, and a flush of the host's firewall.
"""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from serviced_sched.model.task import Protocol
from serviced_sched.runtime.common import IMPORTS_MARK, IMPORTS_MARK_FILE
from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.runtime.network.tools import find_tool, run_tool

LOCALHOST = "127.0.0.1"
_TABLE = "ip serviced-sched"
_REFUSALS = {"tcp": "reject with tcp reset", "udp": "reject"}
_OWN_NAMESPACE = Path("/proc/thread-self/ns/net")

# Otherwise the kernel sends no packet from 127.0.0.1 out of the container.
_ROUTE_LOOPBACK = "echo 1 > /proc/sys/net/ipv4/conf/all/route_localnet"
# Without ::1, a client that tries only the first address of `localhost` gets 127.0.0.1.
_NO_IPV6 = 'file=/proc/sys/net/ipv6/conf/lo/disable_ipv6; [ ! -e "$file" ] || echo 1 > "$file"'
_MARK = f"echo {IMPORTS_MARK} > {IMPORTS_MARK_FILE}"


class Redirect(NamedTuple):
    address: str  # a loopback address; `LOCALHOST` also matches the container's own address
    protocol: Protocol
    port: int
    destinations: tuple[tuple[str, int], ...]  # if there are none, connections are refused


class ImportRules(NamedTuple):
    address: str  # the container's own
    redirects: tuple[Redirect, ...]
    keeps_ipv6: bool = False


def install_rules(pid: int, rules: ImportRules, earlier: ImportRules | None) -> None:
    """Replaces the rules atomically, and lets the container's command start.

    `earlier` holds the rules that this run of the container has, if they are known. Raises
    RuntimeFailure, or OSError if the process has ended.
    """
    with _open_namespace(pid, rules.address) as inside:
        run_tool("nsenter", inside, _tool_path("nft"), "-f", "-", script=ruleset(rules))
        # A UDP flow keeps its first destination for as long as the container keeps sending.
        changed = set(rules.redirects) ^ set(earlier.redirects if earlier else ())
        for port in sorted({each.port for each in changed if each.protocol == "udp"}):
            flows = "-p", "udp", "--orig-port-dst", str(port)
            with suppress(RuntimeFailure):  # there was no such flow
                run_tool("nsenter", inside, _tool_path("conntrack"), "-D", *flows)
        if not earlier:  # last, since the mark starts the command
            settings = [_ROUTE_LOOPBACK, *([] if rules.keeps_ipv6 else [_NO_IPV6]), _MARK]
            run_tool("nsenter", inside, "sh", "-e", script="\n".join(settings))


def ruleset(rules: ImportRules) -> str:
    forwarded, refused = [], []
    for redirect in rules.redirects:
        is_local = redirect.address == LOCALHOST
        address = f"{{ {LOCALHOST}, {rules.address} }}" if is_local else redirect.address
        match = f"ip daddr {address} {redirect.protocol} dport {redirect.port}"
        if redirect.destinations:
            forwarded.append(f"{match} {_dnat_rule(redirect.destinations)}")
        else:
            refused.append(f"{match} {_REFUSALS[redirect.protocol]}")
    chains = {
        "redirect_imports": ["type nat hook output priority -101", *forwarded],
        "refuse_imports": ["type filter hook output priority 0", *refused],
        "leave_loopback": [
            "type nat hook postrouting priority 99",
            'ip saddr 127.0.0.0/8 oifname != "lo" masquerade',
        ],
        # route_localnet would also let a neighbour reach what listens only on localhost. Replies
        # pass, since this comes before their addresses are translated back.
        "guard_loopback": [
            "type filter hook prerouting priority -300",
            'iifname != "lo" ip daddr 127.0.0.0/8 drop',
            'iifname != "lo" ip saddr 127.0.0.0/8 drop',
        ],
    }
    lines = [f"add table {_TABLE}", f"delete table {_TABLE}", f"table {_TABLE} {{"]
    for name, (hook, *chain) in chains.items():
        lines += [f"chain {name} {{", f"{hook};", *chain, "}"]
    return "\n".join([*lines, "}\n"])


def _dnat_rule(destinations: Sequence[tuple[str, int]]) -> str:
    if len(destinations) == 1:
        return "dnat to {}:{}".format(*destinations[0])
    entries = ", ".join(
        f"{n} : {address} . {port}" for n, (address, port) in enumerate(destinations)
    )
    # The choice is random. A counter would restart at each change, in all importers at once.
    return f"dnat ip addr . port to numgen random mod {len(destinations)} map {{ {entries} }}"


@contextmanager
def _open_namespace(pid: int, address: str) -> Iterator[str]:
    """Yields nsenter's option. The namespace is held open, so a reused process id does no harm."""
    with Path(f"/proc/{pid}/ns/net").open("rb") as namespace:
        option = f"--net=/proc/{os.getpid()}/fd/{namespace.fileno()}"
        is_host_namespace = os.path.samestat(os.fstat(namespace.fileno()), _OWN_NAMESPACE.stat())
        if is_host_namespace or address not in _addresses(option):
            raise RuntimeFailure(
                f"process {pid} does not have the container's address {address}; "
                "the agent must see the same process ids as Docker"
            )
        yield option


def _addresses(inside: str) -> set[str]:
    devices = json.loads(run_tool("nsenter", inside, _tool_path("ip"), "-json", "-4", "address"))
    return {entry.get("local") for device in devices for entry in device.get("addr_info", ())}


def _tool_path(program: str) -> str:
    return find_tool(program) or program
