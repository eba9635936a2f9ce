"""The leader's records of backends list the instances that are ready for traffic."""

import pytest

from serviced_sched.store import layout, records
from serviced_sched.store.interface import Put
from tests.support.builders import host

WEB = {"name": "web", "instances": 2, "ports": ["8080:80"], "strategy": "require-separate"}
ROUTED = {"labels": {"traefik.http.routers.web.rule": "Path(`/`)"}}


@pytest.fixture
def sim(simulate):
    return simulate([host(name, address=f"10.0.0.{n}") for n, name in enumerate("abcde", 1)])


def listed(sim):
    with sim.cache.current() as cache:
        return {
            key: [b.authority for b in found]
            for key, found in cache.table(records.BACKENDS).items()
        }


def test_only_ready_instances_that_publish_a_port_are_listed(sim):
    sim.behave("web", healthy_after=5)
    sim.apply(WEB | {"healthcheck": {"test": "true"}}, {"name": "batch"})
    sim.run(3)
    assert (len(sim.containers("web")), listed(sim)) == (2, {})
    sim.run(4)
    assert listed(sim) == {"default.web": ["10.0.0.1:8080", "10.0.0.2:8080"]}
    sim.operator.command("remove", ["web"])
    sim.run()
    assert listed(sim) == {}


def test_a_port_on_loopback_is_listed_for_no_other_host(sim):
    sim.apply({"name": "web", "ports": ["127.0.0.1:1:1", "192.0.2.9:2:2"]})
    sim.run()
    assert listed(sim) == {"default.web": ["192.0.2.9:2"]}


def test_an_absent_hosts_instance_is_listed_only_while_there_is_no_other(sim):
    sim.apply(WEB | {"on_disconnect": "wait"})
    sim.run()
    sim.cut("a")
    sim.run(1)
    assert listed(sim) == {"default.web": ["10.0.0.2:8080"]}
    sim.cut("b")
    sim.run(1)
    assert listed(sim) == {"default.web": ["10.0.0.1:8080", "10.0.0.2:8080"]}
    sim.heal("a")
    sim.run(1)
    assert listed(sim) == {"default.web": ["10.0.0.1:8080"]}


def test_a_lost_hosts_instance_is_not_listed(sim):
    sim.apply(WEB | {"instances": 1, "on_disconnect": "wait"})
    sim.run()
    sim.cut("a")
    sim.run(70, tick=5)
    assert listed(sim) == {}


def test_names_are_stored_in_lower_case_and_the_first_has_the_record(sim):
    sim.apply({"name": "Db", "image": "db", "ports": ["1:1"]}, {"name": "db", "ports": ["2:2"]})
    sim.run()
    assert listed(sim) == {"default.db": ["10.0.0.1:1"], "@default.db": ["10.0.0.2:2"]}
    sim.operator.command("remove", ["Db"])
    sim.run()
    assert listed(sim) == {"default.db": ["10.0.0.2:2"]}


def test_a_new_leader_fixes_what_changed_meanwhile_and_what_is_unreadable(sim):
    sim.apply(WEB)
    sim.run()
    right, key = listed(sim), layout.key(layout.BACKENDS, "default.web")
    sim.store.commit([Put(key, b"?", sim.store.read([key])[key].version)])
    sim.store.commit(
        [
            Put(
                "backends/gone.x",
                b'[{"index":0,"host":"a","address":"a","port":1,"target":1}]',
                None,
            )
        ]
    )
    sim.change_leader()
    sim.run()
    assert (listed(sim), sim.cache.corrupt) == (right, {})


@pytest.mark.parametrize(
    ("keys", "delay"),
    [({}, 0), ({"stop_delay": 4}, 4), (ROUTED, 10), (ROUTED | {"stop_delay": 0}, 0)],
)
def test_an_instance_leaves_the_list_at_once_and_stops_after_its_delay(sim, keys, delay):
    sim.apply(WEB | keys)
    sim.run(20)
    sim.operator.scale("web", 1)
    sim.run(0)
    assert listed(sim) == {"default.web": ["10.0.0.1:8080"]}
    sim.run(20)
    assert sim.removals("web") == [20 + delay]


def test_an_instance_that_was_not_ready_stops_with_no_delay(sim):
    sim.behave("web", healthy_after=1000)
    sim.apply(WEB | {"healthcheck": {"test": "true"}, "stop_delay": 9})
    sim.run(5)
    sim.operator.command("stop", ["web"])
    sim.run(0)
    assert sim.removals("web") == [5, 5]


def test_a_restarted_agent_does_not_cut_the_delay_short(sim):
    sim.apply(WEB | {"instances": 1, "stop_delay": 30})
    sim.run(5)
    sim.operator.command("stop", ["web"])
    sim.run(2)
    sim.start_agent("a")
    sim.run(40)
    assert sim.removals("web") == [37]


def test_an_instance_whose_docker_does_not_answer_is_listed_only_while_there_is_no_other(sim):
    sim.apply(WEB)
    sim.run()
    sim.runtimes["a"].down = True
    sim.run(1)
    assert listed(sim) == {"default.web": ["10.0.0.2:8080"]}
    sim.runtimes["b"].down = True
    sim.run(1)
    assert listed(sim) == {"default.web": ["10.0.0.1:8080", "10.0.0.2:8080"]}


def test_an_alias_is_listed_while_it_is_defined_and_yields_to_a_service_of_that_name(sim):
    db = {"name": "db", "ports": ["1:1"], "host": "a"}
    sim.apply(db | {"aliases": ["PG", "web"]}, {"name": "web", "ports": ["2:2"], "host": "b"})
    sim.run()
    plain = {"default.db": ["10.0.0.1:1"], "default.web": ["10.0.0.2:2"]}
    assert listed(sim) == plain | {"default.pg": ["10.0.0.1:1"]}
    sim.change_leader()
    sim.apply(db)
    sim.run(6)
    assert listed(sim) == plain
