"""Runs the user's own `docker` command, so that its contexts, builders and logins all apply."""

import json
import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from serviced_sched.model.builds import digest_of, repository_of
from serviced_sched.model.errors import Blocked
from serviced_sched.model.local_sources import BuildRecipe, is_remote_context

_STDERR = 2  # Docker's progress goes there, since standard output may hold JSON.
# An attestation holds the time of the build, which would make every build a new image.
_BUILD_SETTINGS = {"BUILDX_NO_DEFAULT_ATTESTATIONS": "1"}


class LocalImage(NamedTuple):
    id: str
    architecture: str
    repo_digests: tuple[str, ...]  # the names that registries have for it

    @property
    def may_be_unpublished(self) -> bool:
        """The containerd image store lists the id as a digest even for an image built here."""
        return all(digest_of(name) == self.id for name in self.repo_digests)


def daemon_architecture() -> str:
    """Raises Blocked if Docker cannot be used."""
    done = _run(["version", "--format", "{{.Server.Arch}}"])
    if done.returncode:
        raise Blocked(f"Docker is needed to build, but does not answer: {done.stderr.strip()}")
    return done.stdout.strip()


def inspect_image(name: str) -> LocalImage | None:
    done = _run(["image", "inspect", "--", name])
    if done.returncode:
        return None
    found = json.loads(done.stdout)[0]
    return LocalImage(found["Id"], found["Architecture"], tuple(found.get("RepoDigests") or ()))


def build_image(
    recipe: BuildRecipe, platform: str, name: str, variables: Mapping[str, str]
) -> LocalImage | None:
    """Builds an image under this name, and shows the progress. Returns None if that fails."""
    arguments = ["build", f"--tag={name}", *build_options(recipe, platform), "--", recipe.context]
    environment = _BUILD_SETTINGS | os.environ | dict(variables)
    done = _run(arguments, shows_output=True, text=recipe.dockerfile_inline, variables=environment)
    return None if done.returncode else inspect_image(name)


def build_options(recipe: BuildRecipe, platform: str) -> Iterator[str]:
    values: dict[str, Sequence[str]] = {
        "file": ["-" if recipe.dockerfile_inline else recipe.dockerfile and dockerfile_of(recipe)],
        "platform": [platform],
        "target": [recipe.target],
        "network": [recipe.network],
        "shm-size": [str(recipe.shm_size or "")],
        "build-arg": _pairs(recipe.args),
        "label": _pairs(recipe.labels),
        "build-context": _pairs(recipe.additional_contexts),
        "secret": [
            _csv(f"id={s.id}", f"src={s.file}" if s.file else f"env={s.environment}")
            for s in recipe.secrets
        ],
        "ssh": recipe.ssh,
        "cache-from": recipe.cache_from,
        "cache-to": recipe.cache_to,
        "no-cache-filter": recipe.no_cache_filter,
        "add-host": recipe.extra_hosts,
        "ulimit": [f"{limit.name}={limit.soft}:{limit.hard}" for limit in recipe.ulimits],
        "allow": recipe.entitlements,
    }
    for option, each in values.items():
        yield from (f"--{option}={value}" for value in each if value)
    if recipe.no_cache:
        yield "--no-cache"
    if recipe.pull:
        yield "--pull"


def dockerfile_of(recipe: BuildRecipe) -> str:
    """Compose starts the path at the context. `docker build` does so only for a remote one."""
    if is_remote_context(recipe.context):
        return recipe.dockerfile
    return str(Path(recipe.context, recipe.dockerfile))


def tag_image(image: LocalImage, name: str) -> None:
    if (done := _run(["tag", image.id, name])).returncode:
        raise Blocked(f"cannot name an image {name}: {done.stderr.strip()}")


def push_image(image: LocalImage, name: str) -> str:
    """Pushes the image under this name. Returns its build in the registry, or "" if that fails."""
    tag_image(image, name)
    if _run(["push", "--", name], shows_output=True).returncode:
        return ""
    repository, pushed = repository_of(name), inspect_image(image.id)
    for known in pushed.repo_digests if pushed else ():
        if short_name(repository_of(known)) == short_name(repository):
            return f"{repository}@{digest_of(known)}"
    return ""


def short_name(image: str) -> str:
    """Returns an image's name as Docker shows it, which is the same for all its spellings."""
    name = image.removeprefix("index.docker.io/").removeprefix("docker.io/")
    return name.removeprefix("library/").removesuffix(":latest")


def run_checked(*arguments: str, into: IO[bytes] | None = None) -> str:
    """Returns the command's output, unless that goes `into` a file. Raises Blocked if it fails."""
    if (done := _run(arguments, into=into)).returncode:
        raise Blocked(f"`docker {arguments[0]}` failed: {done.stderr.strip()}")
    return done.stdout or ""


def _pairs(values: Mapping[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in values.items()]


def _csv(*fields: str) -> str:
    """Docker reads such an option as a line of CSV, and a path may hold a comma."""
    return ",".join('"' + field.replace('"', '""') + '"' for field in fields)


def _run(
    arguments: Sequence[str],
    *,
    shows_output: bool = False,
    into: IO[bytes] | None = None,
    text: str = "",
    variables: Mapping[str, str] | None = None,
) -> subprocess.CompletedProcess[str]:
    output = _STDERR if shows_output else subprocess.PIPE
    try:
        return subprocess.run(
            ["docker", *arguments],
            input=text,
            stdout=into or output,
            stderr=output,
            env=variables,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
    except OSError as error:
        raise Blocked(
            f"Docker is needed to build, but `docker` cannot be run: {error.strerror}; "
            "install it, or pass --no-build"
        ) from error
