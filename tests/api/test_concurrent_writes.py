"""Tests that concurrent and very large commands are stored whole, and that none is lost."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

from serviced_sched.client import BadInput, Client, Stale

STOPPED = {"command": "run", "state": "stopped"}


def run_concurrently(cluster, agent_urls, calls):
    """Runs the calls in parallel. Each gets its own client, and the agents take turns."""

    def run(number):
        with Client(agent_urls[number % len(agent_urls)], cluster.token) as client:
            return calls[number](client)

    with ThreadPoolExecutor(12) as threads:
        return list(threads.map(run, range(len(calls))))


def stored_services(client, app):
    return {entry["name"]: entry for entry in client.snapshot()["services"] if entry["app"] == app}


def test_concurrent_applies_and_scales_through_different_agents_lose_nothing(
    cluster, client, agent_urls
):
    def apply(name, **keys):
        return lambda c: c.apply({"app": "busy", "services": [{"name": name} | STOPPED | keys]})

    client.apply({"app": "busy", "services": [{"name": f"old{n}"} | STOPPED for n in range(20)]})
    cursor = client.events()["cursor"]
    calls = []
    for n in range(20):
        calls += [apply(f"new{n}"), apply(f"old{n}", memory=n + 1)]
        calls.append(lambda c, n=n: c.scale(f"busy.old{n}", n + 2))
    run_concurrently(cluster, agent_urls, calls)

    assert {
        n: (s["instances"], s["memory"]) for n, s in stored_services(client, "busy").items()
    } == {
        **{f"old{n}": (n + 2, n + 1) for n in range(20)},
        **{f"new{n}": (1, 0) for n in range(20)},
    }
    assert sum(event["app"] == "busy" for event in client.events(cursor)["events"]) == 60


def test_exactly_one_of_several_competing_plans_is_applied(cluster, client, agent_urls):
    def prepare_plan(number):
        definitions = {"app": "rivals", "services": [{"name": "web", "memory": number} | STOPPED]}
        expect = client.plan(definitions)["expect"]

        def apply(c):
            try:
                c.apply(definitions, expect=expect)
            except Stale:
                return None
            return number

        return apply

    [winner] = filter(
        None, run_concurrently(cluster, agent_urls, [prepare_plan(n) for n in range(1, 10)])
    )
    assert stored_services(client, "rivals")["web"]["memory"] == winner


def test_megabytes_of_configs_are_stored_whole_or_not_at_all(cluster, client, agent_urls):
    texts = {f"s{n}": secrets.token_hex(200_000) + "é\n" for n in range(15)}
    services = [
        {"name": name, "configs": [{"target": "/conf", "content": text}]} | STOPPED
        for name, text in texts.items()
    ]
    with pytest.raises(BadInput, match="nothing to run"):
        client.apply({"app": "large", "services": [*services, {"name": "bad"}]})
    assert not stored_services(client, "large")

    file = cluster.write("large.json", {"app": "large", "services": services})
    assert "token was refused" in cluster.run("apply", file, SERVICED_SCHED_TOKEN="x", status=3).err
    cluster.run("apply", file)
    with Client(agent_urls[-1], cluster.token) as other:
        assert {
            n: s["configs"][0]["content"] for n, s in stored_services(other, "large").items()
        } == texts
    assert {change["change"] for change in cluster.json("apply", file)["changes"]} == {"unchanged"}
    client.command("remove", app="large")
