"""Decides which CPU architecture to build for, and checks an image against the hosts."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING

from serviced_sched.model.errors import BadInput, Problem
from serviced_sched.model.host import docker_architecture
from serviced_sched.model.service import Service

if TYPE_CHECKING:
    from serviced_sched.model.api import HostRow


def host_architectures(service: Service, hosts: Iterable[HostRow]) -> set[str]:
    """Returns the architectures of the hosts that the service's pool and pins allow."""
    return {
        host.get("architecture", "")
        for host in hosts
        if host["pool"] == service.pool and "docker" in host["runtimes"]
        if service.host in ("", host["name"]) and host["name"] in (service.hosts or [host["name"]])
    } - {""}


def choose_platform(
    service: Service, listed: Sequence[str], hosts: Collection[str], builder: str
) -> str:
    """Returns the platform to build for, or "" for the builder's own. Raises BadInput.

    `listed` are the build's `platforms`, and `hosts` and `builder` are architectures.
    """
    if platform := service.task.container.platform:
        if listed and _architecture_of(platform) not in map(_architecture_of, listed):
            raise _refusal(service, f"its `platform` is {platform}; add that to `build.platforms`")
        return platform
    if len(hosts) > 1:
        raise _mixed_hosts(service, hosts)
    wanted = next(iter(hosts), builder)
    if not listed:
        return "" if wanted == builder else f"linux/{wanted}"
    matching = [each for each in listed if _architecture_of(each) == wanted]
    if hosts and not matching:
        raise _refusal(service, f"its hosts are {wanted}; add linux/{wanted} to `build.platforms`")
    return (matching or listed)[0]


def check_image(service: Service, image: str, hosts: Collection[str]) -> list[str]:
    """Refuses an image of this architecture if a host cannot run it. Returns warnings.

    A service that names its `platform` may mean to be emulated, so it only gets a warning.
    """
    if not (others := " and ".join(sorted(set(hosts) - {image}))):
        return []
    if _architecture_of(service.task.container.platform) == image:
        return [f"{service.key} is built for {image}, so its {others} hosts must emulate that"]
    if len(hosts) > 1:
        raise _mixed_hosts(service, hosts)
    raise _refusal(
        service,
        f"{service.task.image} is an image for {image} here, and its hosts are {others}; "
        f"build it and its base image for linux/{others}",
    )


def _architecture_of(platform: str) -> str:
    """A platform is OS/ARCHITECTURE[/VARIANT], or the architecture alone."""
    return docker_architecture(platform.lower().removeprefix("linux/").partition("/")[0])


def _mixed_hosts(service: Service, hosts: Collection[str]) -> BadInput:
    return _refusal(
        service,
        f"its hosts are {' and '.join(sorted(hosts))}, and an image from this machine suits only "
        "one kind; keep it to one with `pool`, `hosts` or a constraint, or push a multi-platform "
        "image yourself and pass --no-build",
    )


def _refusal(service: Service, message: str) -> BadInput:
    return BadInput(Problem(message, service.key, service.key))
