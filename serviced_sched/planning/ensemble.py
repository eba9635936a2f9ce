"""Decides which members of the managed ZooKeeper vote, and when one of them may restart."""

from collections.abc import Collection

from serviced_sched.model.ensemble import Ensemble, spare_voters
from serviced_sched.model.identity import Authority

# An even number survives no more failures than the odd one below it. More than five slow writes.
_SIZES = (1, 3, 5)


def wanted_members(ensemble: Ensemble, schedulers: Collection[str]) -> frozenset[int]:
    """Returns each scheduler's newest member. An older one is from before it joined again."""
    newest = {each.host: each.id for each in ensemble.members if each.host in schedulers}
    return frozenset(newest.values())


def next_voters(
    ensemble: Ensemble,
    wanted: frozenset[int],
    just_failed: frozenset[int] = frozenset(),
    leader: int = 0,
) -> tuple[int, ...]:
    """Returns the voters with which the ensemble survives the most failures.

    Only a member that is up becomes a voter. A voter that has just failed is given time to return,
    unless another must leave. The leader keeps its vote if it can, which saves an election.
    """
    voters, up = ensemble.voters, ensemble.up
    is_waiting = wanted.issuperset(voters) and not just_failed.isdisjoint(voters)
    if is_waiting or spare_voters(voters, up) < 0:
        return voters
    ranked = sorted(
        (each for each in wanted if each in up or each in voters),
        key=lambda each: (each not in up, each not in voters, each != leader, each),
    )
    choices = [tuple(sorted(ranked[:size])) for size in _SIZES if size <= len(ranked)]
    best = max(choices, key=lambda each: (spare_voters(each, up), len(each)), default=voters)
    return best if spare_voters(best, up) >= 0 else voters


def may_restart(ensemble: Ensemble, wanted: frozenset[int], member: int) -> bool:
    """Returns whether the quorum outlasts this member's restart. An only voter has no choice."""
    voters = ensemble.voters
    if ensemble.turn or not wanted.issuperset(voters):  # A voter that is leaving goes first.
        return False
    return voters == (member,) or spare_voters(voters, ensemble.up - {member}) >= 0


def can_adopt(authority: Authority, ensemble: Ensemble, wanted: frozenset[int]) -> bool:
    """Returns whether a member that took its files from this record would still reach the others.

    Every step of a rotation passes. A record that a restore has brought back may not.
    """
    trusts = [each.trust for each in ensemble.members if each.id in wanted]
    return all(
        trust.issuer in authority.ids and authority.signing in trust.trusted for trust in trusts
    )


def why_not_removable(ensemble: Ensemble, schedulers: Collection[str], host: str) -> str:
    """Returns why ZooKeeper cannot do without this host now, or an empty string if it can."""
    own = {each.id for each in ensemble.members if each.host == host}
    wanted = wanted_members(ensemble, schedulers) - own
    if own.isdisjoint(next_voters(ensemble, wanted)):
        return ""
    others = ", ".join(each.host for each in ensemble.members if each.id in wanted)
    fix = f"start ZooKeeper and the agent on {others}" if others else "join another scheduler"
    return f"no other member of ZooKeeper is up to take over from {host}; first {fix}"
