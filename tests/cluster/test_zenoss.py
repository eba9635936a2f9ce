from itertools import pairwise
from math import inf
from pathlib import PurePosixPath

import pytest

from tests.support.containers import INDEX_PAGE
from tests.support.docker_view import page_at
from tests.support.waiting import until
from tests.support.zenoss import ADDRESS_TARGET, ZENOSS_CORE, write_zenoss_tree


def imported_name(path):
    """Two services are called MetricShipper, so each takes its parent's name too."""
    parts = PurePosixPath(path).parts
    return "-".join(parts[-2:] if parts[-1] == "MetricShipper" else parts[-1:]).replace(".", "-")


SERVICES = {imported_name(service["path"]): service for service in ZENOSS_CORE["services"]}


@pytest.mark.timeout(400)
@pytest.mark.full
def test_zenoss_core_runs_on_three_hosts_with_its_start_levels_in_order(cluster, tmp_path):
    cluster.start("a", "b", "c", cores=4, memory="8G", session_timeout=30)
    serve = f"exec httpd -f -p {ADDRESS_TARGET} -h /www"
    tree = write_zenoss_tree(tmp_path / "tree", "box:1", serve)

    cluster.run("apply", tree, "--wait", "--timeout", 300)

    containers = cluster.docker.containers()
    automatic = {name: s for name, s in SERVICES.items() if s["launch"] == "auto"}
    slots = [(name, index) for name, s in automatic.items() for index in range(s["instances"])]
    assert len(slots) == 34
    assert [(each.service, each.index) for each in containers] == sorted(slots)
    assert {each.state for each in containers} == {"running"}
    assert {each.host for each in containers} == {"a", "b", "c"}
    shown = {(r["service"], r["index"], r["host"], r["state"]) for r in cluster.report("ps")}
    assert shown == {(each.service, each.index, each.host, "running") for each in containers}
    stopped = {row["service"] for row in cluster.report("services") if row["state"] == "stopped"}
    assert len(stopped) == 2
    assert stopped == SERVICES.keys() - automatic.keys()

    starts = {}
    for each in containers:
        starts.setdefault(SERVICES[each.service]["start_level"] or inf, []).append(each.started_at)
    assert len(starts) > 2
    for earlier, later in pairwise(sorted(starts)):
        assert max(starts[earlier]) < min(starts[later]), f"level {later} overtook {earlier}"

    for each in containers:
        figures = SERVICES[each.service]
        greeting = cluster.docker.output(each)
        assert greeting.startswith(f"{PurePosixPath(figures['path']).name}/{each.index} of ")
        assert greeting.endswith(f": {figures['memory_bytes'] >> 20} MB in production\n")
        if figures["needs_address"]:
            assert until(lambda each=each: page_at(*each.ports[0]), what=each) == INDEX_PAGE
