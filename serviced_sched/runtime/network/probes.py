"""Sends the probes that test a path between hosts, and has the kernel record those that arrive."""

import errno
import secrets
import socket
import struct
import time
from collections.abc import Sequence
from contextlib import suppress

from serviced_sched.model.network_paths import PROBE_MAGIC, Arrivals, ProbeBatch, probes_for
from serviced_sched.model.network_view import NetworkSettings
from serviced_sched.runtime.network.nftables import TABLE
from serviced_sched.runtime.network.tools import run_json, run_tool

# The probes have their own table, because the kernel fills its sets, and hosts may use IPv6.
_TABLE = "inet", f"{TABLE}-probes"
_NAME = " ".join(_TABLE)
# Each set, with the hook at which it is filled: before any firewall, and after all of them.
_STAGES = {"reached": "prerouting priority -500", "admitted": "input priority 100000"}
_ROUNDS, _PAUSE = 3, 0.05  # one lost datagram must not fail the test
# Linux's values, which Python does not name. The first mode sets "don't fragment", and ignores
# what the kernel has learnt about the path.
_MTU_DISCOVER = {
    socket.AF_INET: (socket.IPPROTO_IP, 10),
    socket.AF_INET6: (socket.IPPROTO_IPV6, 23),
}
_WHOLE, _MAY_FRAGMENT = 3, 0


class ProbeRecorder:
    def __init__(self, settings: NetworkSettings) -> None:
        self._ports = f"{{ {settings.port}, {settings.vxlan_port} }}"
        self._key = secrets.randbits(32)  # so that strangers cannot fill the sets

    def arrivals(self) -> Arrivals:
        """Returns the probes that have arrived since the first call. Raises RuntimeFailure."""
        is_probe = f"udp dport {self._ports} @th,64,32 {PROBE_MAGIC} @th,96,32 {self._key}"
        script = [f"add table {_NAME}"]
        for name, hook in _STAGES.items():
            script += (
                f"add set {_NAME} {name} "
                "{ typeof @th,128,32; size 65535; flags dynamic, timeout; timeout 2m; }",
                f"add chain {_NAME} note-{name} {{ type filter hook {hook}; }}",
                f"flush chain {_NAME} note-{name}",
                f"add rule {_NAME} note-{name} {is_probe} add @{name} {{ @th,128,32 }}",
            )
        run_tool("nft", "-f", "-", script="\n".join(script))
        return Arrivals(self._key, *map(_ids_in, _STAGES))


def remove_recorder() -> None:
    run_tool("nft", "-f", "-", script=f"add table {_NAME}\ndelete table {_NAME}")


def send_probes(batches: Sequence[ProbeBatch], mtu: int, own_address: str) -> list[str]:
    """Returns for each batch why it could not be sent, or "". Sending needs no privilege."""
    problems = [""] * len(batches)
    for _ in range(_ROUNDS):
        for number, batch in enumerate(batches):
            try:
                _send(batch, mtu, own_address)
            except OSError as error:
                problems[number] = error.strerror or str(error)
        time.sleep(_PAUSE)
    return problems


def _send(batch: ProbeBatch, mtu: int, own_address: str) -> None:
    family = socket.AF_INET6 if ":" in batch.address else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as sender:
        if batch.kind == "vxlan":  # send from the same address as the tunnel, if the host has it
            with suppress(OSError):
                sender.bind((own_address, 0))
        for id, probe in enumerate(probes_for(mtu), batch.first_id):
            mode = _MAY_FRAGMENT if probe.may_fragment else _WHOLE
            sender.setsockopt(*_MTU_DISCOVER[family], mode)
            head = struct.pack("!III", PROBE_MAGIC, batch.key, id)
            try:
                sender.sendto(
                    head.ljust(probe.length(batch.kind), b"\0"), (batch.address, batch.port)
                )
            except OSError as error:
                # A probe that is too large for this host's own link counts as lost.
                if error.errno not in (errno.EMSGSIZE, errno.ENOBUFS):
                    raise


def _ids_in(name: str) -> tuple[int, ...]:
    entries = run_json("nft", "list", "set", *_TABLE, name)["nftables"]
    elements = (each for entry in entries for each in entry.get("set", {}).get("elem", ()))
    return tuple(each["elem"]["val"] for each in elements)
