"""Sets up the WireGuard device and its peers, in the kernel or in `wireguard-go`."""

import random
import time
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.runtime.network.kernel_state import TUNNEL_DEVICES
from serviced_sched.runtime.network.tools import run_tool

# With this, a peer shakes hands as soon as it is added, and a path through NAT stays open.
_KEEPALIVE_SECONDS = "25"
_PEERS_AT_ONCE = 200  # keeps a command line short
_QUICK_RETRIES = 3
_RETRY_AFTER = 0.7, 1.4


class WireGuardPeer(NamedTuple):
    endpoint: str  # empty if its name does not resolve; then the peer must connect first
    subnets: frozenset[str]


def device_name(key_file: Path) -> str:
    """Returns a name that is unique to the key.

    `wireguard-go` keeps a socket of this name in /run, which network namespaces may share.
    """
    return f"{TUNNEL_DEVICES}w{sha256(key_file.read_bytes()).hexdigest()[:4]}"


class WireGuard:
    def __init__(self, key_file: Path, port: int) -> None:
        self.device = device_name(key_file)
        self._key_file, self._port = key_file, port
        self._has_worked_file = key_file.with_name("tunnel-has-worked")
        self.has_worked = self._has_worked_file.exists()  # with any peer, at any time
        self._endpoints: dict[str, str] = {}  # as last set; WireGuard may have learnt better ones
        self._retries: dict[str, list[float]] = {}  # by key: when to try the handshake again

    @property
    def next_retry(self) -> float | None:
        return min((times[0] for times in self._retries.values()), default=None)

    def create(self) -> None:
        try:
            run_tool("ip", "link", "add", self.device, "type", "wireguard")
        except RuntimeFailure:  # this kernel has no WireGuard
            run_tool("wireguard-go", self.device)

    def configure(self, wanted: Mapping[str, WireGuardPeer]) -> None:
        """Sets the peers to `wanted`, which is by public key."""
        own, *rows = (
            row.split("\t") for row in run_tool("wg", "show", self.device, "dump").splitlines()
        )
        if own[0] != self._key_file.read_text().strip() or own[2] != str(self._port):
            self._set(["private-key", str(self._key_file), "listen-port", str(self._port)])
        if not self.has_worked and any(row[4] != "0" for row in rows):
            self.has_worked = True
            with suppress(OSError):
                self._has_worked_file.touch()
        present = {row[0]: _peer_of(row) for row in rows}
        silent = self._due_for_retry({row[0] for row in rows if row[4] == "0"})
        self._set(*(["peer", key, "remove"] for key in (present.keys() - wanted.keys()) | silent))
        changes = []
        for key, peer in wanted.items():
            old = None if key in silent else present.get(key)
            change = [] if old else ["persistent-keepalive", _KEEPALIVE_SECONDS]
            if peer.endpoint and not (old and old.endpoint and self._has_endpoint(key, peer, old)):
                change += ["endpoint", peer.endpoint]
            if not old or old.subnets != peer.subnets:
                change += ["allowed-ips", ",".join(sorted(peer.subnets))]
            if change:
                changes.append(["peer", key, *change])
            if key not in present:
                self._plan_retries(key)
        self._set(*changes)
        self._endpoints = {key: peer.endpoint for key, peer in wanted.items()}

    def _has_endpoint(self, key: str, peer: WireGuardPeer, present: WireGuardPeer) -> bool:
        return peer.endpoint in (present.endpoint, self._endpoints.get(key))

    def _plan_retries(self, key: str) -> None:
        """Schedules quick retries of the handshake, which WireGuard repeats only after 5 seconds.

        Two hosts learn of each other at the same moment, and handshakes that cross both fail.
        """
        at, self._retries[key] = time.monotonic(), []
        for _ in range(_QUICK_RETRIES):
            at += random.uniform(*_RETRY_AFTER)
            self._retries[key].append(at)

    def _due_for_retry(self, never_answered: set[str]) -> set[str]:
        now = time.monotonic()
        waiting = {key: times for key, times in self._retries.items() if key in never_answered}
        later = {key: [at for at in times if at > now] for key, times in waiting.items()}
        self._retries = {key: times for key, times in later.items() if times}
        return {key for key, times in waiting.items() if times[0] <= now}

    def _set(self, *changes: list[str]) -> None:
        for start in range(0, len(changes), _PEERS_AT_ONCE):
            words = (word for change in changes[start : start + _PEERS_AT_ONCE] for word in change)
            run_tool("wg", "set", self.device, *words)


def _peer_of(row: list[str]) -> WireGuardPeer:
    endpoint, subnets = ("" if text == "(none)" else text for text in row[2:4])
    return WireGuardPeer(endpoint, frozenset(filter(None, subnets.split(","))))
