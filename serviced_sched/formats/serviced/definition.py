"""One node of serviced's hierarchy, with the fields that other nodes' templates can see."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from serviced_sched.formats.serviced.fields import Fields
from serviced_sched.model import limits
from serviced_sched.model.service import MAX_INSTANCES
from serviced_sched.model.units import MAX_CORES, parse_size

MAX_NAME_LENGTH = 1024  # a name is repeated in those of its descendants

_MAPPED = (
    *("Name", "Command", "ImageID", "RunAs", "Environment", "Context", "Services"),
    *("Instances", "RAMCommitment", "CPUCommitment", "MemoryLimit", "HostPolicy"),
    *("Launch", "StartLevel", "ChangeOptions"),
    *("ConfigFiles", "Endpoints", "Volumes", "HealthChecks", "Prereqs"),
)
_DESCRIPTIVE = ("ID", "Title", "Version", "Description", "Tags", "ServicedVersion")
_INERT = (
    *("Hostname", "Privileged", "CPUShares", "PIDFile", "DisableShell", "DisableImage"),
    *("RAMThreshold", "OomKillDisable", "OomScoreAdj", "EmergencyShutdownLevel", "Snapshot"),
    *("Actions", "Commands", "Runs", "Tasks", "LogConfigs", "LogFilters", "MonitoringProfile"),
)


class Counts(NamedTuple):
    initial: int
    least: int
    most: int | None


class Definition:
    def __init__(self, name: str, fields: Fields, parent: "Definition | None") -> None:
        self.name = name  # as serviced has it, whatever characters it holds
        self.fields = fields
        self.parent = parent
        self.children: list[Definition] = []
        self.config_contents: dict[str, str] = {}  # from -CONFIGS-, by path in the container
        self.lineage: tuple[str, ...] = (*(parent.lineage if parent else ()), name)
        limits.DEPTH.check(len(self.lineage), fields.where())
        fields.spend(limits.DEFINITIONS, 1)
        if len(name) > MAX_NAME_LENGTH:
            raise fields.error("Name", f"is over {MAX_NAME_LENGTH:,} characters; shorten it")

        fields.expect(_MAPPED + _DESCRIPTIVE, _INERT)
        self.command = fields.text("Command")
        self.counts = _counts(fields)
        self.memory = fields.parsed("RAMCommitment", parse_size, 0)
        self.core_percent = fields.whole_number(
            "CPUCommitment", 100 * MAX_CORES, "it counts percent of one core"
        )
        inherited = parent.context if parent else {}
        self.context: dict[str, object] = inherited
        if own := fields.mapping("Context"):
            self.context = inherited | own
            limits.CONTEXT_KEYS.check(len(self.context), fields.where("Context"))
            fields.spend(limits.TEMPLATE_STEPS, len(self.context))

    @cached_property
    def children_by_name(self) -> dict[str, "Definition"]:
        """For templates, which run once every child is read. Of two alike, it has the first."""
        return {child.name: child for child in reversed(self.children)}

    @property
    def runs(self) -> bool:
        """Otherwise it only organises its children."""
        return bool(self.command.strip())

    def walk(self) -> Iterator["Definition"]:
        yield self
        for child in self.children:
            yield from child.walk()


def _counts(definition: Fields) -> Counts:
    if isinstance(definition.get("Instances"), int | float | str):
        raise definition.error("Instances", 'expected an object, such as {"Min": 1, "Max": 3}')
    fields = definition.section("Instances")
    keys = ("Min", "Max", "Default")
    fields.expect(keys)
    least, most, default = (fields.whole_number(key, MAX_INSTANCES) for key in keys)
    if most and least > most:
        raise fields.error("Min", f"{least} is above Max, {most}; lower it or raise Max")
    if default and default < least:
        raise fields.error("Default", f"{default} is below Min, {least}; raise it or lower Min")
    if most and default > most:
        raise fields.error("Default", f"{default} is above Max, {most}; lower it or raise Max")
    return Counts(default or least, least, most or None)
