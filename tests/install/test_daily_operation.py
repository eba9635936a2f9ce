"""An operator's ordinary tasks, from a laptop whose project folder no host can see."""

import json
from contextlib import suppress

import pytest

from serviced_sched.client import Unreachable
from tests.examples.shop import set_up_for_shop
from tests.support.docker_view import page_at
from tests.support.waiting import until

SMALL_PROJECT = {
    "compose.yaml": """
        name: site
        services:
          web:
            build: .
            command: sh -c 'echo "release $$(cat /release)"; exec httpd -f -p 8080 -h /www'
            init: true
            volumes: ["./pages:/www:ro"]
            x-serviced-sched: {host: w, update_config: {monitor: 0}}
          fetch:
            image: box:1
            command: sh -c 'until wget -qO- web:8080/page; do sleep 0.1; done'
            x-serviced-sched: {host: a, batch: {completions: 2, parallelism: 2}}
    """,
    "Dockerfile": "FROM box:1\nCOPY release /release\n",
    "release": "1",
    "pages/page": "hello\n",
}
EACH_MINUTE = "services: {backup: {x-serviced-sched: {schedule: '* * * * *'}}}"


def report(laptop, *arguments):
    return json.loads(laptop.run(*arguments, "-o", "json").stdout)


def test_a_project_is_built_sent_debugged_and_run_across_hosts(secure_testbed, laptop):
    secure_testbed.add_hosts("a", "w")
    secure_testbed.bootstrap("a")
    secure_testbed.join_hosts("w")
    laptop.write(SMALL_PROJECT)

    laptop.run("apply", ".", "--wait")
    assert laptop.run("runs", "logs", "fetch").stdout.count("hello") == 2
    assert laptop.run("exec", "web", "--", "tr", "a", "b", input="a").stdout == "b"
    assert (
        laptop.run("run", "web", "--", "sh", "-c", "cat /release; exit 7", status=7).stdout == "1"
    )
    until(lambda: [row["memory"] for row in report(laptop, "stats") if row["memory"]])

    laptop.write({"release": "2"})
    images = report(laptop, "apply", ".", "--wait")["images"]
    assert {row["image"]: row["sent_layers"] for row in images if row["sent_layers"]} == {
        "site-web": 1
    }
    until(lambda: "release 1" in laptop.run("logs", "web/0", "--previous", status=None).stdout)


@pytest.mark.full
@pytest.mark.timeout(1500)
def test_the_shop_is_deployed_debugged_rolled_back_and_dumped_each_night(secure_testbed, laptop):
    testbed = secure_testbed
    [worker] = set_up_for_shop(testbed, laptop, "w")

    def psql(statement, database="shop"):
        command = "psql", "-U", "shop", "-At", "-v", "ON_ERROR_STOP=1", database
        token = {"SERVICED_SCHED_TOKEN": testbed.entry.token}
        ran = worker.run("exec", "db", "--", *command, input=statement, environment=token)
        return ran.stdout.strip()

    def page(path="/"):
        [proxy] = testbed.docker.running("shop", "proxy")
        return page_at(testbed.hosts[proxy.host].address, 8080, path)

    def runs(state):
        with suppress(Unreachable):
            return testbed.client.runs("backup", state=[state])
        return []

    def leader_name():
        with suppress(Unreachable):
            return testbed.client.status()["leader"]
        return None

    laptop.run("apply", ".", "--wait")
    assert not any(host.path(laptop.folder).exists() for host in testbed.hosts.values())
    until(lambda: page("/order"))
    until(lambda: psql("select count(*) from orders") != "0")

    images = report(laptop, "apply", ".", "--build-arg", "V=2", "--wait")["images"]
    assert sum(image["sent_layers"] for image in images) == 1
    assert sum(image["sent_bytes"] for image in images) < 10_000
    assert until(page).startswith("2 ")

    failure = laptop.run("apply", ".", "--build-arg", "V=broken", "--wait", status=1).stderr
    assert "missing setting STRIPE_KEY" in failure
    laptop.run("rollback", "--app", "shop", "--wait")
    assert until(page).startswith("2 ")
    until(lambda: "STRIPE_KEY" in laptop.run("logs", "web", "--previous", status=None).stdout)

    laptop.write({"compose.override.yaml": EACH_MINUTE})
    psql("alter database shop rename to away", "postgres")
    laptop.run("apply", ".", "--build-arg", "V=2", "--wait")
    laptop.host.stop_docker()
    failed = until(lambda: runs("failed"), 120, "a night on which the dump fails")[0]
    assert "does not exist" in laptop.run("runs", "logs", failed["id"]).stdout
    psql("alter database away rename to shop", "postgres")

    (leader := testbed.leader()).kill()
    until(lambda: leader_name() not in (None, leader.name), 60, "another leader")
    leader.start().wait_until_ready()
    until(lambda: runs("succeeded"), 180, "the next dump")
    times = [row["scheduled_for"] for row in testbed.client.runs("backup")]
    assert len(set(times)) == len(times)
    dumps = laptop.run("run", "backup", "--", "sh", "-c", "cat /backups/*").stdout
    assert "CREATE TABLE public.orders" in dumps
