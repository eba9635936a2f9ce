import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

from serviced_sched.client import BadInput, Client, Stale

STOPPED = {"command": "run", "state": "stopped"}


def at_once(cluster, agent_urls, jobs):
    """Each job gets a client of its own, for the next agent in turn."""

    def run(number):
        with Client(agent_urls[number % len(agent_urls)], cluster.token) as client:
            return jobs[number](client)

    with ThreadPoolExecutor(12) as threads:
        return list(threads.map(run, range(len(jobs))))


def stored(client, app):
    return {entry["name"]: entry for entry in client.snapshot()["services"] if entry["app"] == app}


def test_concurrent_applies_and_scales_through_different_agents_lose_nothing(
    cluster, client, agent_urls
):
    def apply(name, **keys):
        return lambda c: c.apply({"app": "busy", "services": [{"name": name} | STOPPED | keys]})

    client.apply({"app": "busy", "services": [{"name": f"old{n}"} | STOPPED for n in range(20)]})
    cursor = client.events()["cursor"]
    jobs = []
    for n in range(20):
        jobs += [apply(f"new{n}"), apply(f"old{n}", memory=n + 1)]
        jobs.append(lambda c, n=n: c.scale(f"busy.old{n}", n + 2))
    at_once(cluster, agent_urls, jobs)

    assert {n: (s["instances"], s["memory"]) for n, s in stored(client, "busy").items()} == {
        **{f"old{n}": (n + 2, n + 1) for n in range(20)},
        **{f"new{n}": (1, 0) for n in range(20)},
    }
    assert sum(event["app"] == "busy" for event in client.events(cursor)["events"]) == 60


def test_of_rival_plans_exactly_one_is_applied(cluster, client, agent_urls):
    def rival(number):
        definitions = {"app": "rivals", "services": [{"name": "web", "memory": number} | STOPPED]}
        expect = client.plan(definitions)["expect"]

        def apply(c):
            try:
                c.apply(definitions, expect=expect)
            except Stale:
                return None
            return number

        return apply

    [winner] = filter(None, at_once(cluster, agent_urls, [rival(n) for n in range(1, 10)]))
    assert stored(client, "rivals")["web"]["memory"] == winner


def test_megabytes_of_configs_are_stored_whole_or_not_at_all(cluster, client, agent_urls):
    texts = {f"s{n}": secrets.token_hex(200_000) + "é\n" for n in range(15)}
    services = [
        {"name": name, "configs": [{"target": "/conf", "content": text}]} | STOPPED
        for name, text in texts.items()
    ]
    with pytest.raises(BadInput, match="nothing to run"):
        client.apply({"app": "large", "services": [*services, {"name": "bad"}]})
    assert not stored(client, "large")

    file = cluster.write("large.json", {"app": "large", "services": services})
    assert "token was refused" in cluster.run("apply", file, SERVICED_SCHED_TOKEN="x", status=3).err
    cluster.run("apply", file)
    with Client(agent_urls[-1], cluster.token) as other:
        assert {n: s["configs"][0]["content"] for n, s in stored(other, "large").items()} == texts
    assert {change["change"] for change in cluster.json("apply", file)["changes"]} == {"unchanged"}
    client.command("remove", app="large")
