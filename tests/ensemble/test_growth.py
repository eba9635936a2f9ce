"""The managed ZooKeeper grows, shrinks and survives failures, and loses no write on the way."""

import pytest

from tests.ensemble.schedulers import PATIENCE
from tests.support.waiting import until

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]


def test_it_grows_to_three_and_five_voters_and_shrinks_to_one(schedulers):
    first = schedulers.create("a")
    writer = schedulers.writer()
    session = until(lambda: first.store._session._session)
    steps = ("b", "a", "b"), ("c", "abc", ""), ("d", "abc", "d"), ("e", "abcde", "")
    for name, voters, observers in steps:
        schedulers.join(name)
        schedulers.wait_for(voters, observers)
        writer.check()
    until(lambda: len(first.folder.load().servers) == 5)
    assert first.store._session._session == session

    for name, voters, members in ("a", 3, 4), ("b", 3, 3), ("c", 1, 2), ("d", 1, 1):
        schedulers.remove(name)
        host = schedulers[name]
        until(lambda: host.keeper.refusal, PATIENCE)  # noqa: B023
        assert not host.zookeeper.is_running
        ensemble = schedulers.wait(lambda e: len(e.up) == len(e.members) == members)  # noqa: B023
        assert len(ensemble.voters) == voters
        writer.check()
    assert schedulers.join("f").id == 6
