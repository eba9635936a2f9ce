"""Which members of the managed ZooKeeper vote, and when one may restart or leave."""

from itertools import product

import pytest
from msgspec.structs import replace

from serviced_sched.model.ensemble import Ensemble, ZooKeeperMember, spare_voters
from serviced_sched.planning.ensemble import (
    may_restart,
    next_voters,
    wanted_members,
    why_not_removable,
)


def ids(hosts):
    return frozenset(ord(host) - ord("a") + 1 for host in hosts)


def ensemble(voters, observers="", down=""):
    members = [
        ZooKeeperMember(*ids(host), host, "10.0.0.1", 4984, is_up=host not in down)
        for host in sorted(voters + observers)
    ]
    return Ensemble(tuple(members), members[-1].id, tuple(sorted(ids(voters))))


@pytest.mark.parametrize(
    ("before", "removed", "after"),
    [
        (ensemble("a", "b"), "", "a"),  # Two voters would stop when either failed.
        (ensemble("a", "bc"), "", "abc"),
        (ensemble("a", "bc", down="c"), "", "a"),
        (ensemble("abc", "d"), "", "abc"),
        (ensemble("abc", "def"), "", "abcde"),
        (ensemble("abc", down="a"), "", "abc"),
        (ensemble("abc", "d", down="a"), "", "bcd"),
        (ensemble("abcde", down="ab"), "", "cde"),
        (ensemble("abc", "d"), "a", "bcd"),
        (ensemble("abc"), "a", "b"),
        (ensemble("abcde"), "e", "abc"),
        (ensemble("a", "b"), "a", "b"),
        (ensemble("a", "b", down="b"), "a", "a"),
        (ensemble("abc", "de", down="ab"), "", "abc"),  # It has no quorum to change with.
    ],
)
def test_the_next_voters(before, removed, after):
    wanted = frozenset(member.id for member in before.members) - ids(removed)
    assert frozenset(next_voters(before, wanted)) == ids(after)


def test_no_change_makes_the_ensemble_less_available_and_changes_come_to_an_end():
    for states in product(("voter", "failed voter", "observer", "failed observer"), repeat=6):
        hosts = dict(zip("abcdef", states, strict=True))
        voters = "".join(host for host, state in hosts.items() if "voter" in state)
        if len(voters) not in (1, 3, 5):
            continue
        down = "".join(host for host, state in hosts.items() if "failed" in state)
        before = ensemble(voters, "".join(hosts.keys() - set(voters)), down)
        chosen = next_voters(before, ids(hosts))
        assert len(chosen) in (1, 3, 5)
        assert spare_voters(chosen, before.up) >= spare_voters(before.voters, before.up)
        assert before.up.issuperset(set(chosen) - set(before.voters))
        assert next_voters(replace(before, voters=chosen), ids(hosts)) == chosen


def test_a_voter_that_has_just_failed_keeps_its_vote_for_a_while():
    before = ensemble("abc", "d", down="a")
    assert next_voters(before, ids("abcd"), just_failed=ids("a")) == before.voters


def test_the_leader_keeps_its_vote_when_the_ensemble_shrinks():
    assert next_voters(ensemble("abc"), ids("bc"), leader=3) == (3,)


def test_only_the_newest_member_of_a_host_is_wanted():
    again = ensemble("abc").with_member(ZooKeeperMember(4, "a", "10.0.0.1", 4984))
    assert wanted_members(again, "ab") == {2, 4}


def test_a_member_restarts_only_if_the_quorum_lasts_without_it():
    assert may_restart(ensemble("abc"), ids("abc"), 1)
    assert may_restart(ensemble("a"), ids("a"), 1)
    assert may_restart(ensemble("abc", "d", down="b"), ids("abcd"), 4)
    assert not may_restart(ensemble("abc", down="b"), ids("abc"), 1)
    assert not may_restart(replace(ensemble("abc"), turn=2), ids("abc"), 1)
    assert not may_restart(ensemble("abc"), ids("ab"), 1)


def test_a_voter_is_removable_only_if_another_member_can_take_over():
    assert not why_not_removable(ensemble("abc", down="c"), "abc", "a")
    assert not why_not_removable(ensemble("a", "b"), "ab", "a")
    assert "start ZooKeeper and the agent on b" in why_not_removable(
        ensemble("a", "b", down="b"), "ab", "a"
    )


def test_how_many_failures_an_ensemble_survives():
    cases = ensemble("a", "b"), ensemble("abc"), ensemble("abc", down="a"), ensemble("abcde")
    assert [each.failures_survived for each in cases] == [0, 1, 0, 2]
