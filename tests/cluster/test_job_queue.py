"""Several long operations at once, while a client counts the containers that answer it."""

from collections import Counter
from contextlib import ExitStack

import pytest

from tests.support.availability import HEALTHCHECK, SERVER, answers, polled
from tests.support.local import Machine
from tests.support.waiting import until

INSTANCES = 3
MINIMUM = 2


@pytest.mark.timeout(400)  # its wait for the jobs alone may take the usual limit
def test_a_drain_two_rollouts_and_a_rebalance_outlive_their_leader(cluster, service):
    def web(version):
        return service(
            "web",
            SERVER,
            instances=INSTANCES,
            memory="64M",
            ports=[8080],
            environment={"VERSION": version},
            healthcheck=HEALTHCHECK,
            min_available=MINIMUM,
            update_config={"parallelism": 0, "monitor": 0},  # only min_available limits the update
        )

    def states():
        return [job["state"] for job in client.jobs()]

    def running():
        return {each for app in apps for each in cluster.docker.running(app)}

    cluster.add_hosts(*"abcd")
    # Calls go to a worker, since an agent abandons a call after half of its session timeout.
    workers = [cluster.launch(name, role="worker", memory="512M") for name in "abcd"]
    # The schedulers are not workers, so every container can still be replaced after one is killed.
    schedulers = [cluster.launch(n, role="scheduler", session_timeout=4) for n in ("s1", "s2")]
    cluster.join(*schedulers, *workers)
    client = cluster.client
    client.cordon("c"), client.cordon("d")
    apps = [cluster.apply(web("1")) for _ in range(3)]
    updated = apps[:2]  # an update takes its instances off the host, so the third is for the drain
    for app in apps:
        cluster.settle(app)
    before = running()

    with ExitStack() as stack:
        counts = [stack.enter_context(polled(cluster, app)) for app in apps]
        freeze = client.add_filter("pause")["id"]  # so that all four begin together
        jobs = [client.apply({"app": app, "services": [web("2")]})["jobs"][0] for app in updated]
        jobs += [client.drain("a")["job"], client.rebalance()["job"]]
        client.uncordon("c"), client.uncordon("d")
        client.remove_filter(freeze)
        until(lambda: running() - before, what="the first successor")
        (leader := cluster.leader()).kill()
        assert states() == ["running", "running", "waiting", "waiting"]
        until(lambda: all(job["ended"] for job in client.jobs()), 180, "the jobs to end")

    assert states() == ["done"] * 4
    assert {leader, cluster.leader()} == set(schedulers)
    # The count is exactly the minimum, which shows that the client saw instances go down.
    assert min(map(min, counts)) == MINIMUM
    assert [answers(cluster, app) for app in apps] == [[version] * INSTANCES for version in "221"]
    assert Counter(each.host for each in running()) == {"b": 3, "c": 3, "d": 3}
    messages = Counter(e["message"].split(":")[0] for e in client.events()["events"])
    for job in map(client.job, jobs):
        name = f"{job['kind']} {job['id']}"
        assert (messages[f"{name} is running"], messages[f"{name} is done"]) == (1, 1)
        assert job["done"] == job["total"] > 0
    *rollouts, drain, rebalance = map(client.job, jobs)
    assert max(job["ended"] for job in rollouts) <= drain["started"]
    assert drain["ended"] <= rebalance["started"]


@pytest.mark.full
def test_init_sets_a_cluster_up_before_or_after_its_first_agent(cluster, tmp_path):
    zookeeper = cluster.zookeeper
    config = tmp_path / "agent.yaml"
    config.write_text(f"zookeeper: {zookeeper.address}\nroot: {cluster.root}-other\npool: p\n")
    with Machine(tmp_path / "machine") as machine:
        machine.folder.mkdir()
        flags = "--zookeeper", zookeeper.address, "--root", cluster.root
        machine.run("init", *flags, "--predictive-queue", "no")
        variables = {"SERVICED_SCHED_ZOOKEEPER": flags[1], "SERVICED_SCHED_ROOT": cluster.root}
        machine.run("init", "--predictive-queue", "yes", status=1, **variables)
        first, other = cluster.join(
            cluster.launch("a", role="scheduler"),
            cluster.launch("b", role="scheduler", root=f"{cluster.root}-other"),
        )
        assert first.client.settings()["predictive-queue"] is False
        machine.run(
            "init",
            "--server",
            other.url,
            "--max-running-jobs=3",
            SERVICED_SCHED_TOKEN=cluster.token,
        )
        assert machine.json("init", "--config", config)["max-running-jobs"] == 3
