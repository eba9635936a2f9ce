"""Turns hosts' advertised names into IP addresses, without holding up the caller."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from ipaddress import ip_address

from serviced_sched.agent.dns.resolver import address_of

_FRESH_FOR, _RETRY_AFTER = 60.0, 5.0
_FIRST_PATIENCE = 1.0
_THREADS = 8


class HostAddresses:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._known: dict[str, str] = {}
        self._due: dict[str, float] = {}
        self._threads = ThreadPoolExecutor(_THREADS, "resolve")

    def of(self, names: Iterable[str]) -> dict[str, str]:
        """A name that does not resolve keeps its last address, or has an empty one."""
        wanted, now, first_lookups = set(names), time.monotonic(), []
        for name in wanted:
            if self._due.get(name, now) > now:
                continue
            is_new, self._due[name] = name not in self._due, now + _RETRY_AFTER
            try:
                self._known[name], self._due[name] = str(ip_address(name)), float("inf")
            except ValueError:
                lookup = self._threads.submit(self._look_up, name)
                first_lookups += [lookup] if is_new else []
        wait(first_lookups, _FIRST_PATIENCE)
        return {name: self._known.get(name, "") for name in wanted}

    def _look_up(self, name: str) -> None:
        if address := address_of(name):
            before, self._known[name] = self._known.get(name), address
            self._due[name] = time.monotonic() + _FRESH_FOR
            if address != before:
                self._on_change()
