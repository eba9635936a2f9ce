import pytest

from tests.support.waiting import until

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


def test_with_move_data_the_copies_are_listed_with_their_size_and_pause(machine):
    disk = {"source": "main", "target": "/data", "size": "4G"}
    stateful = CLUSTER | {
        "services": [{"name": "web", "instances": 3, "memory": "1G", "volumes": [disk]}],
        "datastores": [{"name": "ssd", "path": "/ssd", "size": "20G"}],
    }
    cluster = "--cluster", machine.write("stateful.json", stateful)
    text = machine.run("rebalance", "--move-data", "--bandwidth", "50M", *cluster).out
    assert text.count("(4G; expect a pause of a restart plus 1s)") == 2
    assert "2 moves (a dry run); the score goes from 0.1768 to 0.0000." in text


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


@pytest.mark.full
def test_a_live_cluster_is_consolidated_with_its_data(live, app):
    def writing(name, megabytes):
        """Each start adds a line, so the log shows whether the earlier ones have come along."""
        script = (
            "cd $SERVICED_SCHED_DIR/data; "
            f"test -e file || head -c {megabytes}M /dev/urandom > file; "
            "echo started >> starts; echo starts: $(wc -l < starts); exec sleep 600"
        )
        return {"command": ["sh", "-c", script], "memory": "2G", "volumes": [f"{name}:/data"]}

    def log(name):
        return live.run("logs", app[name]).out

    app.run(small=writing("small", 1), large=writing("large", 8))
    until(lambda: all("starts: 1" in log(name) for name in ("small", "large")))
    options = "--consolidate", "--move-data", "--bandwidth", "50M"
    report = live.json("rebalance", *options, "--wait", "--timeout", 90)
    [copy] = report["data"]
    assert (copy["volumes"], copy["bytes"] // 2**20) == (["small"], 1)
    assert {row["host"] for row in app.instances()} == {copy["to"]}
    until(lambda: "starts: 2" in log("small"))
