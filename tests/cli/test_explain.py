import pytest

from tests.support.local import IDLE, Machine

SSD = {"disk": "ssd"}


def host(name, **keys):
    return {"name": name, "cores": 8, "memory": "8G"} | keys


@pytest.fixture
def explain(tmp_path):
    with Machine(tmp_path) as machine:

        def run(document, target, *options, status=1):
            file = machine.write("cluster.json", document)
            return machine.run("explain", target, "--cluster", file, *options, status=status)

        yield run


STUCK = {
    "hosts": [host("a"), host("b", labels=SSD), host("c", labels=SSD)],
    "services": [
        {"name": "db", "memory": "4G", "requires": "disk = ssd", "ports": ["5432:5432"]},
        {"name": "filler", "memory": "5G"},
        {"name": "old", "memory": "6G", "ports": ["5432:5432"]},
    ],
    "placements": [{"service": "filler", "host": "b"}, {"service": "old", "host": "c"}],
}


def test_a_pending_instance_gets_every_failing_rule_of_every_host_and_the_nearest_fix(explain):
    report = explain(STUCK, "db", "-o", "json").json
    assert {each["name"]: each["refusals"] for each in report["hosts"]} == {
        "a": ["a does not meet disk = ssd (it has no label disk)"],
        "b": ["b lacks 1G of the 4G of memory needed"],
        "c": [
            "c has port 5432/tcp taken by default.old/0",
            "c lacks 2G of the 4G of memory needed",
        ],
    }
    assert report["funnel"] == {"hosts": 3, "pool": 3, "allowed": 3, "room": 1, "matching": 0}
    assert report["fix"] == "fits on b with 1G less memory"
    table = explain(STUCK, "db/0").out
    assert "3 hosts -> 3 in its pool -> 3 allowed -> 1 with room -> 0 matching" in table
    assert "Nearest fix: fits on b with 1G less memory." in table


def test_many_hosts_are_grouped_by_reason_with_the_nearest_misses(explain):
    hosts = [host(f"h{n:02}", memory=f"{n}G", labels=SSD if n % 2 else {}) for n in range(1, 41)]
    document = {
        "hosts": hosts,
        "services": [{"name": "db", "memory": "40G", "requires": "disk = ssd"}],
    }
    result = explain(document, "db")
    assert [row[:3] for row in result.rows[5:8]] == [
        ["20", "fails", "memory"],
        ["19", "fails", "memory,"],
        ["1", "fails", "requires"],
    ]
    assert [row[0] for row in result.rows[11:16]] == ["h39", "h37", "h35", "h33", "h31"]
    assert len(explain(document, "db", "-o", "json").json["hosts"]) == 40


def test_the_holder_of_a_gpu_is_named(explain):
    gpu = {"devices": [{"kind": "gpu", "share": 0.6}]}
    document = {
        "hosts": [host("a", devices=[{"kind": "gpu", "count": 1}])],
        "services": [{"name": "first"} | gpu, {"name": "second"} | gpu],
    }
    report = explain(document, "second", "-o", "json").json
    assert "gpu0 has 0.4 free and is held by default.first/0" in report["hosts"][0]["refusals"][0]
    assert report["fix"] == "fits on a with a gpu share of 0.4"


def test_a_misspelt_label_gets_the_closest_name(explain):
    document = {
        "hosts": [host("a", labels=SSD)],
        "services": [{"name": "db", "requires": "dsk = ssd"}],
    }
    assert "no host has dsk; did you mean disk?" in explain(document, "db").out


def test_a_host_that_the_strategy_declines_says_so(explain):
    document = {
        "hosts": [host("a")],
        "services": [{"name": "zk", "instances": 2, "strategy": "require-separate"}],
    }
    report = explain(document, "zk", "-o", "json").json
    assert (report["index"], report["hosts"][0]["rules"]) == (1, ["strategy"])


def test_hosts_without_an_instances_data_fail_the_data_rule(explain):
    document = {
        "hosts": [host("a", state="lost"), host("b")],
        "services": [{"name": "db", "volumes": ["data:/data"]}],
        "placements": [{"service": "db", "host": "a"}],
    }
    report = explain(document, "db", "-o", "json").json
    assert [each["rules"] for each in report["hosts"]] == [["reachable"], ["data"]]


@pytest.mark.parametrize(
    ("keys", "today"),
    [
        ({}, "today b would still beat a: balance prefers it, with score 6 against 12"),
        ({"strategy": "pack"}, "today a would beat b: pack prefers it, with score 12 against 6"),
        ({"memory": 0}, "today b would still beat a: balance prefers it, with score 1 against 2"),
        ({"memory": 0, "cpu": 1}, "today a would beat b: they tie, and the lower name wins"),
        (
            {"strategy": "rank", "strategy_options": {"by": "free_memory"}},
            "today b would still beat a: rank prefers it, "
            "with free_memory 17179869184 against 8589934592",
        ),
        ({"memory": "9G"}, "no other host could take it today"),
        (
            {"requires": "name = a"},
            "today it would be refused: b does not meet name = a (it has b)",
        ),
    ],
)
def test_a_placed_instance_says_how_its_host_compares(explain, keys, today):
    document = {
        "hosts": [host("a"), host("b", memory="16G")],
        "services": [{"name": "web", "memory": "1G"} | keys],
        "placements": [{"service": "web", "host": "b"}],
    }
    report = explain(document, "web", "-o", "json", status=0).json
    assert (report["state"], report["host"], report["today"]) == ("placed", "b", today)


def test_work_that_a_snapshot_has_not_placed_is_explained_as_planned(explain):
    document = {"hosts": [host("a"), host("b")], "services": [{"name": "web"}]}
    assert (
        "web/0 would go to a: chosen by balance from 2 hosts"
        in explain(document, "web", status=0).out
    )


@pytest.mark.parametrize("target", ["web/7", "web/x", "wbe"])
def test_an_instance_that_does_not_exist_is_bad_input(explain, target):
    document = {"hosts": [host("a")], "services": [{"name": "web"}]}
    assert "error: " in explain(document, target, status=2).err


def test_a_live_cluster_explains_itself(live, app):
    app.run(web=IDLE)
    report = live.json("explain", f"{app.name}.web")
    assert report["why"].startswith("chosen by balance from ")
    assert report["why"] in live.run("ps", f"{app.name}.web").out
    live.client.apply({"app": app.name, "services": [{"name": "big", "memory": "900G"} | IDLE]})
    report = live.json("explain", f"{app.name}.big", status=1)
    assert {tuple(each["rules"]) for each in report["hosts"]} == {("memory",)}


def test_the_nearest_miss_for_gpus_is_the_host_that_lacks_the_fewest(explain):
    gpu_hosts = [
        host(name, devices=[{"kind": "gpu", "count": n}]) for name, n in (("b", 1), ("c", 3))
    ]
    services = [{"name": "train", "devices": [{"kind": "gpu", "count": 4}]}]
    report = explain(
        {"hosts": [host("a"), *gpu_hosts], "services": services}, "train", "-o", "json"
    ).json
    assert report["reason"].startswith("c has 3 gpu, not 4")
    assert report["nearest"] == ["c", "b", "a"]
    assert report["fix"] == "fits on c with 3 gpu instead of 4"


def test_the_nearest_miss_for_a_disk_is_the_host_that_lacks_the_least(explain):
    document = {
        "hosts": [host("a"), host("b"), host("c")],
        "datastores": [
            {"name": "small", "path": "/small", "size": "1G", "hosts": ["b"]},
            {"name": "large", "path": "/large", "size": "9G", "hosts": ["c"]},
        ],
        "services": [{"name": "db", "volumes": [{"source": "d", "target": "/d", "size": "10G"}]}],
    }
    report = explain(document, "db", "-o", "json").json
    assert report["reason"].startswith("c lacks 1G of the 10G")
    assert report["nearest"] == ["c", "b", "a"]
    assert report["fix"] == "fits on c with 1G less for volume d"


def test_a_gang_that_fits_in_part_gets_the_fix_for_the_member_left_over(explain):
    document = {
        "hosts": [host("a"), host("b", memory="5G")],
        "services": [{"name": "job", "instances": 2, "memory": "6G", "gang": True}],
    }
    report = explain(document, "job", "-o", "json").json
    assert report["fix"] == "one more of its gang fits on b with 1G less memory"


def test_planning_a_snapshot_warns_of_typos_in_its_own_services(tmp_path):
    document = {
        "hosts": [host("a", labels={"zone": "x"})],
        "services": [{"name": "web", "spread": "zoen"}],
    }
    with Machine(tmp_path) as machine:
        result = machine.run("plan", "--cluster", machine.write("cluster.json", document))
    assert "no host has the label zoen; did you mean zone?" in result.err


def test_a_tie_is_not_explained_by_a_number_that_the_strategy_ignores(explain):
    document = {
        "hosts": [host("a"), host("b")],
        "services": [{"name": "web", "instances": 2, "strategy": "pack"}, {"name": "other"}],
        "placements": [
            {"service": "web", "index": 0, "host": "a"},
            {"service": "web", "index": 1, "host": "a"},
            {"service": "other", "host": "b"},
        ],
    }
    report = explain(document, "web/1", "-o", "json", status=0).json
    assert report["today"] == "today a would still beat b: they tie, and the lower name wins"


def test_an_autoscaled_service_shows_what_its_percentage_is_of(explain):
    web = {"name": "web", "image": "web", "max_instances": 8, "autoscale": {"cpu": "70%"}}
    document = {
        "hosts": [host("a")],
        "services": [web],
        "placements": [{"service": "web", "host": "a"}],
    }
    assert explain(document, "web", status=0).out.splitlines()[-2:] == [
        "Autoscaled from 1 to 8 instances, for cpu 70% of 1000m in each.",
        "  measuring: no instance has been measured yet",
    ]
