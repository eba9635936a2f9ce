from random import Random

import pytest
from msgspec.structs import replace

from benchmarks import stranding
from benchmarks.stranding import HOUR, BrokenRun, Event
from serviced_sched.model.assignment import Assignment
from tests.support.builders import G, host, service

HOSTS = [host("a", cpu=4000, memory=8 * G), host("b", cpu=4000, memory=8 * G)]


def sized(name, cores, instances=1):
    return service(name, instances, cpu=1000 * cores, memory=cores * G)


def test_it_stops_at_the_first_refusal_and_a_departure_frees_room():
    first, small, large = sized("first", 4, 2), sized("small", 1, 2), sized("large", 4)
    day = [first, replace(first, state="removed"), small, large, sized("last", 3)]
    events = [Event(HOUR * n, each) for n, each in enumerate(day)]
    spread, packed = (stranding.run(HOSTS, events, name) for name in ("balance", "pack"))
    assert (spread, spread.stranded) == ((3, 75, 87.5), 75)
    assert (packed, packed.stranded) == ((4, 25, 62.5), 25)


@pytest.mark.parametrize(
    ("placed", "message"),
    [
        ({"old": "aa"}, "overfull"),
        ({"old": "ab", "gone": "a"}, "has left"),
        ({"old": "a"}, "not the one service"),
        ({"old": "ab"}, "would have fitted"),
    ],
)
def test_the_measure_finds_a_broken_run(placed, message):
    running = {each.key: each for each in (sized("old", 3, 2), sized("new", 1))}
    assignments = [
        Assignment(f"default.{name}", 0, at, 1, "") for name in placed for at in placed[name]
    ]
    with pytest.raises(BrokenRun, match=message):
        stranding.measure(HOSTS, running, assignments, running["default.new"])


@pytest.mark.parametrize("largest", [2, 8])
def test_demand_ends_the_day_above_the_capacity_of_50_hosts(largest):
    hosts, events = stranding.make_hosts(Random(1)), stranding.make_day(Random(1), largest)
    left = [each.service for each in events if each.time > 24 * HOUR]
    demand = sum(each.cpu * each.instances for each in left) / sum(each.cpu for each in hosts)
    assert len(hosts) == 50
    assert max(each.cpu for each in left) == 1000 * largest
    assert 1.1 < demand < 1.5


@pytest.mark.full
def test_least_waste_strands_less_than_balance(capsys):
    stranding.main(["--seeds", "1", "--strategies", "least-waste", "balance"])
    least, balance = (float(line.split()[1][:-1]) for line in capsys.readouterr().out.splitlines())
    assert least < balance / 2
