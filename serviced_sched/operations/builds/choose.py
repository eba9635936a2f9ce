"""Which build a tag stands for, given what the hosts and the registry have said."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from serviced_sched.model.builds import Names, RegistryAnswer, has_digest, short_digest
from serviced_sched.model.errors import Blocked
from serviced_sched.model.service import Service
from serviced_sched.model.units import format_list

_NOT_ASKED = RegistryAnswer()


@dataclass(frozen=True)
class Evidence:
    service: Service
    recorded: str  # the build that the service last ran under this name, if any
    held: Mapping[str, Names]  # by host, for the hosts that have an image with this name
    is_complete: bool  # whether every host answered
    registry: RegistryAnswer = _NOT_ASKED

    @property
    def agreed(self) -> Names:
        """The names that the image has on all those hosts; empty if they hold different ones."""
        first = next(iter(self.held.values()), ())
        return tuple(name for name in first if all(name in own for own in self.held.values()))


class Choice(NamedTuple):
    names: Names = ()  # empty: the service keeps its recorded build
    warning: str = ""


def needs_registry(evidence: Evidence) -> bool:
    """An image that was built or loaded on the hosts comes before a registry's of that name."""
    task = evidence.service.task
    if task.pull_policy != "missing":
        return task.pull_policy == "always"
    if not any(map(_is_local_only, evidence.held.values())):
        return True
    if evidence.agreed and evidence.is_complete:
        return any(map(has_digest, (name for own in evidence.held.values() for name in own)))
    # A name with no registry in it would lead to a stranger's image on Docker Hub.
    return has_digest(evidence.recorded) or (not evidence.agreed and _names_registry(task.image))


def doubtful_digest(evidence: Evidence) -> str:
    """A digest that the hosts list, but that shows a pull only if the registry knows it too.

    Docker's containerd image store gives one to every image, also to those that were built there.
    """
    agreed, published = evidence.agreed, evidence.registry.build
    is_rival = published and agreed and published not in agreed and not has_digest(agreed[0])
    if is_rival and evidence.service.task.pull_policy == "missing":
        return next(filter(has_digest, agreed), "")
    return ""


def choose(evidence: Evidence) -> Choice:
    """Raises Blocked if nothing says which of the hosts' different images is meant."""
    service, recorded, answer = evidence.service, evidence.recorded, evidence.registry
    if answer.build:
        same = (own for own in evidence.held.values() if answer.build in own)
        return Choice((answer.build, *(name for own in same for name in own)))
    # The hosts' tag may be older than the recorded build, so it cannot stand in for the registry.
    if answer.problem and has_digest(recorded):
        return _kept(service, recorded, answer.problem)
    if not evidence.held:
        is_unknown = recorded and not evidence.is_complete
        return _kept(service, recorded, "its hosts did not answer") if is_unknown else Choice()
    if not (agreed := evidence.agreed):
        raise Blocked(_disagreement(service, evidence.held))
    names = (*agreed, *(name for own in evidence.held.values() for name in own))
    if answer.problem and service.task.pull_policy == "always" and recorded not in names:
        uses = f"{service.key} uses the hosts' build {short_digest(agreed[0])}"
        return Choice(names, f"{uses} of {service.task.image}: {answer.problem}")
    return Choice(names)


def _kept(service: Service, build: str, problem: str) -> Choice:
    kept = f"{service.key} keeps build {short_digest(build)}"
    return Choice((), f"{kept}, as {service.task.image} could not be checked: {problem}")


def _disagreement(service: Service, held: Mapping[str, Names]) -> str:
    hosts = defaultdict(list)
    for host, names in sorted(held.items()):
        hosts[names[0]].append(host)
    where = "; ".join(
        f"{short_digest(build)} on {format_list(own)}" for build, own in hosts.items()
    )
    return (
        f"{service.key}: hosts hold different images as {service.task.image} ({where}), so nothing "
        "was changed. Load the same image on each, remove the wrong tags, or use a registry"
    )


def _is_local_only(names: Names) -> bool:
    return not any(map(has_digest, names))


def _names_registry(image: str) -> bool:
    first, slash, _ = image.partition("/")
    return bool(slash) and ("." in first or ":" in first or first == "localhost")
