"""The lifecycle of services in real containers, on two hosts."""

import time
from datetime import datetime

import pytest

from tests.support.containers import INDEX_PAGE
from tests.support.docker_view import page_at
from tests.support.programs import free_port
from tests.support.waiting import until

SERVE = "exec httpd -f -p 8080 -h /www"
DATE_OF_PAGE = "stat -c %y /www/index.html"


@pytest.fixture(scope="module")
def two_hosts(module_cluster):
    module_cluster.start("a", "b", session_timeout=30)
    return module_cluster


@pytest.fixture
def cluster(two_hosts):
    yield two_hosts
    for app in {row["app"] for row in two_hosts.client.services()}:
        two_hosts.client.command("remove", app=app)
    until(lambda: not two_hosts.client.services(), what="the services to go")
    two_hosts.check_logs()
    assert not two_hosts.docker.containers()


def wait_for_row(cluster, service, **wanted):
    """Returns the service's first row in `ps` that has these values."""

    def find():
        rows = cluster.client.instances(service)
        matching = [row for row in rows if wanted.items() <= row.items()]
        assert matching, rows
        return matching[0]

    return until(find, what=f"{service} to be {wanted}")


def test_an_update_replaces_one_instance_at_a_time_and_waits_for_its_health(cluster, service):
    def web(version):
        script = f"sleep 0.5; echo {version} > /www/index.html; {SERVE}"
        return service("web", script, instances=3, ports=[8080], healthcheck={"http": 8080})

    app = cluster.deploy(web("v1"))
    with cluster.docker.events(app) as events:
        cluster.deploy(web("v2"), app=app)
        until(lambda: len(events) >= 6)

    assert [event.action for event in events] == ["die", "start"] * 3
    ends, starts = events[::2], events[1::2]
    assert [event.index for event in ends] == [event.index for event in starts]
    # This uses the page's own date, since Docker records a start some time after the command
    # begins.
    written = {
        each.id: datetime.fromisoformat(cluster.docker.execute(each, DATE_OF_PAGE).strip())
        for each in cluster.docker.running(app)
    }
    for start, next_end in zip(starts, ends[1:], strict=False):
        assert next_end.time >= written[start.id].timestamp(), "stopped before the last one served"
    assert [page_at(*each.ports[0]) for each in cluster.docker.containers(app)] == ["v2\n"] * 3


@pytest.mark.full
def test_an_update_to_a_missing_image_leaves_the_old_containers_serving(cluster, service):
    web = service("web", instances=2, ports=[8080])
    app = cluster.deploy(web)
    before = cluster.docker.containers(app)
    missing = f"127.0.0.1:{free_port()}/missing:1"  # a registry that refuses at once

    cluster.apply(web | {"image": missing}, app=app)

    first = wait_for_row(cluster, "web", state="failed")
    assert missing in first["reason"]
    until(lambda: wait_for_row(cluster, "web", state="failed")["next_try"] != first["next_try"])
    assert missing in cluster.run("ps").stdout
    assert cluster.docker.containers(app) == before
    assert [page_at(*each.ports[0]) for each in before] == [INDEX_PAGE] * 2

    cluster.deploy(web, app=app)
    assert cluster.docker.containers(app) == before


@pytest.mark.parametrize(
    "check",
    [{"http": {"port": 8080, "path": "/open"}}, {"tcp": 8080}, {"test": "test -e /www/open"}],
    ids=["http", "tcp", "command"],
)
def test_a_dependent_starts_once_its_dependency_is_healthy(cluster, service, check):
    # An HTTP check must fail even though the port accepts connections.
    script = SERVE if "http" in check else f"until test -e /www/open; do sleep 0.1; done; {SERVE}"
    timing = {"interval": "200ms", "retries": 1}
    app = cluster.apply(
        service("api", depends_on=["db"]),
        service("db", script, ports=[8080], healthcheck=check | timing),
    )

    assert "health check failed" in wait_for_row(cluster, "db", health="unhealthy")["reason"]
    assert "waiting for db" in wait_for_row(cluster, "api", state="pending")["reason"]
    (db,) = cluster.docker.containers(app)

    opened_at = time.time()
    cluster.docker.execute(db, "touch /www/open")
    cluster.settle(app)
    api, same_db = cluster.docker.running(app)
    assert api.started_at > opened_at
    assert same_db == db


@pytest.mark.full
def test_restarting_a_dependency_leaves_its_dependent_running(cluster, service):
    app = cluster.deploy(
        service("api", depends_on=["db"]), service("db", healthcheck={"tcp": 8080})
    )
    api, db = cluster.docker.running(app)

    cluster.run("restart", "db", "--wait")

    same_api, new_db = cluster.docker.containers(app)
    assert same_api == api
    assert new_db.id != db.id


@pytest.mark.full
def test_a_crash_shows_its_exit_code_and_a_growing_wait_until_it_is_fixed(cluster, service):
    # It is pinned, or its third failure would send it to the other host.
    app = cluster.apply(service("bad", "exit 7", host="a"))

    def after_two_restarts():
        row = wait_for_row(cluster, "bad", state="restarting")
        return row["restarts"] >= 2 and row

    row = until(after_two_restarts)

    assert (row["exit_code"], row["oom_killed"]) == (7, False)
    assert row["next_try"] >= row["started_at"] + 2 ** row["restarts"]
    until(lambda: "code 7" in cluster.run("ps").stdout)
    assert [each.id for each in cluster.docker.containers(app)] == [row["container"]]
    cluster.deploy(service("bad"), app=app)
    assert [each.state for each in cluster.docker.containers(app)] == ["running"]


def test_an_out_of_memory_kill_is_shown(cluster, service):
    hungry = "sleep 0.5; exec dd if=/dev/zero of=/dev/null bs=256M"
    # It is pinned, or a retry on the other host could make later tests avoid this one.
    cluster.apply(service("hungry", hungry, limits={"memory": "32M"}, host="a"))

    row = wait_for_row(cluster, "hungry", state="restarting", oom_killed=True)

    assert row["exit_code"] == 137
    assert "out of memory" in row["reason"]
    until(lambda: "out of memory" in cluster.run("ps").stdout)


def test_a_fixed_port_is_used_once_on_a_host_and_survives_an_update(cluster, service):
    address, port = cluster.hosts["a"].address, free_port()
    web = service("web", ports=[f"{port}:8080"], host="a")
    app = cluster.deploy(web)
    assert until(lambda: page_at(address, port)) == INDEX_PAGE

    cluster.deploy(web | service("web", f"echo v2 > /www/index.html; {SERVE}"), app=app)
    assert until(lambda: page_at(address, port)) == "v2\n"

    cluster.client.scale("web", 2)
    until(lambda: str(port) in wait_for_row(cluster, "web", state="pending")["reason"])
    assert [each.ports for each in cluster.docker.containers(app)] == [((address, port),)]


def test_pause_freezes_a_container_and_start_resumes_the_same_run(cluster, service):
    app = cluster.deploy(service("web", ports=[8080], healthcheck={"http": 8080}))
    (before,) = cluster.docker.containers(app)

    cluster.run("pause", "web", "--wait")
    assert cluster.docker.containers(app) == [before._replace(state="paused")]
    assert cluster.client.instances("web")[0]["state"] == "paused"

    cluster.run("start", "web", "--wait")
    assert cluster.docker.containers(app) == [before]
    assert page_at(*before.ports[0]) == INDEX_PAGE


@pytest.mark.full
def test_a_removed_service_finds_its_data_when_it_is_applied_again(cluster, service):
    db = service("db", volumes=["data:/data"], memory="64M")
    app = cluster.deploy(db)
    (before,) = cluster.docker.running(app)
    cluster.docker.execute(before, "echo precious > /data/file")

    cluster.run("remove", "db", "--wait")
    assert not cluster.docker.containers(app)

    # Balance alone would now choose the other host.
    cluster.apply(service("ballast", host=before.host, memory="256M"), app=app)
    cluster.deploy(db, app=app)
    (after,) = cluster.docker.running(app, "db")
    assert cluster.docker.execute(after, "cat /data/file") == "precious\n"


@pytest.mark.full
def test_the_command_is_process_one_only_without_init(cluster, service):
    app = cluster.deploy(service("bare", init=False, stop_grace_period=0), service("wrapped"))

    bare, wrapped = (
        cluster.docker.execute(each, "cat /proc/1/comm") for each in cluster.docker.running(app)
    )

    assert bare == "httpd\n"
    assert "init" in wrapped


@pytest.mark.full
def test_a_container_gets_its_service_index_and_host_as_variables(cluster, service):
    app = cluster.deploy(service("web", instances="per-host"))
    script = "echo $SERVICED_SCHED_SERVICE/$SERVICED_SCHED_INDEX on $SERVICED_SCHED_HOST"

    answers = [cluster.docker.execute(each, script) for each in cluster.docker.running(app)]

    assert answers == ["web/0 on a\n", "web/1 on b\n"]
