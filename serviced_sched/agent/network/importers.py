"""The network daemon's part that keeps the rules inside importing containers up to date."""

import logging
import time
from functools import cache, partial
from typing import NamedTuple

from serviced_sched.agent.network.imports import routes_of
from serviced_sched.agent.system import Loop
from serviced_sched.model.network_view import HostView
from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.runtime.network.container_rules import ContainerRules, install

log = logging.getLogger(__name__)

_RETRY_AFTER = 2.0
_REST = 60.0  # a new view wakes the loop


class _Run(NamedTuple):
    """One run of a container, which has a network namespace of its own."""

    address: str
    pid: int


class _Wanted(NamedTuple):
    instance: str
    rules: ContainerRules
    names: dict[str, str]


class Importers:
    """It has a thread of its own, so that many importers hold up no change of the host's rules."""

    def __init__(self) -> None:
        self.loop = Loop("the imports loop", self.step)
        self._view = self._seen = HostView()
        self._wanted: dict[_Run, _Wanted] = {}
        self._installed: dict[_Run, ContainerRules] = {}
        self._retries: dict[_Run, float] = {}
        self._names: dict[str, dict[str, str]] = {}  # by the container's address

    def follow(self, view: HostView) -> None:
        """Call it once the host's own rules for this view are in force."""
        if view is not self._view:
            self._view = view
            self.loop.wake()

    def names_for(self, asker: str) -> dict[str, str]:
        return self._names.get(asker, {})

    def step(self) -> float:
        """Changes one container, so that one which waits to start can go ahead of the rest."""
        if (view := self._view) is not self._seen:
            self._take_in(view)
        now = time.monotonic()
        behind = [run for run, own in self._wanted.items() if self._installed.get(run) != own.rules]
        if due := [run for run in behind if self._retries.get(run, now) <= now]:
            self._install(min(due, key=self._installed.__contains__))
            return 0.0
        return _RETRY_AFTER if behind else _REST

    def _take_in(self, view: HostView) -> None:
        routes = cache(partial(routes_of, services=view.endpoints))  # replicas have the same
        wanted = {}
        for each in view.containers:
            if each.importer and each.pid:
                redirects, names = routes(each.importer)
                rules = ContainerRules(each.real_address, redirects, each.importer.keeps_ipv6)
                instance = f"{each.service}/{each.index}"
                wanted[_Run(each.real_address, each.pid)] = _Wanted(instance, rules, names)
        self._seen, self._wanted = view, wanted
        self._installed = {run: own for run, own in self._installed.items() if run in wanted}
        self._retries = {run: at for run, at in self._retries.items() if run in wanted}
        # A new run needs its names before it is let go. Later ones come after their rules, or they
        # would lead to the container itself.
        self._names = {
            run.address: self.names_for(run.address) if run in self._installed else own.names
            for run, own in wanted.items()
        }

    def _install(self, run: _Run) -> None:
        wanted = self._wanted[run]
        try:
            install(run.pid, wanted.rules, self._installed.get(run))
        except (RuntimeFailure, OSError) as error:
            if run not in self._retries:
                log.warning("cannot set up the imports of %s: %s", wanted.instance, error)
            self._retries[run] = time.monotonic() + _RETRY_AFTER
        else:
            self._installed[run], self._names[run.address] = wanted.rules, wanted.names
            self._retries.pop(run, None)
