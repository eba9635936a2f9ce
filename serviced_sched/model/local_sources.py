"""What definitions take from the machine where the command runs: images to build, and paths.

Only the command line uses these. The cluster gets the built image and the packed files instead.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from serviced_sched.model.task import Ulimit
from serviced_sched.model.value import Value

# Docker fetches such a context itself. `service:` names the image of another service.
_REMOTE_CONTEXT = re.compile(r"[a-z][a-z0-9+-]*://|git@|github\.com/")
SERVICE_CONTEXT = "service:"


def is_remote_context(context: str) -> bool:
    return _REMOTE_CONTEXT.match(context) is not None


def default_image(app: str, service: str) -> str:
    """Returns the name that Compose gives a built image, in the characters that Docker allows."""
    words = f"{app}-{service}".lower().strip("_-")
    return re.sub("[_-]{2,}", "-", words)


class BuildSecret(Value, frozen=True):
    """A secret for `RUN --mount=type=secret`. Exactly one of `file` and `environment` is set."""

    id: str
    file: str = ""
    environment: str = ""


class BuildRecipe(Value, frozen=True):
    """How to build an image. The fields are the keys of `build`, with absolute paths."""

    context: str
    dockerfile: str = ""  # relative to the context, unless it is absolute
    dockerfile_inline: str = ""
    target: str = ""
    args: dict[str, str] = msgspec.field(default_factory=dict)
    labels: dict[str, str] = msgspec.field(default_factory=dict)
    additional_contexts: dict[str, str] = msgspec.field(default_factory=dict)
    secrets: tuple[BuildSecret, ...] = ()
    ssh: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    platforms: tuple[str, ...] = ()
    cache_from: tuple[str, ...] = ()
    cache_to: tuple[str, ...] = ()
    no_cache: bool = False
    no_cache_filter: tuple[str, ...] = ()
    pull: bool = False
    network: str = ""
    extra_hosts: tuple[str, ...] = ()
    shm_size: int = 0
    ulimits: tuple[Ulimit, ...] = ()
    entitlements: tuple[str, ...] = ()


class LocalBuild(Value, frozen=True):
    """A service's `build`."""

    recipe: BuildRecipe
    where: str  # its place in the files, for messages
    has_image: bool = False  # the service names its `image` too


@dataclass(frozen=True)
class LocalMount:
    """A bind mount whose source is on this machine: it is a relative path, or has `send: true`."""

    service: str  # the service's key
    target: str
    path: Path  # absolute
    project: Path  # the folder where relative paths start
    where: str
    read_only: bool
    must_send: bool  # it has `send: true`
    create: bool | None  # None if the files do not say


@dataclass(frozen=True)
class LocalSources:
    builds: Mapping[str, LocalBuild] = field(default_factory=dict)  # by the service's key
    mounts: Sequence[LocalMount] = ()
    # The paths that are mounted writable by services that no chosen profile enables.
    written_by_others: Sequence[Path] = ()
    # The variables that builds' secrets name, where an env file sets them.
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)


def combine_sources(parts: Sequence[LocalSources]) -> LocalSources:
    return LocalSources(
        {key: build for part in parts for key, build in part.builds.items()},
        tuple(mount for part in parts for mount in part.mounts),
        tuple(path for part in parts for path in part.written_by_others),
        {name: value for part in parts for name, value in part.variables.items()},
    )
