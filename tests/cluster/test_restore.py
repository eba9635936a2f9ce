"""ZooKeeper is wiped, or goes back in time, while the agents' containers must keep running."""

import json
import shutil

import pytest

from serviced_sched.cli import backups
from serviced_sched.store import layout
from serviced_sched.store.interface import Put, folder_of
from serviced_sched.store.sqlite import SqliteDatabase
from tests.support.local import IDLE, Machine
from tests.support.waiting import until

pytestmark = pytest.mark.full

SESSION = 4


class Scenario:
    """Hosts a and b run more instances, and newer ones, than when the backup was taken."""

    def __init__(self, folder, server, cluster, service):
        self.server, self.cluster, self.file = server, cluster, folder / "backup"
        self._data, self._saved_data = folder / "zookeeper" / "data", folder / "saved"
        self.a = cluster.launch("a", session_timeout=SESSION)
        self.b = cluster.launch("b", role="worker", session_timeout=SESSION)
        cluster.join(self.a, self.b)
        quick = {"stop_grace_period": "0s", "strategy": "prefer-separate"}
        self.older = [service("web", instances=2, **quick), service("api", **quick)]
        self.newer = [
            service("web", instances=3, **quick),
            service("api", environment={"RELEASE": "2"}, **quick),
            service("cache", **quick),
        ]
        self.app = cluster.deploy(*self.older)
        self.backed_up = cluster.docker.running(self.app)
        self.file.write_bytes(cluster.client.backup())
        shutil.copytree(self._data, self._saved_data)  # as a snapshot of its disk would be
        cluster.deploy(*self.newer, app=self.app)
        until(lambda: len(cluster.docker.containers(self.app)) == 5, what="the old api to go")
        self.running = cluster.docker.running(self.app)
        assert {container.host for container in self.running} == {"a", "b"}

    def wipe(self, *, copy_back=False):
        self.server.stop()
        self.server.wipe()
        if copy_back:
            shutil.copytree(self._saved_data, self._data)
        self.server.start()

    def restore(self, *flags, status=0):
        place = ("--zookeeper", self.server.address, "--root", self.cluster.root)
        return self.cluster.run("restore", self.file, *place, *flags, via=self.a, status=status)

    def check_adopted(self):
        """Checks that the restored cluster knows every container, and has touched none."""
        cluster = self.cluster
        cluster.join(self.a, self.b)

        def all_are_known():
            rows = cluster.client.instances("web", "api")
            listed = {row["container"] for row in rows if row["state"] == "running"}
            assert listed == {each.id for each in self.running if each.service != "cache"}
            # The backup does not define the cache.
            assert sum(host["instances"] for host in cluster.client.hosts()) == len(self.running)
            return True

        until(all_are_known, 30, "the containers to be adopted")
        assert cluster.client.status()["brake"]
        assert cluster.docker.containers(self.app) == self.running

    def check_cluster_continues(self, restarted=()):
        """Checks that applying the newer files and releasing the brake replaces nothing.

        The exception is a container that is newer than the backup, on a host whose agent has
        restarted. That agent no longer knows the container's definition.
        """
        cluster = self.cluster
        self.check_adopted()
        cluster.apply(*self.newer, app=self.app)
        cluster.client.release_brake()
        cluster.settle(self.app)
        cluster.client.scale("cache", 2)  # which shows that the leader acts again
        cluster.settle(self.app)
        kept = {c for c in self.running if c.host not in restarted or c in self.backed_up}
        assert kept <= set(cluster.docker.running(self.app))
        slots = sorted([("cache", 1), *(each[:2] for each in self.running)])
        until(lambda: [each[:2] for each in cluster.docker.containers(self.app)] == slots)


@pytest.fixture
def scenario(tmp_path, cluster, service):
    return Scenario(tmp_path, cluster.zookeeper, cluster, service)


def test_an_older_backup_in_a_wiped_zookeeper_kills_nothing(scenario):
    scenario.wipe()
    until(lambda: all("no longer holds" in agent.log() for agent in (scenario.a, scenario.b)))
    scenario.restore()
    scenario.check_cluster_continues()


def test_an_older_backup_kills_nothing_even_if_the_agents_were_down_meanwhile(scenario):
    scenario.wipe()
    scenario.a.kill()
    scenario.b.kill()
    scenario.restore()
    scenario.a.start()
    scenario.b.start()
    scenario.check_cluster_continues(restarted=("a", "b"))


def test_a_restarted_agent_refuses_a_wiped_store_and_the_nightly_backup_stays(scenario):
    cluster, good = scenario.cluster, scenario.file.read_bytes()
    lost = cluster.client.status()["cluster"]
    nightly = (
        "backup",
        scenario.file,
        "--zookeeper",
        scenario.server.address,
        "--root",
        cluster.root,
    )
    scenario.wipe()
    scenario.a.stop()
    assert scenario.a.start().exit_status() == 2
    assert "`restore` a backup" in scenario.a.log().splitlines()[-1]
    assert "holds no cluster" in cluster.run(*nightly, via=scenario.b, status=1).stderr

    scenario.a.flags["leave_cluster"] = lost
    scenario.a.start().wait_until_ready()
    created = cluster.client.status()["cluster"]
    assert (cluster.client.services(), scenario.b.get("/readyz").status_code) == ([], 503)
    assert f"is a backup of cluster {lost}" in cluster.run(*nightly, status=1).stderr
    assert scenario.file.read_bytes() == good

    assert (
        "created it after the store was wiped, add --replace" in scenario.restore(status=1).stderr
    )
    assert json.loads(scenario.restore("--replace", "-o", "json").stdout)["restart"] == ["a"]

    scenario.a.stop()
    scenario.a.flags["leave_cluster"] = created
    scenario.a.start()
    scenario.check_cluster_continues(restarted=("a",))


def test_one_agent_on_old_zookeeper_files_starts_no_second_container(tmp_path, cluster, service):
    agents = {agent.name: agent for agent in cluster.start("a", "b", session_timeout=SESSION)}
    app = cluster.deploy(service("db", on_disconnect="wait", stop_grace_period="0s"))
    [first], data = cluster.docker.running(app), tmp_path / "zookeeper" / "data"
    shutil.copytree(data, tmp_path / "saved")
    cluster.run("drain", first.host, "--wait")
    until(lambda: first.id not in [each.id for each in cluster.docker.containers(app)])
    moved = cluster.docker.containers(app)
    for agent in agents.values():
        agent.stop()
    cluster.zookeeper.stop()
    cluster.zookeeper.wipe()
    shutil.copytree(tmp_path / "saved", data)
    cluster.zookeeper.start()

    client = agents[first.host].start().wait_until_ready().client

    until(lambda: [row["state"] for row in client.instances()] == ["pending"], what="its offer")
    assert [row["cause"] for row in client.status()["brake"]] == ["restored"]
    assert cluster.docker.containers(app) == moved


@pytest.mark.parametrize("restarted", [False, True])
def test_restoring_zookeepers_own_data_folder_kills_nothing(scenario, restarted):
    if restarted:
        scenario.a.kill()
        scenario.b.kill()
    scenario.wipe(copy_back=True)
    if restarted:
        scenario.a.start()
        scenario.b.start()
    scenario.check_cluster_continues(restarted=("a", "b") if restarted else ())


def test_a_live_cluster_rolls_back_only_once_the_brake_is_released(scenario):
    cluster = scenario.cluster
    scenario.restore("--replace")
    scenario.check_adopted()

    cluster.client.release_brake()

    def older_api_runs():
        apis = cluster.docker.running(scenario.app, "api")
        return len(apis) == 1 and apis[0] not in scenario.running

    until(older_api_runs)
    webs = [each for each in scenario.running if each.service == "web"]
    until(lambda: cluster.docker.containers(scenario.app, "web") == webs[:2])


def test_every_kind_of_record_goes_from_up_to_zookeeper_and_works_there(tmp_path, cluster):
    reader = {"name": "reader", "command": 'echo "$PW" | tr a-z A-Z; exec sleep 600'}
    reader["secrets"] = [{"source": "pw", "environment": "PW"}]
    with Machine(tmp_path) as machine:
        up = machine.up("--data-dir", "d", "--hosts", 2)
        client = machine.client
        client.set_secret("shop", "pw", "hunter")
        for instances in (2, 1):
            services = [IDLE | reader | {"instances": instances}]
            client.apply({"app": "shop", "services": services, "pools": [{"name": "edge"}]})
        client.set_grant("other", instances=3)
        client.add_schedule("leap", "stop", app="shop", cron="0 3 29 2 *")
        viewer = client.create_token("viewer", "viewer")["token"]
        until(lambda: client.services()[0]["settled"])
        up.signal()
        # Every kind of record is included, even one that this cluster did not use.
        database = SqliteDatabase(tmp_path / "d" / "store.sqlite")
        database.connect().commit(
            [Put(f"{each}/corrupt", b"\xff", None) for each in layout.FOLDERS]
        )
        database.close()

        place = ("--zookeeper", cluster.zookeeper.address, "--root", cluster.root)
        machine.run("backup", "first", "--data-dir", "d")
        machine.run("restore", "first", *place)
        machine.run("backup", "second", *place)

    first, second = (backups.load_backup(str(tmp_path / name)) for name in ("first", "second"))
    assert set(map(folder_of, first.records)) == set(layout.FOLDERS)
    assert second.records == first.records | {layout.RESTORED: b"{}"}
    stored = cluster.store.read(first.records)
    assert {key: record.data for key, record in stored.items()} == first.records

    key = tmp_path / "d" / "secret-key"
    agent, _ = cluster.start("host-1", "host-2", runtime="process", secret_key_file=key)
    cluster.client.release_brake()
    until(lambda: "HUNTER" in cluster.run("logs", "reader").stdout)
    assert agent.get("/v1/whoami", viewer).json()["name"] == "viewer"
