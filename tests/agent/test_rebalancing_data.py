"""The leader carries out `rebalance --move-data`, and moves data for nothing else unasked."""

import pytest

from serviced_sched.model.errors import BadInput
from serviced_sched.model.job import Filter
from tests.support.builders import host
from tests.support.fake_data import ROW_BYTES
from tests.support.moving_data import deploy, run_to, volumes

BANDWIDTH = 2**20
ROWS = {"large": 50_000, "small": 5, "shared": 20}


def user_of(volume, name=None, memory="2G", **keys):
    return {"name": name or volume, "memory": memory, "volumes": [f"{volume}:/data"]} | keys


@pytest.fixture
def sim(simulate):
    """Three groups of 2G each run on host a, and b and c are empty."""
    sim = simulate([host("a")])
    sharers = (user_of("shared", name, "1G") for name in ("app", "cron"))
    deploy(sim, user_of("large"), user_of("small"), *sharers)
    for name, count in ROWS.items():
        sim.runtimes["a"].data.rows["default", name] = list(range(count))

    def measure(wanted):
        begin = {name: sim.workers[name][1].transfers.begin_measuring for name in wanted}
        return {name: [begin[name](each).result() for each in wanted[name]] for name in wanted}

    sim.operator = sim.operator.measuring_with(measure)
    return sim


def data_by_host(sim):
    """Returns where the data is that is in use, having checked that it is complete."""
    found = {name: place for name, place, state in volumes(sim) if state == "in use"}
    for name, place in found.items():
        assert sim.runtimes[place].data.rows["default", name] == list(range(ROWS[name]))
    return found


def test_the_leader_makes_the_moves_of_the_answer_one_group_at_a_time(sim):
    at_once = set()
    sim.invariants.append(lambda: at_once.add(sum(v[2] == "moving" for v in volumes(sim))))
    answer = sim.operator.rebalance(move_data=True, bandwidth=BANDWIDTH)
    rows = {row["volumes"][0]: row for row in answer["data"]}
    assert {name: row["bytes"] // ROW_BYTES for name, row in rows.items()} == {
        "small": 5,
        "shared": 20,
    }
    assert {(row["from"], row["pause"]) for row in rows.values()} == {("a", 1)}
    run_to(sim, "stop")
    records = sim.snapshot().host_assignments["a"].volumes
    assert [each.transfer.bandwidth for each in records if each.transfer] == [BANDWIDTH]
    sim.change_leader()
    sim.run(5)
    job = sim.job(answer["job"])
    assert (job["state"], job["done"], job["total"]) == ("done", 3, 3)
    assert job["copied_bytes"] == job["total_bytes"] == 25 * ROW_BYTES
    assert data_by_host(sim) == {"large": "a"} | {name: row["to"] for name, row in rows.items()}
    assert all(sim.placed(move["service"]) == [(0, move["to"])] for move in answer["moves"])
    assert max(at_once) == 1
    assert sim.operator.rebalance(move_data=True)["job"] is None


def test_a_rebalance_that_data_holds_back_names_the_option(sim):
    answer = sim.operator.rebalance()
    assert answer["moves"] == []
    assert [each.partition("; ")[2] for each in answer["warnings"]] == ["--move-data may move them"]
    assert sim.operator.rebalance(move_data=True, max_moves=0)["warnings"] == []


@pytest.mark.full
def test_consolidating_brings_the_smaller_data_to_the_larger(sim):
    sim.operator.reschedule("large", 0, "b")
    sim.run(5)
    answer = sim.operator.rebalance(consolidate=True, move_data=True)
    sim.run(5)
    assert (answer["emptied"], sim.job(answer["job"])["state"]) == (["a"], "done")
    assert data_by_host(sim) == dict.fromkeys(ROWS, "b")


def test_a_job_that_has_waited_is_planned_again_with_its_options(sim):
    sim.operator.add_filter(Filter("", "pause"))
    answer = sim.operator.rebalance(1, move_data=True, bandwidth=BANDWIDTH)
    [move] = answer["moves"]
    sim.operator.cordon(move["to"])
    sim.run(60, tick=30)
    sim.operator.remove_filter("1")
    sim.run(5)
    job = sim.snapshot().jobs[answer["job"]]
    assert (job.bandwidth, job.data_size) == (BANDWIDTH, 5 * ROW_BYTES)
    [other] = {"b", "c"} - {move["to"]}
    assert data_by_host(sim) == {"large": "a", "shared": "a", "small": other}


@pytest.mark.full
def test_a_group_whose_copy_keeps_failing_is_skipped_and_the_others_move(sim):
    answer = sim.operator.rebalance(move_data=True)
    first, second = answer["data"]
    full = sim.runtimes[first["to"]].data
    full.disk_size, full.reports_free_space = ROW_BYTES, False
    sim.run(60)
    assert sim.job(answer["job"])["state"] == "failed"
    assert data_by_host(sim) == dict.fromkeys(ROWS, "a") | {second["volumes"][0]: second["to"]}


def test_a_bandwidth_alone_is_refused(sim):
    with pytest.raises(BadInput, match="add --move-data"):
        sim.operator.rebalance(bandwidth=BANDWIDTH)


@pytest.mark.full
@pytest.mark.parametrize("by", ["command", "setting", "schedule"])
def test_no_other_rebalance_moves_data(sim, by):
    """There is work without data to move, so the rebalance does run."""
    sim.operator.rebalance(move_data=True, dry_run=True)  # The sizes are known from now on.
    for name in "bc":
        sim.operator.cordon(name)
    sim.apply({"name": "web", "instances": 2})
    sim.run()
    for name in "bc":
        sim.operator.uncordon(name)
    if by == "command":
        assert sim.operator.rebalance()["data"] == []
    elif by == "setting":
        sim.operator.configure({"auto-rebalance": "yes", "rebalance-settle": 1})
    else:
        sim.operator.add_schedule("even", "rebalance", cron="* * * * *")
    sim.run(130, tick=5)
    assert ("rebalance", "done") in sim.jobs()
    assert {place for _, place in sim.placed("web")} == {"b", "c"}
    assert volumes(sim) == [(name, "a", "in use") for name in sorted(ROWS)]


@pytest.mark.full
@pytest.mark.parametrize("setting", ["make_room", "preempt"])
@pytest.mark.parametrize("has_data", [False, True])
def test_neither_making_room_nor_preemption_moves_data(simulate, setting, has_data):
    sim = simulate([host("a")])
    in_the_way = user_of("small") if has_data else {"name": "small"}
    deploy(sim, in_the_way, others="b", pools=[{"name": "default", setting: True}])
    sim.apply({"name": "urgent", "memory": "8G", "host": "a", "priority": 9})
    sim.run(60, tick=2)
    assert (sim.placed("small") == [(0, "b")]) == (not has_data)
    assert [place for _, place, _ in volumes(sim)] == (["a"] if has_data else [])
