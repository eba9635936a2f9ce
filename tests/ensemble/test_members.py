"""The managed ZooKeeper grows, shrinks and survives failures, and loses no write on the way."""

import time

import pytest
from msgspec.structs import replace

from serviced_sched.agent.ensemble.stored import AUTHORITY
from serviced_sched.agent.ensemble.transaction_log import last_transaction
from serviced_sched.model.identity import Trust, advance_rotation
from serviced_sched.security.certificates import new_ca
from serviced_sched.store import layout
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


def test_any_one_of_three_members_may_fail(schedulers):
    schedulers.grow("abc")
    writer = schedulers.writer()
    for name in "abc":
        schedulers[name].crash()
        writer.check()
        assert schedulers.wait_for("abc", down=name).failures_survived == 0
        schedulers[name].start()
        assert schedulers.wait_for("abc").failures_survived == 1
    writer.check()


def test_a_member_outlives_its_agent_and_an_agent_restarts_its_member(schedulers):
    host = schedulers.create("a")
    writer, process_id = schedulers.writer(), host.folder.process_id()
    host.stop_agent()
    host.start()
    writer.check()
    assert host.folder.process_id() == process_id
    host.kill_member()
    writer.check()
    assert host.folder.process_id() not in (None, process_id)


def test_a_members_files_give_its_last_transaction(schedulers):
    host = schedulers.create("a")
    schedulers.wait_for("a")
    host.keeper._loop.stop()
    before = last_transaction(host.folder.data_files())
    for size in 1, 100_000, 1:
        schedulers.write(f"written/{size}", bytes(size))
    after = last_transaction(host.folder.data_files())
    assert before + 3 <= after <= before + 6  # It makes folders too.


def test_a_spare_member_takes_the_vote_of_one_that_stays_down(schedulers):
    schedulers.grace = 1
    schedulers.grow("abcd")
    writer = schedulers.writer()
    schedulers["a"].crash()
    assert schedulers.wait_for("bcd", "a", down="a").failures_survived == 1
    schedulers["b"].crash()
    writer.check()
    schedulers["a"].start()  # It still believes that it votes.
    schedulers.wait_for("acd", "b", down="b")
    writer.check()


def test_all_members_start_again_after_a_power_cut(schedulers):
    schedulers.grow("abc")
    writer = schedulers.writer()
    writer.check()
    for name in "abc":
        schedulers[name].crash()
    for name in "cba":
        schedulers[name].start()
    writer.check()
    schedulers.wait_for("abc")


def test_a_host_that_lost_its_disk_joins_again_at_the_same_address(schedulers):
    schedulers.grow("abc")
    writer, lost = schedulers.writer(), schedulers["c"]
    port = lost.folder.load().own.port
    lost.crash()
    assert schedulers.join("c", port=port).id == 4
    assert schedulers.wait_for("abc").voters == (1, 2, 4)
    writer.check()


def test_members_change_their_ca_and_lose_no_write(schedulers):
    schedulers.grow("abc")
    writer, keyring, old = schedulers.writer(), schedulers.issuer.keyring, schedulers.stored()
    ca = new_ca("zookeeper", keyring, time.time(), old.authority.signer)
    authority = replace(old.authority, cas=(*old.authority.cas, ca))
    for expected in (
        Trust(old.authority.signing, authority.ids),
        Trust(ca.id, authority.ids),
        Trust(ca.id, (ca.id,)),
    ):
        schedulers.write(AUTHORITY, layout.encode(authority))

        def is_loaded(ensemble, expected=expected):
            return len(ensemble.up) == 3 and {m.trust for m in ensemble.members} == {expected}

        members = schedulers.wait(is_loaded).members
        authority = advance_rotation(authority, [member.trust for member in members])
        writer.check()
