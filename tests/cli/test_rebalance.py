import pytest

CLUSTER = {
    "services": [{"name": "web", "instances": 3, "memory": "1G", "max_per_host": 2}],
    "hosts": [{"name": name, "cores": 8, "memory": "8G"} for name in "abc"],
    "placements": [{"service": "web", "index": index, "host": "a"} for index in range(3)],
}


@pytest.fixture
def cluster(machine):
    return "--cluster", machine.write("cluster.json", CLUSTER)


def test_the_score_is_shown_term_by_term(machine, cluster):
    report = machine.json("score", *cluster)
    assert report["score"] == pytest.approx(sum(term["score"] for term in report["terms"]))
    lines = machine.run("score", *cluster).out.splitlines()
    assert [line.split() for line in lines[2:]] == [
        ["default", "uneven", "memory", "0.1768"],
        ["default", "broken", "max_per_host", "3", "3000.0000"],
        ["Score:", "3000.1768"],
    ]


def test_rebalancing_a_snapshot_is_always_a_dry_run(machine, cluster):
    report = machine.json("rebalance", *cluster)
    assert report == machine.json("rebalance", "--dry-run", *cluster)
    assert sorted((m["app"], m["service"], m["from"], m["to"]) for m in report["moves"]) == [
        ("default", "web", "a", "b"),
        ("default", "web", "a", "c"),
    ]
    assert (report["score_after"], report["job"]) == (0, None)
    text = machine.run("rebalance", "--max-moves", 1, *cluster).out
    assert "1 move (a dry run); the score goes from 3000.1768 to 0.1021." in text


@pytest.mark.parametrize(
    ("options", "message"),
    [(("--max-moves", -1), "negative"), (("--pool", "defalt"), "did you mean default")],
)
def test_a_bad_option_names_its_fix(machine, cluster, options, message):
    assert message in machine.run("rebalance", *options, *cluster, status=2).err


@pytest.mark.full
def test_a_live_cluster_is_consolidated_and_spread_again(live, app):
    def hosts():
        return {row["host"] for row in app.instances() if row["state"] == "running"}

    app.run(web={"instances": 3, "memory": "2G"})
    report = live.json("rebalance", "--consolidate", "--wait", "--timeout", 90)
    assert (len(report["emptied"]), len(hosts())) == (2, 1)
    assert live.json("score")["score"] == pytest.approx(report["score_after"])
    assert live.json("rebalance", "--dry-run")["job"] is None
    assert len(live.json("rebalance", "--wait", "--timeout", 90)["moves"]) == 2
    assert len(hosts()) == 3
