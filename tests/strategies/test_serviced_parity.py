"""Compares the built-in strategies with serviced's.

Each case lists the hosts that serviced's own code picks, over every order of the hosts.
"""

import json
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest

from serviced_sched.placement import ServiceConfig, StrategyHost
from serviced_sched.planning.planner import plan
from tests.support.builders import cluster, host, service

LINES = (Path(__file__).parents[1] / "data" / "serviced-cases.jsonl").read_text().splitlines()
CASES = [json.loads(line) for line in LINES]


def service_config(running, key="service"):
    return ServiceConfig(running[key], running["cpu_percent"], running["memory_bytes"], "")


def config_with_estimates(running, key="service"):
    config = replace(service_config(running, key), counts_estimates=True)
    if running["cpu_percent"] or running["memory_bytes"]:
        return config
    default = {"requested_core_percent": 10, "requested_memory_bytes": 128 * 1024**2}
    return replace(config, reserves_nothing=True, **default)


def chosen_by_select_host(case, config_of=service_config):
    hosts = [
        StrategyHost(h["id"], h["cores"], h["memory_bytes"], tuple(map(config_of, h["running"])))
        for h in case["hosts"]
    ]
    strategy = import_module(f"serviced_strategies.{case['strategy'].replace('-', '_')}")
    chosen = strategy.select_host(config_of(case["service"], "id"), hosts)
    return chosen and chosen.host_id


def chosen_by_planner(case, oversubscribe=True):
    def sized(name, request, instances=1, **fields):
        cpu, memory = request["cpu_percent"] * 10, request["memory_bytes"]
        return service(name, instances, cpu=cpu, memory=memory, **fields)

    others, placed = [], {"app": []}
    for each in case["hosts"]:
        for running in each["running"]:
            if running["service"] == case["service"]["id"]:
                placed["app"].append(each["id"])
            else:
                others.append(sized(f"other-{len(others)}", running))
                placed[others[-1].name] = [each["id"]]
    count = len(placed["app"]) + 1
    new = sized(
        "app", case["service"], count, strategy=case["strategy"], oversubscribe=oversubscribe
    )
    hosts = [host(h["id"], cpu=h["cores"] * 1000, memory=h["memory_bytes"]) for h in case["hosts"]]
    actions = plan(cluster(hosts, [new, *others], placed), 0).actions
    return actions[0].host if actions else None


@pytest.mark.parametrize("choose", [chosen_by_select_host, chosen_by_planner])
def test_every_choice_is_one_that_serviced_makes(choose):
    assert len(CASES) == 400
    wrong = [case["name"] for case in CASES if choose(case) not in (case["acceptable"] or [None])]
    assert wrong == []


def has_exact_room(each, request):
    def fits(amount, total):
        used = sum(running[amount] for running in each["running"])
        return not request[amount] or used + request[amount] <= total

    return fits("cpu_percent", each["cores"] * 100) and fits("memory_bytes", each["memory_bytes"])


def test_without_oversubscribing_the_ranking_counts_estimates_over_hosts_with_exact_room():
    differing = 0
    for case in CASES:
        with_room = [each for each in case["hosts"] if has_exact_room(each, case["service"])]
        exact = chosen_by_planner(case, oversubscribe=False)
        expected = chosen_by_select_host(case | {"hosts": with_room}, config_with_estimates)
        assert exact == expected, case["name"]
        differing += exact != chosen_by_planner(case)
    assert differing > 40  # This shows that the cases distinguish the two modes.
