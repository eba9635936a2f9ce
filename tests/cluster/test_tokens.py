"""Named tokens on ZooKeeper, where each agent's view of the store may lag."""

import json

import pytest

from serviced_sched.client import Client, Forbidden
from serviced_sched.store import layout

pytestmark = pytest.mark.full

ROUNDS = 10


@pytest.fixture
def agents(cluster):
    """Two schedulers, and a worker that was given no token."""
    roles = {"a": "scheduler", "b": "scheduler", "c": "worker"}
    return cluster.join(
        *(cluster.launch(name, role=role, session_timeout=30) for name, role in roles.items())
    )


def test_a_token_starts_and_stops_working_on_every_agent_at_once(cluster, agents):
    def statuses(token):
        return [agent.get("/v1/services", token).status_code for agent in agents]

    tokens = [cluster.report("token", "create", "ci", "--role", "viewer")["token"]]
    assert statuses(tokens[0]) == [200] * 3
    cluster.run("token", "revoke", "ci", via=agents[2])
    assert statuses(tokens[0]) == [401] * 3

    # Nothing waits between a change and its checks, and the name is used again each time.
    for turn in range(ROUNDS):
        creator, revoker = agents[turn % 3].client, agents[(turn + 1) % 3].client
        tokens.append(creator.create_token("ci", "operator", apps=["shop"])["token"])
        assert statuses(tokens[-1]) == [200] * 3
        assert statuses(tokens[-2]) == [401] * 3
        [record] = cluster.store.read([layout.key(layout.TOKENS, "ci")]).values()
        assert tokens[-1].encode() not in record.data
        revoker.revoke_token("ci")
        assert statuses(tokens[-1]) == [401] * 3

    shown = json.dumps([cluster.report("events"), *(agent.log() for agent in agents)])
    assert "ci revoked" in shown
    assert not [token for token in tokens if token in shown]


def test_a_new_token_can_change_its_own_app_through_any_agent_after_its_creator_stops(
    cluster, agents
):
    creator, *others = agents
    token = creator.client.create_token("shop-ci", "operator", apps=["shop"])["token"]
    creator.stop()
    for agent in others:
        services = [{"name": agent.name, "image": "unused", "instances": 0}]
        with Client(agent.url, token) as team:
            team.apply({"app": "shop", "services": services})
            with pytest.raises(Forbidden):
                team.apply({"app": "blog", "services": services})
    events = cluster.client.events()["events"]
    applied = [(e["app"], e["service"], e["by"]) for e in events if e["kind"] == "apply"]
    assert applied == [("shop", "b", "shop-ci"), ("shop", "c", "shop-ci")]
