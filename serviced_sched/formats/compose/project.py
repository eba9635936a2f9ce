"""Which files make up a Compose project, and what the command line says about it."""

from dataclasses import dataclass, field
from pathlib import Path

from serviced_sched.formats.native.source import Source
from serviced_sched.formats.native.yaml_text import parse_yaml
from serviced_sched.formats.text import text_of
from serviced_sched.model import limits
from serviced_sched.model.limits import Allowance

SECTIONS = ("services", "networks", "volumes", "secrets", "configs")
TOP_LEVEL = " ".join(("name", "version", "include", *SECTIONS))

# In Compose's order of preference.
_USUAL = ("compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml")
_OVERRIDES = tuple(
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
    # For `up`, whose hosts are all this machine. Not compared, since no user asks for it.
    makes_folders: bool = field(default=False, compare=False)


NO_OPTIONS = ComposeOptions()


@dataclass
class Project:
    folder: Path
    is_whole_folder: bool = False  # its usual files come first
    sources: list[Source] = field(default_factory=list)


def is_compose(tree: object) -> bool:
    """Its services are a map, where the other formats have a list. An override may have none."""
    if not isinstance(tree, dict) or not _ONLY_NATIVE.isdisjoint(tree):
        return False
    if (services := tree.get("services")) is not None:
        # With a `name` among them, it is a native list that lacks its dash.
        return not isinstance(services, list | str) and not (
            isinstance(services, dict) and isinstance(services.get("name"), str)
        )
    keys = {key for key in tree if not key.startswith("x-")} - {"services"}
    return bool(keys) and keys <= set(TOP_LEVEL.split())


def usual_files(folder: Path) -> list[Path]:
    """Its Compose file, if it has one, and then the override file."""

    def first(names: tuple[str, ...]) -> list[Path]:
        return [folder / name for name in names if (folder / name).is_file()][:1]

    main = first(_USUAL)
    return main and main + first(_OVERRIDES)


def parse_file(path: Path, allowance: Allowance) -> Source:
    allowance.spend(limits.COMPOSE_FILES, 1, str(path))
    return parse_yaml(text_of(path, allowance), str(path), {}, is_merged=lambda _: True)
