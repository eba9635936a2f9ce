"""Where the schedulers and ZooKeeper's voters run, for questions about the loss of hosts."""

from collections.abc import Collection
from typing import Final, NamedTuple

from serviced_sched.model.ensemble import Ensemble, spare_voters


class ControlPlane(NamedTuple):
    """A field is empty if it is not known, as with a snapshot file or an external ensemble."""

    schedulers: frozenset[str] = frozenset()  # the live ones
    voters: frozenset[str] = frozenset()  # the hosts of the managed ZooKeeper's voters
    failed_voters: frozenset[str] = frozenset()

    def loses_schedulers(self, gone: Collection[str]) -> bool:
        return bool(self.schedulers) and self.schedulers.issubset(gone)

    def loses_quorum(self, gone: Collection[str]) -> bool:
        left = self.voters.difference(self.failed_voters, gone)
        return bool(self.voters) and spare_voters(self.voters, left) < 0


UNKNOWN_CONTROL_PLANE: Final = ControlPlane()


def control_plane_of(schedulers: Collection[str], ensemble: Ensemble | None) -> ControlPlane:
    voters = [each for each in ensemble.members if each.id in ensemble.voters] if ensemble else []
    return ControlPlane(
        frozenset(schedulers),
        frozenset(each.host for each in voters),
        frozenset(each.host for each in voters if not each.is_up),
    )
