import pytest

from tests.support.losses import GANETI

HOST = {"cores": 8, "memory": "8G", "resources": {"licences": 5}}
FULL = {
    "hosts": [HOST | {"name": n, "labels": {"zone": f"z{n}"}} for n in "abc"],
    "services": [{"name": "db", "instances": 3, "memory": "5G"}],
    "placements": [{"service": "db", "index": n, "host": at} for n, at in enumerate("abc")],
}


@pytest.fixture
def full(machine):
    return "--cluster", machine.write("full.json", FULL)


def test_check_says_how_many_would_not_fit_and_plan_shows_the_loss(machine, full):
    assert "1 instance would not fit" in machine.run("check", *full, status=1).out
    report = machine.json("check", "--lose", "zone", *full, status=1)
    assert report["redundant"] is False
    assert [(f["lose"], f["verdict"], f["unplaced"]) for f in report["failures"]] == [
        (zone, "stuck", 1) for zone in ("za", "zb", "zc")
    ]
    [named] = report["failures"][0]["instances"]
    for loss in ("a", "zone=za"):
        [pending] = machine.json("plan", "--without", loss, *full, status=1)["pending"]
        assert (pending["service"], pending["index"]) == (named["service"], named["index"])


def test_a_redundant_cluster_exits_with_zero(machine):
    report = machine.json("check", "--cluster", GANETI / "hand-exact-fit.data")
    assert (report["redundant"], report["failures"]) == (True, [])


def test_capacity_counts_named_resources(machine, full):
    report = machine.json("capacity", "--resource", "licences=2", *full)
    assert (report["resources"], report["fit"]) == ({"licences": 2}, 6)
    assert "of 2 licences, in" in machine.run("capacity", "--resource", "licences=2", *full).out


def test_capacity_prints_both_counts(machine, full):
    out = machine.run("capacity", "--memory", "1G", *full).out
    assert [line.split("  ")[0] for line in out.splitlines()[2:]] == [
        "without N+1",
        "with N+1 by host",
    ]
    assert "9    memory on 3 hosts" in out


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ("check --lose zoen", "did you mean zone?"),
        ("check --lose a", "plan --without a"),
        ("check --time-limit 0", "above 0"),
        ("plan --without nowhere", "HOST or LABEL=VALUE"),
        ("plan --without zone=q", "choose from za, zb, zc"),
        ("plan --without a --out saved.json", "cannot go with --out"),
        ("capacity", "above 0"),
        ("capacity --cpu 0 --memory 0", "above 0"),
        ("capacity --memory lots", "like 512M"),
        ("capacity --memory 1G --pool defualt", "did you mean default?"),
        ("capacity db --cpu 1", "its own size"),
        ("capacity db --resource licences=1", "its own size"),
        ("capacity --resource licences=0", "above 0"),
        ("capacity --resource licences=half", "--resource: 'half' is not an amount"),
        ("capacity --resource licenses=1", "did you mean licences?"),
        ("capacity dc", "no service"),
    ],
)
def test_bad_input_names_the_fix(machine, full, arguments, hint):
    assert hint in machine.run(*arguments.split(), *full, status=2).err


def test_an_agent_answers_the_same_questions(live):
    name = live.client.hosts()[0]["name"]
    assert live.client.check(time_limit=60)["losses"] == 3
    report = live.json("capacity", "--memory", "1G")
    assert 0 < report["fit_redundant"] < report["fit"] <= 24
    definitions = {"app": "supposed", "services": [{"name": "web", "instances": 3}]}
    placements = live.client.plan(definitions, without=[name])["placements"]
    homes = [each["host"] for each in placements if each["app"] == "supposed"]
    assert (len(homes), name in homes) == (3, False)
    assert "no host has a label" in live.run("check", "--lose", "nothing", status=2).err
