"""The leader's records of the cluster network follow the services, assignments and hosts."""

import random

import pytest
from msgspec.structs import replace

from serviced_sched.agent.leader.network_records import _shrink_to_fit
from serviced_sched.agent.network.view import with_ip_addresses
from serviced_sched.cli import tables
from serviced_sched.model.access import Grant
from serviced_sched.model.errors import BadInput, Blocked
from serviced_sched.model.network_records import (
    Ingress,
    IngressPort,
    NetworkMember,
    NetworkRecord,
    ServiceEndpoints,
)
from serviced_sched.model.report import NetworkReport
from serviced_sched.store import layout
from serviced_sched.store.backup import Copier
from serviced_sched.store.interface import MAX_COMMIT_BYTES, Put
from serviced_sched.store.restore import restore
from tests.support.builders import addresses, host, networked_host
from tests.support.network_records import network_records, report_network
from tests.support.simulation import Simulation

WEB = {"name": "web", "instances": 2, "strategy": "require-separate", "on_disconnect": "wait"}
CHECKED = {"healthcheck": {"test": "true"}}
SMALL = {"network-range": "10.9.0.0/24"}


def ingress(published, target=80):
    return {"ports": [{"published": published, "target": target, "mode": "ingress"}]}


@pytest.fixture
def network_reports(monkeypatch):
    return report_network(monkeypatch)


@pytest.fixture
def sim(simulate, network_reports):
    return simulate([networked_host(n, address=f"10.0.0.{i}") for i, n in enumerate("abcde", 1)])


def records(sim):
    return {key: value for key, (value, _) in network_records(sim).items()}


def web(sim):
    return records(sim)["endpoints/default.web"]


def serving(sim):
    return [member.host for member in web(sim).members if member.state == "serving"]


def damage(sim, *keys):
    sim.store.commit([Put(key, b"?", sim.store.read([key])[key].version) for key in keys])


def test_a_service_has_a_stable_address_and_its_instances_are_members(sim):
    sim.apply(WEB | {"hostname": "www", "aliases": ["site"]})
    sim.run()
    found, snapshot = records(sim), sim.snapshot()
    assert web(sim).address.startswith("10.192.")
    assert web(sim).members == tuple(
        NetworkMember(
            index, name, addresses(snapshot)[f"{name}-1"], "serving", (), ("www", container[:12])
        )
        for index, name, container in sim.containers("web")
    )
    assert found["networks/default.default"] == NetworkRecord(
        {name: (snapshot.host_assignments[name].subnets[0].cidr,) for name in "ab"},
        {"default.web": ("site",)},
    )
    assert (found["ingress/ports"], found["ingress/hosts"].hosts) == (Ingress(), tuple("abcde"))
    assert (found["peers/b"].address, found["peers/b"].network) == (
        "10.0.0.2",
        sim.hosts["b"].network,
    )
    assert len(set(snapshot.single_addresses())) == 6


def test_a_service_has_its_address_from_its_apply_until_it_is_gone(sim):
    sim.apply(WEB | {"memory": "99G"})
    sim.run()
    address = web(sim).address
    assert (web(sim).members, bool(address)) == ((), True)
    sim.apply(WEB)
    sim.run()
    sim.operator.command("stop", ["web"])
    sim.run(5)
    assert web(sim) == ServiceEndpoints(address)
    assert records(sim)["networks/default.default"] == NetworkRecord({}, {"default.web": ()})
    sim.operator.command("remove", ["web"])
    sim.run()
    assert {key.partition("/")[0] for key in records(sim)} == {"peers", "ingress"}


def test_dnsrr_gives_no_stable_address(sim):
    sim.apply(WEB | {"endpoint_mode": "dnsrr"})
    sim.run()
    assert (web(sim).address, serving(sim)) == ("", ["a", "b"])


def test_what_a_record_refers_to_is_written_before_it(sim, monkeypatch):
    written, store = [], sim.scheduler.store
    commit = store.commit
    monkeypatch.setattr(store, "commit", lambda ops: (written.extend(ops), commit(ops))[1], False)
    sim.apply(WEB | ingress(8080))
    sim.turn()
    folders = [each.key.partition("/")[0] for each in written if isinstance(each, Put)]
    ordered = [f for f in dict.fromkeys(folders) if f in (*layout.NETWORK_FOLDERS, "assignments")]
    assert ordered == ["assignments", "peers", "endpoints", "networks", "ingress"]


def test_nothing_is_written_without_a_change_even_by_a_new_leader(sim):
    sim.apply(WEB | ingress(8080))
    sim.run()
    before = network_records(sim)
    sim.change_leader()
    sim.run(10)
    assert network_records(sim) == before


def test_running_instances_serve_only_until_one_is_healthy_and_reports_wake_the_leader(sim):
    sim.behave("web", healthy_after=5)
    sim.apply(WEB | CHECKED | {"instances": 1})
    sim.run(2)
    assert (serving(sim), sim.leader._cycle.awaits_reports) == (["a"], True)
    sim.run(5)
    assert not sim.leader._cycle.awaits_reports
    sim.operator.scale("web", 2)
    sim.run(2)
    assert (serving(sim), len(web(sim).members)) == (["a"], 2)
    sim.run(5)
    assert serving(sim) == ["a", "b"]


def test_an_instance_leaves_the_stable_address_before_it_stops(sim):
    sim.apply(WEB | {"stop_delay": 4})
    sim.run()
    sim.operator.scale("web", 1)
    sim.run(0)
    assert (serving(sim), len(web(sim).members), len(sim.containers("web"))) == (["a"], 2, 2)


def test_traffic_goes_on_while_every_agent_is_down_and_ends_for_a_dead_host(sim):
    sim.apply(WEB)
    sim.run()
    sim.cut("a")
    sim.run(70, tick=5)
    assert serving(sim) == ["b"]
    sim.cut("b")
    sim.run(1)
    assert serving(sim) == ["b"]  # a is lost, and b may well come back
    sim.operator.release_brake()
    sim.run(70, tick=5)
    assert (serving(sim), "peers/a" in records(sim)) == (["a", "b"], True)
    sim.operator.declare_dead("a")
    sim.run(0)
    assert "a" not in serving(sim)
    assert "peers/a" not in records(sim)
    assert records(sim)["ingress/hosts"].hosts == tuple("bcde")


def test_a_removed_host_loses_its_peer_record(sim):
    sim.run()
    sim.kill_agent("e")
    sim.run()
    sim.operator.remove_host("e", force=False, dry_run=False)
    sim.run()
    assert "peers/e" not in records(sim)


def test_a_service_on_local_hosts_is_found_at_their_addresses(simulate, network_reports):
    sim = simulate([networked_host("a"), host("b", address="10.0.0.2")])
    sim.apply({"name": "web", "host": "b", "ports": ["8080:80"]})
    sim.run()
    assert replace(web(sim), address="") == ServiceEndpoints(
        hosts=("10.0.0.2",), ports=((80, "tcp"),), renumbered=True
    )
    assert "peers/b" not in records(sim)


def test_a_local_host_that_advertises_a_name_is_resolved_by_each_worker(simulate, network_reports):
    sim = simulate([networked_host("a"), host("b", address="b.example")])
    sim.apply({"name": "web", "host": "b", "ports": ["80:80"]})
    sim.run()
    assert web(sim).hosts == ("b.example",)
    for address, shown in ("10.0.0.2", ("10.0.0.2",)), ("", ()):
        assert with_ip_addresses({"web": web(sim)}, {"b.example": address})["web"].hosts == shown


def test_the_records_are_deleted_when_the_last_host_leaves_the_cluster_network(
    simulate, network_reports
):
    sim = simulate([networked_host("a")])
    sim.apply(WEB)
    sim.run()
    sim.hosts["a"] = host("a")
    sim.start_agent("a")
    sim.run()
    assert records(sim) == {"networks/default.default": NetworkRecord({}, {"default.web": ()})}


def test_old_instances_keep_their_networks_and_ingress_ports_during_an_update(sim):
    sim.apply(WEB | ingress(8080))
    sim.run()
    sim.behave("web:2", healthy_after=20)
    changed = ingress(9090, 90) | CHECKED | {"image": "web:2", "networks": ["front"]}
    sim.apply(WEB | changed, networks={"front": {}})
    sim.run(8)
    found = records(sim)
    assert [port.published for port in found["ingress/ports"].ports] == [8080, 9090]
    assert {m.ingress for m in web(sim).members} == {((8080, "tcp", 80),), ((9090, "tcp", 90),)}
    assert "default.web" in found["networks/default.default"].services
    assert "b" in found["networks/default.front"].subnets  # its old container has joined
    sim.run(60)
    assert records(sim)["ingress/ports"].ports == (IngressPort(9090, "tcp", "default.web"),)
    assert "networks/default.default" not in records(sim)


def test_a_current_definition_takes_an_ingress_port_from_old_instances(sim):
    sim.apply(WEB | ingress(8080) | {"stop_delay": 30})
    sim.run()
    sim.apply(WEB | {"stop_delay": 30}, {"name": "api"} | ingress(8080))
    sim.run(1)
    assert records(sim)["ingress/ports"].ports == (IngressPort(8080, "tcp", "default.api"),)


def test_an_ingress_port_follows_its_apps_grant(sim):
    sim.apply(WEB | ingress(8080))
    sim.run()
    sim.store.commit([Put("grants/default", layout.encode(Grant("default", hosts=("a*",))), None)])
    sim.run()
    assert records(sim)["ingress/ports"].ports[0].hosts == ("a*",)


def test_unreadable_records_are_rewritten_and_stray_ones_deleted(sim):
    sim.apply(WEB | ingress(8080))
    sim.run()
    expected = records(sim)
    for is_new_leader in False, True:
        damage(sim, *expected)
        strays = ["peers/gone", "endpoints/x.y", "networks/x.y", "ingress/x"]
        sim.store.commit([Put(key, b"?", None) for key in strays])
        if is_new_leader:
            sim.change_leader()
        sim.run()
        assert records(sim) == expected


@pytest.mark.parametrize("key", ["services/default.web", "assignments/a", "hosts/a", "revisions"])
def test_an_unreadable_record_of_another_kind_cuts_no_traffic(sim, key):
    sim.apply(WEB | ingress(8080) | {"aliases": ["site"], "instances": 1})
    sim.run()
    expected, revision = records(sim), sim.snapshot().services["default.web"].revision
    sim.kill_agent("a")
    damage(sim, key if "/" in key else f"revisions/{revision}")
    sim.change_leader()
    sim.run()
    assert records(sim) == expected


def test_stable_addresses_survive_a_restore(sim, tmp_path):
    sim.operator.configure(SMALL)
    sim.apply(*({"name": f"s{n}", "instances": 0} for n in range(20)), WEB)
    sim.run()
    sim.operator.configure({"network-range": "10.10.0.0/16"})  # so that no hash would give them
    sim.run()
    (folder := tmp_path / "new").mkdir()
    other = Simulation(folder, [])
    restore(other.store, Copier(sim.store).take(), replace=True)
    other.change_leader()
    other.run()
    assert other.snapshot().endpoints == sim.snapshot().endpoints
    assert other.snapshot().peers == sim.snapshot().peers
    other.database.close()


def roll_back(sim, backup):
    restore(sim.store, backup, replace=True)
    sim.change_leader()
    sim.run(5)
    for name in "abcde":  # a restore signs the agents out, and simulated ones do not notice
        sim.kill_agent(name)
        sim.start_agent(name)
    sim.run(15)


def restore_and_release(sim, backup):
    roll_back(sim, backup)
    sim.operator.release_brake()
    sim.run(5)


def test_a_service_that_the_backup_lacks_keeps_every_record(sim):
    sim.run()
    backup = Copier(sim.store).take()
    sim.apply(WEB | ingress(9090) | {"hostname": "www", "aliases": ["site"]})
    sim.run()
    expected = records(sim)
    restore_and_release(sim, backup)
    assert (sim.snapshot().services, records(sim)) == ({}, expected)


def test_a_newer_version_and_scale_keep_their_records_while_the_brake_is_on(sim):
    sim.apply(WEB | {"instances": 1, "endpoint_mode": "dnsrr"})
    sim.run()
    backup = Copier(sim.store).take()
    sim.apply(WEB | ingress(9090) | {"aliases": ["site"]})
    sim.run(60)
    expected = records(sim)
    roll_back(sim, backup)
    found, key = records(sim), "endpoints/default.web"
    assert (found[key].address, found[key].members) == (
        expected[key].address,
        expected[key].members,
    )
    assert found | {key: None} == expected | {key: None}
    sim.operator.release_brake()
    sim.run(60)
    assert (web(sim).address, len(web(sim).members)) == ("", 1)
    assert records(sim)["ingress/ports"] == Ingress()


def test_without_the_last_records_they_are_rebuilt_from_subnets_and_reports(sim, monkeypatch):
    monkeypatch.setattr("serviced_sched.store.restore.keep_current_network", lambda old, _: old)
    sim.run()
    backup = Copier(sim.store).take()
    sim.apply(WEB | ingress(9090))
    sim.run()
    expected, key = records(sim), "endpoints/default.web"
    restore_and_release(sim, backup)
    assert records(sim) == expected | {
        key: replace(expected[key], ports=(), renumbered=False, order=0)
    }


def test_of_two_records_with_one_address_the_older_service_keeps_it(sim):
    sim.apply(WEB, {"name": "api"})
    sim.run()
    address, key = web(sim).address, "endpoints/default.api"
    value, version = network_records(sim)[key]
    sim.store.commit([Put(key, layout.encode(replace(value, address=address)), version)])
    sim.change_leader()
    sim.run()
    assert (web(sim).address, records(sim)[key]) == (address, value)


def test_a_new_range_gives_only_new_addresses(sim):
    sim.apply(WEB)
    sim.run()
    before, containers = records(sim), sim.containers()
    sim.operator.configure(SMALL)
    sim.run()
    assert (records(sim), sim.containers()) == (before, containers)
    sim.apply({"name": "api", "host": "e"})
    sim.run()
    api = records(sim)["endpoints/default.api"]
    assert (api.address[:7], api.members[0].address[:7]) == ("10.9.0.", "10.9.0.")


def test_single_addresses_that_hide_a_hosts_route_go_with_the_old_range(sim, network_reports):
    network_reports["c"] = NetworkReport(routes=("10.192.0.0/16",))
    sim.apply(WEB | {"instances": 0})
    sim.run()
    sim.operator.configure(SMALL)
    sim.run()
    assert {address[:7] for address in sim.snapshot().single_addresses()} == {"10.9.0."}


def test_a_range_that_overlaps_a_hosts_route_is_refused(sim, network_reports):
    network_reports["c"] = NetworkReport(routes=("0.0.0.0/0", "fd00::/8", "10.9.0.128/25"))
    sim.run()
    for store in sim.operator.configure, sim.operator.initialise:
        with pytest.raises(Blocked, match=r"overlaps the route 10\.9\.0\.128/25 of host c"):
            store(SMALL)
    with pytest.raises(BadInput, match=r"network-range: .* loopback"):
        sim.operator.configure({"network-range": "127.0.0.0/8"})
    assert sim.operator.configure({"network_range": "10.8.0.0/24"})["network-range"]


def test_a_new_range_names_the_services_whose_stable_address_changes(sim, network_reports):
    sim.apply({"name": "hidden"}, {"name": "kept"})
    sim.run()
    old = records(sim)["endpoints/default.hidden"].address
    network_reports["a"] = NetworkReport(routes=(f"{old}/32",))
    sim.apply({"name": "other", "host": "a"})  # so that the host reports again
    sim.run()
    [warning] = sim.operator.configure(SMALL)["warnings"]
    assert "route: default.hidden; restart their clients" in warning
    sim.run()
    assert records(sim)["endpoints/default.hidden"].address != old
    assert "warnings" not in sim.operator.configure({"network-range": "10.10.0.0/16"})


def test_a_range_that_is_too_small_is_refused(sim):
    sim.apply(*({"name": f"s{n}", "instances": 0} for n in range(27)))
    with pytest.raises(Blocked, match=r"has 31 addresses .* 5 hosts and 27 services"):
        sim.operator.configure(SMALL)
    sim.apply(*({"name": f"s{n}", "hostname": "x", "memory": 0} for n in range(6)), prune=True)
    for number in range(6):
        sim.operator.scale(f"s{number}", 25)
    sim.run()
    with pytest.raises(Blocked, match="has 28 subnets, and the cluster's containers use 3"):
        sim.operator.configure(SMALL)


def test_apply_is_refused_when_no_stable_address_is_left(sim):
    sim.operator.configure(SMALL)
    sim.apply(*({"name": f"s{n}", "instances": 0} for n in range(25)))
    sim.run()
    with pytest.raises(Blocked, match="stable addresses for only 1 of 2 new services"):
        sim.apply({"name": "x"}, {"name": "y"})
    sim.apply({"name": "x"}, {"name": "y", "endpoint_mode": "dnsrr"})
    sim.apply({"name": "s1", "instances": 1})
    sim.run()
    assert len(set(sim.snapshot().single_addresses())) == 31


def test_a_host_that_found_no_tunnel_address_gets_the_next_that_is_freed(sim):
    sim.operator.configure(SMALL)
    sim.apply(*({"name": f"s{n}", "instances": 0} for n in range(26)))
    sim.run()
    sim.add_host(networked_host("f"))
    sim.run()
    assert "peers/f" not in records(sim)
    freed = records(sim)["endpoints/default.s0"].address
    sim.operator.command("remove", ["s0"])
    sim.run()
    assert records(sim)["peers/f"].tunnel_address == freed


def test_the_listings_show_addresses_networks_and_ingress_ports(sim, network_reports, capsys):
    network_reports["a"] = NetworkReport(taken_ports=("8080/tcp",))
    sim.add_host(host("local"))
    sim.apply(WEB | ingress(8080) | {"instances": 1})
    sim.run()
    (row,) = rows = list(sim.ps())
    assert (row["address"], sim.services()["web"]["address"]) == (
        web(sim).members[0].address,
        web(sim).address,
    )
    port = {"address": "10.0.0.1", "published": 8080, "target": 80, "protocol": "tcp"}
    assert row["ports"] == [port | {"ingress": True}]
    hosts = list(sim._views_factory.make_views(sim.snapshot()).hosts())
    assert [each["network"] for each in hosts] == ["wireguard"] * 5 + ["local"]
    tables.print_instances(rows, sim.now, why=True)
    tables.print_hosts(hosts)
    shown = capsys.readouterr().out
    assert f"{row['address']}  *:8080->80" in shown
    assert "another program holds ingress port 8080/tcp there" in shown


def test_a_record_that_no_commit_could_hold_keeps_the_members_that_serve():
    draw = random.Random(0)
    members = tuple(
        NetworkMember(
            n, "a", "10.0.0.2", "idle" if n % 10 else "serving", (), (draw.randbytes(120).hex(),)
        )
        for n in range(10_000)
    )
    record = _shrink_to_fit("endpoints/a.b", ServiceEndpoints("10.0.0.1", members))
    assert len(layout.encode(record)) < MAX_COMMIT_BYTES
    assert layout.decode(layout.encode(record), ServiceEndpoints) == record
    assert sum(member.state == "serving" for member in record.members) == 1000


def test_one_network_with_150000_subnets_fits_a_commit():
    draw = random.Random(0)
    starts = iter(draw.sample(range(2**18), 150_000))
    cidrs = (f"10.{192 + (n >> 13)}.{n >> 5 & 255}.{n % 32 * 8}/29" for n in starts)
    subnets = {f"host-{n:04}": tuple(next(cidrs) for _ in range(30)) for n in range(5000)}
    assert layout.fits(NetworkRecord(subnets))


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.full) for n in range(1, 25))]
)
def test_a_new_leader_finds_nothing_to_correct_after_a_random_history(sim, seed):
    draw, away = random.Random(seed), set()
    sim.behave("slow", healthy_after=4)
    for _ in range(40):
        name, machine, choice = draw.choice("pqr"), draw.choice("abc"), draw.random()
        if choice < 0.5:
            keys = {"instances": draw.randint(0, 6), "image": draw.choice(["slow", "quick"])}
            keys |= draw.choice([{}, ingress(ord(name))]) | draw.choice([{}, {"networks": ["n"]}])
            sim.apply({"name": name} | keys | CHECKED, networks={"n": {}})
        elif choice < 0.65 and sim.services().get(name, {}).get("state") == "running":
            sim.operator.command("remove", [name])
        elif choice > 0.8:
            (sim.heal if machine in away else sim.cut)(machine)
            away ^= {machine}
        sim.run(draw.choice([0, 2, 2, 70]), tick=2)
        if draw.random() < 0.3:
            before = network_records(sim)
            sim.change_leader()
            sim.turn()
            assert network_records(sim) == before
