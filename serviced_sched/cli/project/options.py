"""The options of the commands that build images."""

import os
from dataclasses import dataclass
from typing import Annotated

import typer

from serviced_sched.cli.decorators import Only
from serviced_sched.model.errors import BadInput

_PANEL = "Building"
_REGISTRY_VARIABLE = "SERVICED_SCHED_REGISTRY"


@dataclass
class BuildOptions:
    no_build: Annotated[
        bool,
        typer.Option(
            "--no-build",
            help="Build nothing: a service uses its `image`, or else keeps the build that it has.",
            rich_help_panel=_PANEL,
        ),
    ] = False
    build_arg: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="For every build.", rich_help_panel=_PANEL),
    ] = None
    registry: Annotated[
        str | None,
        typer.Option(
            metavar="HOST[/PATH]",
            help=f"Push built images there, unless they name one. Default: {_REGISTRY_VARIABLE}.",
            rich_help_panel=_PANEL,
        ),
    ] = None
    no_push: Annotated[
        bool,
        typer.Option(
            "--no-push",
            help="Send built images to the cluster, even if they name a registry.",
            rich_help_panel=_PANEL,
        ),
    ] = False

    def __post_init__(self) -> None:
        if self.no_push and self.registry:
            raise BadInput("--registry and --no-push contradict each other; give one")
        if self.no_build and self.build_arg:
            raise BadInput("--build-arg has no effect with --no-build; give one")
        self.arguments = dict(map(_parse_argument, self.build_arg or ()))
        if self.registry is not None:
            self.registry = _check_registry(self.registry, "--registry")
        elif not self.no_push and (registry := os.environ.get(_REGISTRY_VARIABLE)):
            self.registry = _check_registry(registry, _REGISTRY_VARIABLE)


# `up` pushes nothing, since its hosts use this machine's Docker.
LocalBuildOptions = Annotated[BuildOptions, Only("no_build", "build_arg")]


def _parse_argument(text: str) -> tuple[str, str]:
    """As in Docker, a name alone takes the value of that variable."""
    name, equals, value = text.partition("=")
    if not name or not (equals or name in os.environ):
        raise BadInput(f"--build-arg: {text!r} is not NAME=VALUE, nor a variable that is set")
    return name, value if equals else os.environ[name]


def _check_registry(text: str, source: str) -> str:
    from serviced_sched.model.builds import includes_registry
    from serviced_sched.model.task import find_image_problem

    registry = text.strip().rstrip("/")
    # A name without a host would publish the images on Docker Hub.
    if find_image_problem(f"{registry}/image") or not includes_registry(f"{registry}/image"):
        raise BadInput(
            f"{source}: {text!r} is not a registry; write it like registry.example.com:5000/team"
        )
    return registry
