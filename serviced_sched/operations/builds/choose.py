"""Decides which build a tag means, from the answers of the hosts and the registry."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from serviced_sched.model.builds import (
    Names,
    RegistryAnswer,
    has_digest,
    includes_registry,
    is_built,
    short_digest,
)
from serviced_sched.model.errors import Blocked
from serviced_sched.model.service import Service
from serviced_sched.model.units import format_list

_NOT_ASKED = RegistryAnswer()


@dataclass(frozen=True)
class Evidence:
    """What is known about one service's image."""

    service: Service
    recorded: str  # the build that the service last ran under this name, if any
    names_by_host: Mapping[str, Names]  # only the hosts that have an image with this tag
    is_complete: bool  # whether every host answered
    registry: RegistryAnswer = _NOT_ASKED

    @property
    def common_names(self) -> Names:
        """The names that the image has on all those hosts. It is empty if their images differ."""
        first = next(iter(self.names_by_host.values()), ())
        return tuple(
            name
            for name in first
            if all(name in host_names for host_names in self.names_by_host.values())
        )


class Choice(NamedTuple):
    names: Names = ()  # If this is empty, the service keeps its recorded build.
    warning: str = ""


def needs_registry(evidence: Evidence) -> bool:
    """Returns whether to ask the registry about the tag."""
    return _prefers_registry_to_hosts(evidence) and not _runs_sent_image(evidence)


def _runs_sent_image(evidence: Evidence) -> bool:
    """Returns whether the tag stands for an image that the app has sent to the cluster.

    A name without a registry could match an unrelated image on Docker Hub.
    """
    task = evidence.service.task
    is_published = task.pull_policy == "always" or includes_registry(task.image)
    return is_built(evidence.recorded) and not is_published


def _prefers_registry_to_hosts(evidence: Evidence) -> bool:
    """An image that was built or loaded on the hosts is preferred to a registry's of that name."""
    task = evidence.service.task
    if task.pull_policy != "missing":
        return task.pull_policy == "always"
    if not any(map(_is_local_only, evidence.names_by_host.values())):
        return True
    if evidence.common_names and evidence.is_complete:
        return any(
            map(
                has_digest,
                (name for host_names in evidence.names_by_host.values() for name in host_names),
            )
        )
    # A name without a registry could match an unrelated image on Docker Hub.
    return has_digest(evidence.recorded) or (
        not evidence.common_names and includes_registry(task.image)
    )


def digest_to_verify(evidence: Evidence) -> str:
    """Returns a digest of the hosts' image that the registry must confirm, or an empty string.

    Docker's containerd image store gives a digest to every image, even to one that was built
    locally. So a digest proves that the image was pulled only if the registry knows it too.
    """
    common_names, published = evidence.common_names, evidence.registry.build
    is_different = (
        published
        and common_names
        and published not in common_names
        and not has_digest(common_names[0])
    )
    if is_different and evidence.service.task.pull_policy == "missing":
        return next(filter(has_digest, common_names), "")
    return ""


def choose_build(evidence: Evidence) -> Choice:
    """Chooses the build. Raises Blocked if the hosts have different images and nothing decides."""
    service, recorded, answer = evidence.service, evidence.recorded, evidence.registry
    if _runs_sent_image(evidence) and _prefers_registry_to_hosts(evidence):
        return Choice()
    if answer.build:
        matching = (
            host_names
            for host_names in evidence.names_by_host.values()
            if answer.build in host_names
        )
        return Choice((answer.build, *(name for host_names in matching for name in host_names)))
    # The hosts' image may be older than the recorded build, so it cannot replace the registry's.
    if answer.problem and has_digest(recorded):
        return _keep_recorded_build(service, recorded, answer.problem)
    if not evidence.names_by_host:
        is_unknown = recorded and not evidence.is_complete
        return (
            _keep_recorded_build(service, recorded, "its hosts did not answer")
            if is_unknown
            else Choice()
        )
    if not (common_names := evidence.common_names):
        raise Blocked(_format_disagreement(service, evidence.names_by_host))
    names = (
        *common_names,
        *(name for host_names in evidence.names_by_host.values() for name in host_names),
    )
    if answer.problem and service.task.pull_policy == "always" and recorded not in names:
        uses = f"{service.key} uses the hosts' build {short_digest(common_names[0])}"
        return Choice(names, f"{uses} of {service.task.image}: {answer.problem}")
    return Choice(names)


def _keep_recorded_build(service: Service, build: str, problem: str) -> Choice:
    kept = f"{service.key} keeps build {short_digest(build)}"
    return Choice((), f"{kept}, as {service.task.image} could not be checked: {problem}")


def _format_disagreement(service: Service, names_by_host: Mapping[str, Names]) -> str:
    hosts = defaultdict(list)
    for host, names in sorted(names_by_host.items()):
        hosts[names[0]].append(host)
    where = "; ".join(
        f"{short_digest(build)} on {format_list(group)}" for build, group in hosts.items()
    )
    return (
        f"{service.key}: hosts hold different images as {service.task.image} ({where}), so nothing "
        "was changed. Load the same image on each, remove the wrong tags, or use a registry"
    )


def _is_local_only(names: Names) -> bool:
    return not any(map(has_digest, names))
