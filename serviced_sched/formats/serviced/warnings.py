"""Collects what the user should know about serviced's files into one short warning."""

from enum import Enum

from serviced_sched.model.limits import Allowance
from serviced_sched.model.units import format_list

_MAX_ITEMS = 6


class Topic(Enum):
    """The subjects of the warning's lines, in the order in which they are shown."""

    MISSPELT = "misspelt keys, ignored"
    UNKNOWN = "unknown keys, ignored"
    REPEATED = "keys given twice, of which the last counts"
    NO_INSTANCES = "no instances, as Instances.Min is not set"
    UNEXPANDED = "template forms left as typed"
    UNUSABLE = "endpoint fields that are malformed or not supported, ignored"
    NOT_EXPORTED = "imports that nothing in the tree exports"
    PORT_TAKEN = "imports left out because an earlier one has their port"
    COMMITS = "commands left out, as CommitOnSuccess would change the image"
    ACTIONS_LEFT_OUT = "actions left out, for their name or a template form"
    SKIPPED = "directories skipped as they have no service.json"
    LINKED = "directories skipped as symbolic links"
    LOCAL_VOLUMES = "volumes are local to each host here, and tie an instance to its host"
    NO_EFFECT = "no effect here"


class WarningCollector:
    """There is one for each input, so it also carries the input's `Allowance`."""

    def __init__(self, allowance: Allowance | None = None) -> None:
        self.allowance = allowance or Allowance()
        self.unknown_keys = 0
        # This holds the places where each item was seen. The dictionaries serve as ordered sets.
        self._seen: dict[Topic, dict[str, dict[str, None]]] = {topic: {} for topic in Topic}

    def add(self, topic: Topic, item: str, place: str = "") -> None:
        self._seen[topic].setdefault(item, {})[place] = None

    def lines(self, *topics: Topic) -> list[str]:
        return [
            f"{topic.value}: {self._format_items(topic)}" for topic in topics if self._seen[topic]
        ]

    def format(self, source: str) -> list[str]:
        lines = self.lines(*Topic)
        return ["\n  ".join([f"{source}:", *lines])] if lines else []

    def _format_items(self, topic: Topic) -> str:
        items = [_format_item(item, list(places)) for item, places in self._seen[topic].items()]
        if topic is Topic.NO_EFFECT:  # these come from a short, fixed list, so all are shown
            return ", ".join(sorted(items))
        return format_list(items, _MAX_ITEMS)


def _format_item(item: str, places: list[str]) -> str:
    if not places[0]:
        return item
    return f"{item} in {format_list(places, 1)}"
