"""Moves data between hosts with separate Docker daemons, while it is being written."""

import json
import re
from contextlib import closing, suppress

import pytest

from serviced_sched.client import Unreachable
from serviced_sched.model.assignment import HostAssignments
from serviced_sched.store import layout
from serviced_sched.store.interface import StoreUnavailable
from tests.examples.shop import set_up_for_shop
from tests.support.waiting import until

COUNTER = """
    trap 'exit 0' TERM
    n=$(cat /data/rows | wc -l)
    while true; do n=$((n + 1)); echo $n >> /data/rows; sleep 0.05; done
"""
WRITER = """
    services:
      db:
        deploy: {placement: {constraints: [node.hostname != a]}}
      writer:
        build: ./db
        init: true
        healthcheck: {disable: true}
        secrets: [db_password]
        networks: [back]
        depends_on: [db]
        deploy: {placement: {constraints: [node.hostname == a]}}
        environment: {PGHOST: db, PGUSER: shop, PGCONNECT_TIMEOUT: "2"}
        command:
          - sh
          - -c
          - |
            export PGPASSWORD=$$(cat /run/secrets/db_password)
            until psql -c 'create table if not exists rows (n int, filler text)'; do sleep 1; done
            for n in $$(seq 1000000); do
              insert="insert into rows values ($$n, repeat('x', 1000))"
              timeout 5 psql -qc "$$insert" 2>/dev/null && echo "acknowledged $$n"
              sleep 0.1
            done
"""


def states(testbed, name):
    rows = (row for row in testbed.client.volumes() if row["name"] == name)
    return sorted((row["host"], row["state"]) for row in rows)


def test_a_drain_carries_a_volume_that_is_being_written(secure_testbed):
    testbed = secure_testbed
    testbed.add_hosts("a", "w")
    testbed.bootstrap("a")
    service = {"name": "db", "image": "box:1", "command": ["sh", "-c", COUNTER]}
    service |= {"volumes": ["data:/data"], "update_config": {"monitor": 0}}
    app = testbed.apply(service)
    testbed.join_hosts("w")
    testbed.settle(app)
    [old] = testbed.docker.running(app)
    testbed.docker.execute(
        old, "dd if=/dev/urandom of=/data/big bs=1M count=8; chown 7:8 /data/big"
    )
    describe = "md5sum /data/big; stat -c '%u %g %Y' /data/big"
    before = testbed.docker.execute(old, describe)

    plan = json.loads(testbed.run("drain", old.host, "--wait", "-o", "json").stdout)
    assert 8 << 20 <= plan["data"][0]["bytes"] < 9 << 20
    [new] = testbed.docker.running(app)
    assert testbed.docker.execute(new, describe) == before
    source = testbed.hosts[old.host]
    folder = source.docker.volumes.get(f"serviced-sched.{old.host}.{app}.data").attrs["Mountpoint"]
    left = source.run("cat", f"{folder}/rows").split()
    rows = testbed.docker.execute(new, "cat /data/rows").split()
    assert len(rows) > len(left) > 0
    assert rows == [str(n + 1) for n in range(len(rows))]
    assert dict(states(testbed, "data")) == {old.host: "old", new.host: "in use"}

    testbed.run("volume", "remove", "data", "--old", "--yes")
    assert source.docker.volumes.list() == []


@pytest.mark.full
@pytest.mark.timeout(2400)
def test_the_shops_database_keeps_every_row_whoever_dies_at_each_step(secure_testbed, laptop):
    testbed = secure_testbed
    workers = {agent.name: agent for agent in set_up_for_shop(testbed, laptop, "w", "x")}
    laptop.write({"compose.override.yaml": WRITER})
    laptop.run("apply", ".", "--wait")
    [writer] = testbed.docker.running("shop", "writer")

    def acknowledged():
        return set(re.findall(r"acknowledged (\d+)\n", testbed.docker.output(writer)))

    def stage(store):
        keys = [layout.key(layout.ASSIGNMENTS, name) for name in workers]
        with suppress(StoreUnavailable):
            for record in store.read(keys).values():
                for each in layout.decode(record.data, HostAssignments).volumes:
                    if each.transfer and not each.id.move:
                        return each.transfer.stage
        return None

    def ask(question):
        with suppress(Unreachable):
            return question(testbed.client)
        return None

    def kill_and_restart(victim, source, target):
        if victim == "leader":
            leader.kill()
            names = (None, leader.name)
            until(lambda: ask(lambda c: c.status()["leader"]) not in names, 90, "another leader")
            leader.start().wait_until_ready()
        else:
            (agent := workers[source if victim == "source" else target]).crash()
            agent.host.reboot()
            agent.start().wait_until_ready()

    def drain(store, victim, at):
        [db] = testbed.docker.running("shop", "db")
        [source], [target] = {db.host}, workers.keys() - {db.host}
        job = testbed.client.drain(source, bandwidth=20 << 20)["job"]
        if victim:
            until(lambda: stage(store) == at, 180, f"the stage {at}")
            kill_and_restart(victim, source, target)
        until(lambda: ask(lambda c: c.job(job)["ended"]), 300, "the drain to end")
        assert testbed.client.job(job)["state"] == "done", (victim, at, testbed.client.job(job))
        assert states(testbed, "pgdata") == sorted([(source, "old"), (target, "in use")])

        earlier = acknowledged()
        wanted = until(lambda: (now := acknowledged()) > earlier and now, 60, "a new write")
        [db] = testbed.docker.running("shop", "db", target)
        stored = testbed.docker.execute(db, "psql -U shop -Atc 'select n from rows'").split()
        assert wanted - set(stored) == set(), (victim, at)
        testbed.client.uncordon(source)
        testbed.run("volume", "remove", "pgdata", "--old", "--yes")

    until(acknowledged)
    with closing(testbed.open_store()) as store:
        drain(store, None, None)
        for at in ("copy", "stop", "final", "start"):
            for victim in ("source", "target", "leader"):
                leader = testbed.leader()
                drain(store, victim, at)
