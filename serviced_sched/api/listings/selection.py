"""Which rows a listing is to show."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from serviced_sched.model.errors import BadInput, NotFound, Problem, did_you_mean
from serviced_sched.model.names import split_key
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.planning.intents import find_app, find_service


class Selection(NamedTuple):
    """A row must meet every part that is given, and one value of each."""

    names: Collection[str] = ()  # NAME or APP.NAME, each of which must exist
    app: str | None = None
    host: str | None = None
    pool: str | None = None
    states: Collection[str] = ()
    keys: Collection[str] = ()  # APP.NAME, which need not exist
    rolled_back: bool | None = None
    within: Collection[str] = ()  # the only apps that the asker may see

    def check(self, snapshot: Snapshot, states: Sequence[str]) -> None:
        """A typo would otherwise pass for an empty list."""
        if self.host is not None and self.host not in snapshot.hosts:
            raise NotFound(f"no host named {self.host!r}{did_you_mean(self.host, snapshot.hosts)}")
        self.check_states(states)

    def check_states(self, states: Sequence[str]) -> None:
        for state in self.states:
            if state not in states:
                hint = did_you_mean(state, states)
                raise BadInput(
                    Problem(f"{state!r} is not one of {', '.join(states)}{hint}", "state")
                )

    def service_keys(self, snapshot: Snapshot) -> set[str]:
        """By their names alone."""
        if self.names:
            keys = {find_service(snapshot, name, self.app).key for name in self.names}
        elif self.app is not None:
            keys = {service.key for service in find_app(snapshot, self.app)}
        else:
            keys = set(snapshot.services)
        if self.keys:
            keys.intersection_update(self.keys)
        return {key for key in keys if split_key(key)[0] in self.within} if self.within else keys

    def has_app(self, app: str) -> bool:
        return self.app in (None, app) and (not self.within or app in self.within)

    def has_state(self, state: str) -> bool:
        return not self.states or state in self.states


EVERYTHING = Selection()
