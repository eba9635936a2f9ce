"""Which network paths are tested, and how the probes' arrival is read."""

import pytest

from serviced_sched.model.network_paths import (
    MAX_PATHS,
    PROBES_PER_PATH,
    Arrivals,
    choose_paths,
    classify_path,
    probes_for,
)


def test_a_small_cluster_has_every_path_tested():
    assert len(set(choose_paths("abcdef", "z"))) == 30
    assert choose_paths("a", "a") == choose_paths("", "a") == []


@pytest.mark.parametrize("size", [7, 16, 17, 5000])
def test_a_large_cluster_has_a_bounded_sample_tested_in_both_directions(size):
    paths = choose_paths([f"h{number}" for number in range(size)], "h3")
    assert len(set(paths)) == len(paths) == min(MAX_PATHS, 2 * (size - 1))
    assert all(path.count("h3") == 1 and path[::-1] in paths for path in paths)


@pytest.mark.parametrize("mtu", [576, 1420, 8920, 65000])
def test_a_path_has_ids_for_all_its_probes(mtu):
    probes = probes_for(mtu)
    assert len(set(probes)) == len(probes) <= PROBES_PER_PATH
    assert max(probe.mtu for probe in probes) == mtu


def test_the_probes_of_another_path_are_ignored():
    others = tuple(range(1000, 1000 + PROBES_PER_PATH))
    assert classify_path(1420, 0, Arrivals(1, others, others)) == ("blocked", 0)


def test_a_path_that_carries_only_tiny_packets_has_no_working_mtu():
    assert classify_path(1420, 7, Arrivals(1, (7,), (7,))) == ("too-small", 0)
