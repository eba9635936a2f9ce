"""Collects what the user should know about a Compose project into one warning."""

from enum import Enum

from serviced_sched.formats.native.source import shorten
from serviced_sched.model.units import format_list

_MAX_ITEMS = 40
_MAX_PLACES = 3


class Topic(Enum):
    """The subjects of the warning's lines, in the order in which they are shown."""

    UNSET = "variables that are not set, and so are empty"
    PROFILE = "profiles that no service has"
    NO_EFFECT = "no effect"
    ALIAS = "no effect, as an alias must be a host name that no service on its network has"
    ADDRESS = "no effect, as the cluster chooses the addresses (IPv4); reach a service by its name"
    NO_INGRESS = "no effect, as only a fixed port with no address can answer on every host"
    RENAMED = "renamed in commands and listings"
    UNCHECKED = "health check is disabled, but another service waits for it to be healthy"
    SHELL_WORDS = "only the first word after CMD-SHELL is run, as in Docker; write CMD instead"
    NO_SHELL = "no shell runs it, so ; & | < and > are passed on as words; use sh -c '...'"
    ROLE = "placed by the host label node.role; a host without it is both manager and worker"
    LOCAL_PATH = "paths of this machine, not sent to the hosts; only a read-only ./path is"
    MISSING_PATH = "paths that are missing here; create them on the hosts"


class WarningCollector:
    def __init__(self) -> None:
        # This holds the places where each item was seen. The dictionaries serve as ordered sets.
        self._seen: dict[Topic, dict[str, dict[str, None]]] = {topic: {} for topic in Topic}

    def add(self, topic: Topic, item: str, place: str = "") -> None:
        self._seen[topic].setdefault(item, {})[place] = None

    def items(self, topic: Topic) -> list[str]:
        return list(self._seen[topic])

    def remove(self, topic: Topic, item: str) -> None:
        del self._seen[topic][item]

    def lines(self, *topics: Topic) -> list[str]:
        return [shorten(f"{t.value}: {self._format_items(t)}") for t in topics if self._seen[t]]

    def format(self, source: str) -> list[str]:
        lines = self.lines(*Topic)
        return ["\n  ".join([f"{source}:", *lines])] if lines else []

    def _format_items(self, topic: Topic) -> str:
        items = [
            f"{item} ({format_list(list(places), _MAX_PLACES)})" if any(places) else item
            for item, places in self._seen[topic].items()
        ]
        return format_list(items, _MAX_ITEMS)
