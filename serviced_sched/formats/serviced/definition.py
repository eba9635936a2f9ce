"""One definition in serviced's hierarchy, with the fields that templates can refer to."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from serviced_sched.formats.serviced.json_fields import Fields
from serviced_sched.model import limits
from serviced_sched.model.service import MAX_INSTANCES
from serviced_sched.model.units import MAX_CORES, parse_size

MAX_NAME_LENGTH = 1024  # limited, because the names of descendants may include it

_TRANSLATED_KEYS = (
    *("Name", "Command", "ImageID", "RunAs", "Environment", "Context", "Services"),
    *("Instances", "RAMCommitment", "CPUCommitment", "MemoryLimit", "HostPolicy"),
    *("Launch", "StartLevel", "ChangeOptions"),
    *("ConfigFiles", "Endpoints", "Volumes", "HealthChecks", "Prereqs"),
    *("Actions", "Commands", "Runs"),
)
_DESCRIPTIVE_KEYS = ("ID", "Title", "Version", "Description", "Tags", "ServicedVersion")
_IGNORED_KEYS = (
    *("Hostname", "Privileged", "CPUShares", "PIDFile", "DisableShell", "DisableImage"),
    *("RAMThreshold", "OomKillDisable", "OomScoreAdj", "EmergencyShutdownLevel", "Snapshot"),
    *("Tasks", "LogConfigs", "LogFilters", "MonitoringProfile"),
)


class InstanceBounds(NamedTuple):
    initial: int
    minimum: int
    maximum: int | None


class Definition:
    def __init__(self, name: str, fields: Fields, parent: "Definition | None") -> None:
        self.name = name  # the original name, which may hold any character
        self.fields = fields
        self.parent = parent
        self.children: list[Definition] = []
        self.config_contents: dict[str, str] = {}  # from -CONFIGS-, by path in the container
        self.lineage: tuple[str, ...] = (*(parent.lineage if parent else ()), name)
        limits.DEPTH.check(len(self.lineage), fields.where())
        fields.spend(limits.DEFINITIONS, 1)
        if len(name) > MAX_NAME_LENGTH:
            raise fields.error("Name", f"is over {MAX_NAME_LENGTH:,} characters; shorten it")

        fields.check_keys(_TRANSLATED_KEYS + _DESCRIPTIVE_KEYS, _IGNORED_KEYS)
        self.command = fields.text("Command")
        self.counts = _read_instance_bounds(fields)
        self.memory = fields.parse("RAMCommitment", parse_size, 0)
        self.core_percent = fields.whole_number(
            "CPUCommitment", 100 * MAX_CORES, "it counts percent of one core"
        )
        inherited = parent.context if parent else {}
        self.context: dict[str, object] = inherited
        if own_context := fields.mapping("Context"):
            self.context = inherited | own_context
            limits.CONTEXT_KEYS.check(len(self.context), fields.where("Context"))
            fields.spend(limits.TEMPLATE_STEPS, len(self.context))

    @cached_property
    def children_by_name(self) -> dict[str, "Definition"]:
        """The children, for templates, which run after every child has been read.

        If two children have the same name, the first wins.
        """
        return {child.name: child for child in reversed(self.children)}

    @property
    def has_command(self) -> bool:
        """Whether it has a command. A definition without one only groups its children."""
        return bool(self.command.strip())

    def walk(self) -> Iterator["Definition"]:
        yield self
        for child in self.children:
            yield from child.walk()


def _read_instance_bounds(definition: Fields) -> InstanceBounds:
    if isinstance(definition.get("Instances"), int | float | str):
        raise definition.error("Instances", 'expected an object, such as {"Min": 1, "Max": 3}')
    fields = definition.section("Instances")
    keys = ("Min", "Max", "Default")
    fields.check_keys(keys)
    minimum, maximum, default = (fields.whole_number(key, MAX_INSTANCES) for key in keys)
    if maximum and minimum > maximum:
        raise fields.error("Min", f"{minimum} is above Max, {maximum}; lower it or raise Max")
    if default and default < minimum:
        raise fields.error("Default", f"{default} is below Min, {minimum}; raise it or lower Min")
    if maximum and default > maximum:
        raise fields.error("Default", f"{default} is above Max, {maximum}; lower it or raise Max")
    return InstanceBounds(default or minimum, minimum, maximum or None)
