"""Finds the files of a Compose project, and holds the command line's options for it."""

from dataclasses import dataclass, field
from pathlib import Path

from serviced_sched.formats.input import read_text
from serviced_sched.formats.native.source import Source
from serviced_sched.formats.native.yaml_text import parse_yaml
from serviced_sched.model import limits
from serviced_sched.model.limits import Allowance

SECTIONS = ("services", "networks", "volumes", "secrets", "configs")
TOP_LEVEL = " ".join(("name", "version", "include", *SECTIONS))

# These are in Compose's order of preference.
_DEFAULT_FILES = ("compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml")
_OVERRIDE_FILES = tuple(
    f"{stem}.override.{suffix}"
    for stem in ("compose", "docker-compose")
    for suffix in ("yml", "yaml")
)
_ONLY_NATIVE = frozenset({"app", "apps", "pools", "datastores", "hosts", "placements"})


@dataclass(frozen=True)
class ComposeOptions:
    app: str | None = None
    profiles: tuple[str, ...] = ()
    env_files: tuple[Path, ...] = ()
    # `up` sets this, since all its hosts are this machine. It is left out of comparisons, because
    # it is not an option that a user gives.
    makes_folders: bool = field(default=False, compare=False)


NO_OPTIONS = ComposeOptions()


@dataclass
class ComposeProject:
    folder: Path
    is_whole_folder: bool = False  # the folder's default files come before `sources`
    sources: list[Source] = field(default_factory=list)


def is_compose(tree: object) -> bool:
    """Returns whether a parsed document is a Compose file.

    Compose has a map of services, where the other formats have a list. An override file may have no
    services.
    """
    if not isinstance(tree, dict) or not _ONLY_NATIVE.isdisjoint(tree):
        return False
    if (services := tree.get("services")) is not None:
        # A map with a text `name` is a native list that lacks its dash.
        return not isinstance(services, list | str) and not (
            isinstance(services, dict) and isinstance(services.get("name"), str)
        )
    keys = {key for key in tree if not key.startswith("x-")} - {"services"}
    return bool(keys) and keys <= set(TOP_LEVEL.split())


def find_default_files(folder: Path) -> list[Path]:
    """Returns the folder's Compose file, if it has one, and then its override file."""

    def first(names: tuple[str, ...]) -> list[Path]:
        return [folder / name for name in names if (folder / name).is_file()][:1]

    main = first(_DEFAULT_FILES)
    return main and main + first(_OVERRIDE_FILES)


def parse_file(path: Path, allowance: Allowance) -> Source:
    allowance.spend(limits.COMPOSE_FILES, 1, str(path))
    return parse_yaml(read_text(path, allowance), str(path), {}, allows_tags=lambda _: True)
