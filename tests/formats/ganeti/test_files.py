import io
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from msgspec import structs

from serviced_sched.formats.load import convert, load_definitions, load_snapshot
from serviced_sched.formats.native.write import to_yaml
from serviced_sched.model.assignment import primary_of
from serviced_sched.model.errors import BadInput
from serviced_sched.model.host import Host
from serviced_sched.model.service import Affinity
from tests.support.ganeti_text import ganeti_text

DATA = Path(__file__).parents[2] / "data" / "ganeti"
MIB = 1024**2
GROUPS = ["main|u1|preferred||"]
NODES = ["a|8192|1024|7168|9|9|4|M|u1", "b|8192|1024|7168|9|9|4|N|u1"]
SPECS = "128,1,1024,1,1,1|128,1,0,0,0,0;32768,8,1048576,16,8,12|drbd"


def instance(name="web", status="running", balance="Y", nodes="a|", template="ext", rest=""):
    return f"{name}|1024|10|2|{status}|{balance}|{nodes}|{template}|{rest}"


def text(groups=GROUPS, nodes=NODES, instances=(), tags=(), policies=()):
    sections = groups, nodes, instances, tags, policies
    return "\n".join("".join(f"{line}\n" for line in lines) for lines in sections)


EVERYTHING = text(
    groups=[*GROUPS, "spare group|u2|preferred|"],
    nodes=[
        "a.example.com|8192|1024|1000|9|9|4|M|u1|1|power:x|N|0|2|1.0",
        "b|8192|0|8192|9|9|4|N|u1|1|power:y",
        "c|?|?|?|?|?|?|N|u2",
    ],
    instances=[
        instance("db.example.com", nodes="a.example.com|b", template="drbd", rest="svc:db"),
        instance("old", "ADMIN_down", nodes="b|", template="plain"),
        instance("files", nodes="b|", template="file"),
        instance("stranded", "ERROR_nodeoffline", nodes="c|"),
    ],
    tags=["htools:iextags:svc", "htools:nlocation:power"],
    policies=[f"|{SPECS}|9.0|32.0", f"main|{SPECS}|2.5|32.0"],
)


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save(content, name="c.data"):
        Path(name).write_bytes(content.encode())
        return Path(name)

    return save


@pytest.fixture
def load(save):
    return lambda **sections: load_snapshot(save(text(**sections)))[0]


def test_an_instance_becomes_a_service_that_runs_once_on_its_primary(load):
    cluster = load(instances=[instance()])
    web = cluster.services["default.web"]
    assert (web.instances, web.cpu, web.memory, web.pool) == (1, 2000, 1024 * MIB, "main")
    [assignment] = cluster.assignments()
    assert (assignment.host, assignment.revision, cluster.report(assignment).ready) == (
        "a",
        web.revision,
        True,
    )


def test_a_nodes_own_memory_and_vcpus_are_reserved(load):
    cluster = load()
    assert cluster.hosts["a"] == Host("a", 4000, 8192 * MIB, 1000, 1024 * MIB, "main")
    assert cluster.hosts["a"].cpu_capacity(cluster.pools["main"]) == 15_000


@pytest.mark.parametrize(
    ("reported", "keys", "reserve"),
    [
        (6144, {}, 1024),
        (8192, {}, 1024),
        (6000, {}, 1168),
        (-1, {}, 7169),
        (6144, {"status": "ADMIN_down"}, 2048),
        (6144, {"rest": "|1|-|Y"}, 2048),
    ],
)
def test_memory_that_is_unaccounted_for_is_reserved(load, reported, keys, reserve):
    cluster = load(nodes=[f"a|8192|1024|{reported}|9|9|4|M|u1"], instances=[instance(**keys)])
    assert cluster.hosts["a"].reserve_memory == reserve * MIB


def test_a_group_has_its_own_vcpu_ratio_or_else_four(save):
    pools = load_snapshot(save(EVERYTHING))[0].pools
    assert {name: pool.cpu_overcommit for name, pool in pools.items()} == {
        "main": 2.5,
        "spare-group": 4,
    }


def test_a_secondary_is_a_standby_for_its_primary(load):
    cluster = load(instances=[instance(nodes="a|b", template="drbd")])
    assert cluster.services["default.web"].standby
    [standby] = cluster.host_assignments["b"].assignments
    assert (standby.goal, primary_of(standby)) == ("standby", "a")


@pytest.mark.parametrize("node", ["a|8192|0|8192|9|9|4|Y|u1", "a|8192|?|8192|9|9|4|N|u1"])
def test_an_offline_node_is_lost(load, node):
    assert load(nodes=[node]).is_lost("a")


@pytest.mark.parametrize(
    ("keys", "state", "assignments"),
    [
        ({"status": "ERROR_up"}, "running", 1),
        ({"status": "USER_down"}, "stopped", 0),
        ({"status": "ADMIN_down", "rest": "|1|-|Y"}, "running", 1),
    ],
)
def test_only_running_and_forthcoming_instances_are_placed(load, keys, state, assignments):
    cluster = load(instances=[instance(**keys)])
    assert (cluster.services["default.web"].state, len([*cluster.assignments()])) == (
        state,
        assignments,
    )


def test_auto_balance_decides_what_is_movable(load):
    kinds = [instance(name, template=name) for name in ("plain", "rbd")]
    services = load(instances=[*kinds, instance(balance="N")]).services.values()
    assert [service.name for service in services if service.movable] == ["plain", "rbd"]


def test_exclusion_tags_keep_instances_apart_and_stay_distinct(load):
    instances = [instance("x", rest="svc:a,owner:me"), instance("y", rest="svc-a")]
    x, y = load(instances=instances, tags=["htools:iextags:svc"]).services.values()
    assert (x.tags, y.tags) == (("svc-a-2",), ("svc-a",))
    assert x.anti_affinity == (Affinity(tag="svc-a-2"),)


def test_locations_are_labels_and_failure_domains(save):
    cluster = load_snapshot(save(EVERYTHING))[0]
    assert cluster.hosts["a.example.com"].labels == {"power": "x", "local_disks": "local-2"}
    assert cluster.pools["main"].failure_domains == ("power",)


def test_a_valid_name_is_kept_and_the_others_are_made_valid_and_distinct(load):
    services = load(instances=map(instance, ["a.b", "a-b", "a-b", "é", "x" * 70])).services
    names = [service.name for service in services.values()]
    assert names[:3] == ["a-b-3", "a-b", "a-b-2"]
    assert all(re.fullmatch(r"[a-z0-9][a-z0-9-]{0,62}", name) for name in names)
    assert len(names) == 5


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        ({"groups": ["g|u1|unallocable|", "h|u2|last_resort|"]}, "g (unallocable) and 1 more"),
        ({"tags": ["htools:desiredlocation:power"]}, "desired locations have no effect"),
        ({"tags": ["htools:migration:hv", "htools:migration:cpu"]}, "migration tags have no"),
        ({"tags": ["htools:nlocation:p"], "nodes": [NODES[0] + "|1|p:1,p:2"]}, "as one domain: a"),
        ({"instances": [instance(), instance()]}, "share a name"),
        ({"tags": [f"main|{SPECS}|2.0|32.0"]}, "c.data:7: ignored, as cluster tags belong here"),
        ({"policies": ["", f"main|{SPECS}|2.0|32.0"]}, "c.data:9: ignored, as it follows"),
    ],
)
def test_each_unsupported_feature_gets_one_warning(save, sections, expected):
    [warning] = load_snapshot(save(text(**sections)))[2]
    assert expected in warning


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        ({"instances": [instance(nodes="z|")]}, "6: there is no node 'z'"),
        ({"instances": [instance(nodes="a|bb")]}, "6: there is no node 'bb'; did you mean b?"),
        ({"instances": [instance(nodes="a|a")]}, "6: 'a' is both its primary and its secondary"),
        ({"instances": [instance(status="runing")]}, "did you mean running?"),
        ({"instances": [instance(name="")]}, "6: the first column is empty"),
        ({"instances": ["web|1024"]}, "6: an instance is expected here"),
        ({"nodes": ["a|8G|0|0|9|9|4|M|u1"]}, "3: total memory: '8G' is not a whole number"),
        ({"nodes": ["a|1|0|0|9|9G|4|M|u1"]}, "3: free disk: '9G' is not a whole number"),
        ({"nodes": ["a|1|0|0|9|9|4|M|other"]}, "3: there is no group with the uuid 'other'"),
        ({"nodes": NODES[:1] * 2}, "4: node 'a' is on line 3 too"),
        ({"policies": [f"mian|{SPECS}|4.0|32.0"]}, "8: there is no group 'mian'"),
        ({"policies": [f"main|{SPECS}|4,0|32.0"]}, "8: vcpu ratio: '4,0' is not a ratio"),
        ({"groups": ["services: []"]}, "1: Ganeti's text format starts with a group"),
        ({"groups": [], "nodes": []}, "1: is empty"),
    ],
)
def test_a_bad_line_is_refused_with_its_number(load, sections, expected):
    with pytest.raises(BadInput) as caught:
        load(**sections)
    [problem] = map(str, caught.value.problems)
    assert problem.startswith("c.data:")
    assert expected in problem


@pytest.mark.parametrize(
    "resaved",
    [
        EVERYTHING.replace("\n", "\r\n"),
        EVERYTHING.replace("\n", "\r"),
        EVERYTHING.replace("\n", " \t\n"),
        EVERYTHING.replace("|", " | "),
        f"\ufeff{EVERYTHING}",
        f"\n\n{EVERYTHING}\n\n\n",
        EVERYTHING.rstrip(),
    ],
    ids=["crlf", "cr", "trailing-space", "padded", "bom", "blank-lines", "trimmed"],
)
@pytest.mark.parametrize("name", ["other.data", "other.txt"])
def test_a_file_means_the_same_however_it_was_saved(save, resaved, name):
    assert load_snapshot(save(resaved, name)) == load_snapshot(save(EVERYTHING))


def test_empty_sections_at_the_end_may_be_trimmed(save):
    whole = text(instances=[instance()])
    assert load_snapshot(save(whole.rstrip(), "trimmed.data")) == load_snapshot(save(whole))


def test_the_format_is_recognised_on_standard_input(save, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(EVERYTHING.encode())))
    assert load_snapshot(Path("-")) == load_snapshot(save(EVERYTHING))


def test_a_file_read_as_definitions_gives_services_and_pools_but_no_hosts(save):
    definitions, [warning] = load_definitions([save(text(instances=[instance()]))])
    assert definitions.origins == {"default.web": "c.data:6", "pool main": "c.data:1"}
    assert "pass the file with --cluster" in warning


def test_a_converted_file_is_the_same_snapshot(save):
    for path in (save(EVERYTHING), DATA / "tags-20-200.data"):
        document = convert(path)[0]
        for converted in save(to_yaml(document), "c.yaml"), save(json.dumps(document), "c.json"):
            assert load_snapshot(converted) == load_snapshot(path)


def test_a_written_cluster_reads_back_the_same(save, load):
    pair = load(
        nodes=[*NODES, "c|1|0|1|9|9|4|Y|u1"],
        instances=[instance(nodes="a|b", template="drbd"), instance("fixed", balance="N")],
        policies=[f"main|{SPECS}|2.5|32.0"],
    )
    for cluster in pair, load_snapshot(DATA / "skew-20-200.data")[0]:
        assert load_snapshot(save(ganeti_text(cluster)))[0] == cluster


@pytest.mark.parametrize(
    ("keys", "fix"), [({"instances": 2}, "split it"), ({"cpu": 1}, "round it")]
)
def test_a_cluster_that_ganeti_cannot_express_is_not_written(load, keys, fix):
    cluster = load(instances=[instance()])
    cluster.services["default.web"] = structs.replace(cluster.services["default.web"], **keys)
    with pytest.raises(BadInput, match=fix):
        ganeti_text(cluster)


@pytest.mark.skipif(not shutil.which("hbal"), reason="needs Ganeti's htools")
@pytest.mark.parametrize("name", ["skew-20-200.data", "tags-20-200.data"])
def test_hbal_scores_a_written_cluster_as_it_does_the_original(save, name):
    def score(path):
        command = ["hbal", "-t", path, "-l", "0", "--ignore-dynu"]
        out = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        return float(re.search(r"Initial score: (\S+)", out)[1])

    written = save(ganeti_text(load_snapshot(DATA / name)[0]))
    assert score(written) == pytest.approx(score(DATA / name))
