"""The part of the network daemon that updates the rules inside containers with `imports`."""

import logging
import time
from functools import cache, partial
from typing import NamedTuple

from serviced_sched.agent.network.import_routes import routes_of
from serviced_sched.agent.system import Loop
from serviced_sched.model.network_view import HostView
from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.runtime.network.import_rules import ImportRules, install_rules

log = logging.getLogger(__name__)

_RETRY_AFTER = 2.0
_IDLE_SECONDS = 60.0  # a new view wakes the loop


class _Run(NamedTuple):
    """One run of a container, which has a network namespace of its own."""

    address: str
    pid: int


class _Wanted(NamedTuple):
    instance: str
    rules: ImportRules
    names: dict[str, str]


class ImportInstaller:
    """Runs on its own thread, so that many importers do not delay the host's own rules."""

    def __init__(self) -> None:
        self.loop = Loop("the imports loop", self.step)
        self._view = self._seen = HostView()
        self._wanted: dict[_Run, _Wanted] = {}
        self._installed: dict[_Run, ImportRules] = {}
        self._retries: dict[_Run, float] = {}
        self._names: dict[str, dict[str, str]] = {}  # by the container's address

    def follow(self, view: HostView) -> None:
        """Takes a new view. Call it once the host's own rules for that view are in force."""
        if view is not self._view:
            self._view = view
            self.loop.wake()

    def names_for(self, client: str) -> dict[str, str]:
        return self._names.get(client, {})

    def step(self) -> float:
        """Updates only one container, so that one which waits to start can go before the rest."""
        if (view := self._view) is not self._seen:
            self._update_wanted(view)
        now = time.monotonic()
        outdated = [
            run for run, each in self._wanted.items() if self._installed.get(run) != each.rules
        ]
        if due := [run for run in outdated if self._retries.get(run, now) <= now]:
            self._install(min(due, key=self._installed.__contains__))
            return 0.0
        return _RETRY_AFTER if outdated else _IDLE_SECONDS

    def _update_wanted(self, view: HostView) -> None:
        # A service's instances share their routes.
        routes = cache(partial(routes_of, services=view.endpoints))
        wanted = {}
        for each in view.containers:
            if each.importer and each.pid:
                redirects, names = routes(each.importer)
                rules = ImportRules(each.real_address, redirects, each.importer.keeps_ipv6)
                instance = f"{each.service}/{each.index}"
                wanted[_Run(each.real_address, each.pid)] = _Wanted(instance, rules, names)
        self._seen, self._wanted = view, wanted
        self._installed = {run: each for run, each in self._installed.items() if run in wanted}
        self._retries = {run: at for run, at in self._retries.items() if run in wanted}
        # A new run needs its names before its command starts. A running one gets new names only
        # after their rules, or they would lead to the container itself.
        self._names = {
            run.address: self.names_for(run.address) if run in self._installed else each.names
            for run, each in wanted.items()
        }

    def _install(self, run: _Run) -> None:
        wanted = self._wanted[run]
        try:
            install_rules(run.pid, wanted.rules, self._installed.get(run))
        except (RuntimeFailure, OSError) as error:
            if run not in self._retries:
                log.warning("cannot set up the imports of %s: %s", wanted.instance, error)
            self._retries[run] = time.monotonic() + _RETRY_AFTER
        else:
            self._installed[run], self._names[run.address] = wanted.rules, wanted.names
            self._retries.pop(run, None)
