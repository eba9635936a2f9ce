"""Each app's network, on the real Docker engine."""

from docker import APIClient
from docker.errors import APIError

from serviced_sched.runtime.interface import CopyRef
from tests.support.containers import INDEX_PAGE
from tests.support.waiting import until

DB, WEB, STRANGER = CopyRef("shop.db", 0, 1), CopyRef("shop.web", 0, 2), CopyRef("blog.web", 0, 3)


def networks(bench, docker_client):
    found = docker_client.api.networks(filters={"label": f"serviced-sched.cluster={bench.cluster}"})
    return sorted(network["Labels"]["serviced-sched.app"] for network in found)


def fetch(bench, ref, host):
    return bench.runtime.execute(ref, ["wget", "-qO-", f"http://{host}:8080"], 30)


def test_an_apps_containers_share_a_network_that_is_removed_with_the_last(in_docker, docker_client):
    for ref in (DB, WEB, STRANGER):
        in_docker.start(in_docker.task(command=(), aliases=("pg",) if ref == DB else ()), ref)
    until(lambda: fetch(in_docker, WEB, "db") == (0, INDEX_PAGE))
    assert fetch(in_docker, WEB, "pg") == (0, INDEX_PAGE)
    assert networks(in_docker, docker_client) == ["blog", "shop"]
    in_docker.runtime.remove(STRANGER)
    docker_client.api.kill(in_docker.seen(DB).id)
    in_docker.runtime.remove(WEB)
    assert networks(in_docker, docker_client) == ["shop"]
    in_docker.runtime.remove(DB)
    assert networks(in_docker, docker_client) == []


def test_a_container_whose_network_was_pruned_starts_again(in_docker, docker_client):
    task, api = in_docker.task(command=(), aliases=("pg",)), docker_client.api
    in_docker.start(task, DB)
    first = in_docker.seen(DB).id
    api.stop(first, timeout=0)
    api.prune_networks({"label": f"serviced-sched.cluster={in_docker.cluster}"})
    assert networks(in_docker, docker_client) == []
    in_docker.start(task, DB)
    until(lambda: fetch(in_docker, DB, "db") == (0, INDEX_PAGE))
    assert fetch(in_docker, DB, "pg") == (0, INDEX_PAGE)
    assert in_docker.seen(DB).id == first


def test_the_next_agent_removes_a_network_that_was_left_empty(in_docker, docker_client):
    in_docker.start(in_docker.task(), DB)
    docker_client.api.remove_container(in_docker.seen(DB).id, force=True)
    assert networks(in_docker, docker_client) == ["shop"]
    in_docker.new_runtime().observe()
    assert networks(in_docker, docker_client) == []


def test_an_error_while_listing_networks_hides_no_container(in_docker, monkeypatch):
    def refuse(*_, **__):
        raise APIError("500")

    in_docker.start(in_docker.task(), DB)
    monkeypatch.setattr(APIClient, "networks", refuse)
    assert [seen.ref for seen in in_docker.new_runtime().observe()] == [DB]
    monkeypatch.undo()
