from serviced_sched.analysis.hosts_for_sizes import count_hosts
from serviced_sched.model.host import Size
from tests.support.builders import G, cluster, service


def count(memory, instances=4, placed="abcd", **fields):
    web = service("web", instances, memory=6 * G, **fields)
    snapshot = cluster("abcd", [web], {"web": placed})
    before = snapshot.fork()
    found = count_hosts(snapshot, 0.0, {web.key: Size(0, memory * G)} if memory else {})
    assert snapshot == before
    return found


def test_smaller_reservations_free_hosts():
    assert [count(size).used for size in (0, 4, 2)] == [4, 2, 1]


def test_the_rules_still_hold():
    assert count(1, max_per_host=2).used == 2
    assert count(1, movable=False).used == 4


def test_larger_reservations_take_empty_hosts_and_then_new_ones():
    def grown(instances):
        web = service("web", instances)
        snapshot = cluster("abcd", [web], {"web": "a" * instances})
        return count_hosts(snapshot, 0.0, {web.key: Size(0, 5 * G)})

    assert grown(3) == (3, 0, 0, [])
    assert grown(7) == (7, 3, 0, [])


def test_an_instance_that_fits_no_host_is_pending():
    assert count(9) == (0, 0, 4, [])


def test_a_host_whose_instances_cannot_move_is_overfull():
    assert count(9, 1, "b", movable=False) == (1, 0, 0, ["b"])


def test_instances_that_wait_today_need_hosts_too():
    assert count(0, 6) == (6, 2, 0, [])
    assert count(4, 6) == (3, 0, 0, [])
