"""What a reader of serviced's files should be told, gathered into one short warning."""

from enum import Enum

from serviced_sched.model.limits import Allowance
from serviced_sched.model.units import format_list

_MOST_ITEMS = 6


class Topic(Enum):
    """In the order of the warning's lines."""

    MISSPELT = "misspelt keys, ignored"
    UNKNOWN = "unknown keys, ignored"
    REPEATED = "keys given twice, of which the last counts"
    NO_INSTANCES = "no instances, for want of Instances.Min"
    UNEXPANDED = "template forms left as typed"
    UNUSABLE = "endpoint fields that are malformed or not supported, ignored"
    NOT_EXPORTED = "imports that nothing in the tree exports"
    PORT_TAKEN = "imports left out because an earlier one has their port"
    SKIPPED = "directories skipped for want of a service.json"
    LINKED = "directories skipped as symbolic links"
    LOCAL_VOLUMES = "volumes are local to each host here, and tie an instance to its host"
    NO_EFFECT = "no effect here"


class Notes:
    """One for each input, and so it also carries what that input may yet use."""

    def __init__(self, allowance: Allowance | None = None) -> None:
        self.allowance = allowance or Allowance()
        self.unknown_keys = 0
        # For each item, the places where it was seen; dictionaries serve as ordered sets.
        self._seen: dict[Topic, dict[str, dict[str, None]]] = {topic: {} for topic in Topic}

    def add(self, topic: Topic, item: str, place: str = "") -> None:
        self._seen[topic].setdefault(item, {})[place] = None

    def lines(self, *topics: Topic) -> list[str]:
        return [f"{topic.value}: {self._listing(topic)}" for topic in topics if self._seen[topic]]

    def warnings(self, source: str) -> list[str]:
        lines = self.lines(*Topic)
        return ["\n  ".join([f"{source}:", *lines])] if lines else []

    def _listing(self, topic: Topic) -> str:
        items = [_placed(item, list(places)) for item, places in self._seen[topic].items()]
        if topic is Topic.NO_EFFECT:  # a short, fixed vocabulary, so it is shown whole
            return ", ".join(sorted(items))
        return format_list(items, _MOST_ITEMS)


def _placed(item: str, places: list[str]) -> str:
    if not places[0]:
        return item
    return f"{item} in {format_list(places, 1)}"
