"""Which Docker networks a container is on without the cluster network, and under which names."""

from collections.abc import Iterator
from typing import NamedTuple

from serviced_sched.model.names import split_key
from serviced_sched.model.network import DEFAULT_NETWORK, NetworkUse
from serviced_sched.model.task import Task
from serviced_sched.runtime.docker.container import PREFIX
from serviced_sched.runtime.interface import CopyRef, RuntimeFailure


class LocalBridge(NamedTuple):
    stem: str  # its Docker network's name, before the host and the cluster
    network: str  # the id of the network that it stands for
    app: str  # empty if it is shared
    internal: bool
    aliases: tuple[str, ...]  # of the container


def local_bridges(ref: CopyRef, task: Task) -> list[LocalBridge]:
    """The container is created on the first, which leads outside if any does."""
    bridges = [bridge for use in task.network_uses for bridge in _bridges_for(ref, task, use)]
    bridges.sort(key=lambda bridge: (bridge.internal, not bridge.app))
    if task.ports and bridges[0].internal:
        raise RuntimeFailure(
            "without the cluster network, Docker publishes no port of a container whose networks "
            "are all internal; add a network that is not internal, or remove its ports"
        )
    return bridges


def _bridges_for(ref: CopyRef, task: Task, use: NetworkUse) -> Iterator[LocalBridge]:
    """Docker cannot change `internal` on a network, so that is a part of its name.

    A shared network is two bridges. The app's own gives the way out, so that apps may disagree on
    `internal`. The common one is internal and sorts last, so that Docker looks for a name among
    the app's own services first.
    """
    app, service = split_key(ref.service)
    names = dict.fromkeys((service, f"{app}_{service}", *task.aliases, *use.aliases))
    aliases = tuple(prefix + name for prefix in ("", "tasks.", f"{ref.slot}.") for name in names)
    owner, kind = use.owner or app, "internal" if use.internal else "app"
    if use.shared:
        yield LocalBridge(f"{PREFIX}-shared.{use.name}", use.id(app), "", True, aliases)
        stem = f"{PREFIX}-{kind}-shared.{app}.{use.name}"
    elif use.name == DEFAULT_NETWORK and not use.internal:
        stem = f"{PREFIX}.{owner}"
    else:
        stem = f"{PREFIX}-{kind}.{owner}.{use.name}"
    yield LocalBridge(stem, use.id(app), owner, use.internal, aliases)
