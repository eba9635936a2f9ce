"""Changes services' reservations in native and Compose files, without writing to them.

The edited texts are read again as `apply` would read them. So a change that would also reach
another service, through an anchor or `extends`, is noticed, and that service gets its own value.
"""

from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace
from yaml import YAMLError

from serviced_sched.formats.compose.keys import NATIVE_KEYS
from serviced_sched.formats.compose.project import ComposeOptions
from serviced_sched.formats.compose.value_tree import Node, Translation
from serviced_sched.formats.input import STANDARD_INPUT, read_file, substitute_texts
from serviced_sched.formats.load import read_inputs
from serviced_sched.formats.native.source import KeyPath, Source
from serviced_sched.formats.native.yaml_text import Tagged
from serviced_sched.formats.patch.diff import EditedFile
from serviced_sched.formats.patch.yaml_edit import set_values
from serviced_sched.model.errors import BadInput, Problem
from serviced_sched.model.limits import Allowance
from serviced_sched.model.service import Service
from serviced_sched.model.units import to_cores

Reservations = Mapping[str, Mapping[str, int]]  # by the service's key, and then by resource

_DEPLOY_KEYS: dict[str, KeyPath] = {
    "cpu": ("deploy", "resources", "reservations", "cpus"),
    "memory": ("deploy", "resources", "reservations", "memory"),
}
_OLD_MEMORY_KEY = "mem_reservation"
# Adding `deploy` would give a service Swarm's defaults for its restarts and its ports.
_KEYS_WITHOUT_DEPLOY: dict[str, KeyPath] = {
    "cpu": (NATIVE_KEYS, "cpu"),
    "memory": (_OLD_MEMORY_KEY,),
}
_BY_HAND = "set the reservations that `recommend` shows by hand"


class _Setting(NamedTuple):
    """Where one reservation of one service is to be written."""

    file: str
    paths: list[KeyPath]
    variable_at: str = ""  # the place of its present value, if a variable gives that


class ReservationFiles:
    def __init__(self, paths: Sequence[Path], options: ComposeOptions) -> None:
        for path in paths:
            if path == STANDARD_INPUT or (path.exists() and not (path.is_file() or path.is_dir())):
                raise BadInput(Problem("is not a file, so it cannot be patched", str(path)))
        self._paths, self._options = paths, options
        self.services: dict[str, Service] = {}
        self._sources: dict[str, tuple[Source, int]] = {}  # each with the service's position
        for name, contents in read_inputs(paths, options):
            if not contents.source:
                problem = f"only definition and Compose files can be patched; {_BY_HAND}"
                raise BadInput(Problem(problem, name))
            for number, service in enumerate(contents.definitions.services):
                self.services[service.key] = service
                self._sources[service.key] = contents.source, number

    def with_reservations(self, wanted: Reservations) -> tuple[dict[Path, EditedFile], list[str]]:
        """Returns the files that change, by their resolved paths, and the warnings."""
        values: dict[tuple[str, str], int] = {}
        warnings = []
        expected = dict(self.services)
        for key, amounts in wanted.items():
            for resource, amount in amounts.items():
                if amount == getattr(self.services[key], resource):
                    continue
                if place := self._find_setting(key, resource).variable_at:
                    shown = _format_amount(resource, amount)
                    warnings.append(f"{place}: comes from a variable; set that to {shown} yourself")
                else:
                    values[key, resource] = amount
                    expected[key] = replace(expected[key], **{resource: amount})
        while True:
            files = self._edit(values)
            found = self._read_edited(files) if files else self.services
            if found == expected:
                return files, warnings
            inherited = {
                (key, resource): getattr(service, resource)
                for key, service in expected.items()
                for resource in ("cpu", "memory")
                if key in found and getattr(found[key], resource) != getattr(service, resource)
            }
            if inherited.keys() <= values.keys():
                raise BadInput(f"a patch would change more than the reservations; {_BY_HAND}")
            values |= inherited

    def _edit(self, values: Mapping[tuple[str, str], int]) -> dict[Path, EditedFile]:
        by_file: dict[Path, dict[KeyPath, str]] = defaultdict(dict)
        for (key, resource), amount in values.items():
            setting = self._find_setting(key, resource)
            text = _format_amount(resource, amount)
            by_file[Path(setting.file).resolve()] |= dict.fromkeys(setting.paths, text)
        files = {}
        for path, texts in by_file.items():
            try:
                before = bytes(read_file(path, Allowance()))
            except OSError as error:
                raise BadInput(Problem(f"cannot be read: {error.strerror}", str(path))) from None
            try:
                after = set_values(before.decode("utf-8-sig"), texts).encode()
            except YAMLError:  # JSON allows a few things that YAML does not.
                raise BadInput(Problem(f"cannot be edited; {_BY_HAND}", str(path))) from None
            files[path] = EditedFile(before, BOM_UTF8 * before.startswith(BOM_UTF8) + after)
        return files

    def _read_edited(self, files: Mapping[Path, EditedFile]) -> dict[str, Service]:
        texts = {path: edited.after.decode("utf-8-sig") for path, edited in files.items()}
        try:
            with substitute_texts(texts):
                parts = read_inputs(self._paths, self._options)
        except BadInput as error:
            problem = Problem(f"the files would be invalid with a patch; {_BY_HAND}")
            raise BadInput(problem, *error.problems) from None
        return {each.key: each for _, part in parts for each in part.definitions.services}

    def _find_setting(self, key: str, resource: str) -> _Setting:
        source, number = self._sources[key]
        if not isinstance(source, Translation):
            return _Setting(source.name, [("services", number, resource)])
        # A merged service has the place of its last definition, whose values override the others.
        service = source.root["services"].items()[number]
        merged, present = source.original["services"][str(service.step)], service[resource]
        usual = _DEPLOY_KEYS if merged["deploy"] else _KEYS_WITHOUT_DEPLOY
        keys = [present.path[2:] if present else usual[resource]]
        if resource == "memory" and merged[_OLD_MEMORY_KEY]:
            keys.append((_OLD_MEMORY_KEY,))  # Compose refuses two values that differ.
        has_variable = present and "$" in str(_written_at(present))
        paths = [(*service.path, *each) for each in keys]
        return _Setting(service.file.source.name, paths, present.where if has_variable else "")


def _written_at(node: Node) -> object:
    """Returns the value as its file has it, before variables are filled in."""
    value: Any = node.file.source.tree
    for step in node.path:
        value = value.value if isinstance(value, Tagged) else value
        value = value.get(step) if isinstance(value, dict) else None
    return value


def _format_amount(resource: str, amount: int) -> str:
    """Writes the exact amount, in a form that both formats and Docker Compose read alike."""
    if resource == "cpu":
        return str(to_cores(amount))
    for unit, size in (("G", 1024**3), ("M", 1024**2)):
        if amount and not amount % size:
            return f"{amount // size}{unit}"
    return str(amount)
