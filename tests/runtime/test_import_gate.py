"""An importing container waits for its rules, on a Docker daemon with a namespace of its own."""

import re
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from serviced_sched.model.container_options import ContainerOptions, Hook
from serviced_sched.model.imports import Import
from serviced_sched.model.network import Attachment, bridge_of, gateway_of, subnet_of
from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.runtime.network.import_rules import (
    LOCALHOST,
    ImportRules,
    Redirect,
    install_rules,
)
from tests.runtime.benches import OTHER, WEB
from tests.support import programs
from tests.support.image import imported_image
from tests.support.waiting import until

ADDRESS = "10.192.32.10"
IMPORTER = {"attachment": Attachment(ADDRESS, 1380), "imports": (Import("db", 80, 80),)}
NO_RULES = ImportRules(ADDRESS, ())


@pytest.fixture
def bench(on_own_host):
    return on_own_host


def pid_of(bench):
    """Returns the id of the container's first process, as seen from this machine."""
    container = until(lambda: (seen := bench.seen()) and seen.link and seen.id)
    for pid in sorted(psutil.pids()):
        with suppress(OSError):
            is_first = re.search(r"NSpid:.*\t1\n", Path(f"/proc/{pid}/status").read_text())
            if is_first and container in Path(f"/proc/{pid}/cgroup").read_text():
                return pid
    raise AssertionError("the container has no process")


def is_waiting(bench):
    return until(lambda: "sleep 0.05" in bench.shell("ps -o args | grep '^sleep' || true"))


def test_each_run_waits_for_its_rules_and_keeps_its_exit_code(bench):
    for run in (1, 2):
        bench.run("echo began $$; exit 3", init=False, user="nobody", **IMPORTER)
        assert is_waiting(bench)
        assert bench.log() == "began 1\n" * (run - 1)
        install_rules(pid_of(bench), NO_RULES, None)
        assert bench.exited().exit_code == 3
        assert bench.log() == "began 1\n" * run


def test_a_waiting_container_obeys_its_stop_signal(bench):
    bench.run(init=False, **IMPORTER)
    assert is_waiting(bench)
    bench.api.kill(bench.seen().id, "SIGTERM")
    assert bench.exited().exit_code == 143


def test_without_the_cluster_network_nothing_waits(bench):
    assert bench.output_of("echo began", imports=IMPORTER["imports"]) == "began\n"


@pytest.mark.full
def test_a_post_start_hook_waits_too(bench):
    hook = Hook(("sh", "-c", "cat /proc/sys/net/ipv4/conf/all/route_localnet > /tmp/seen"))
    with ThreadPoolExecutor() as pool:
        start = pool.submit(bench.run, container=ContainerOptions(post_start=(hook,)), **IMPORTER)
        pid = pid_of(bench)
        until(lambda: bench.shell("ps -o ppid,args | grep -c '^ *0 /bin/sh -c trap'") == "1\n")
        install_rules(pid, NO_RULES, None)
        start.result()
    assert bench.shell("cat /tmp/seen") == "1\n"


@pytest.mark.full
def test_the_images_entrypoint_and_variables_survive_a_shell_that_drops_some_variables(
    bench, own_host
):
    if not (dash := shutil.which("dash")):
        programs.missing("dash", "apt-get install dash")

    def add_dash(root):
        root.copy(dash, "/usr/bin/dash")
        root.copy_libraries_of(dash)

    with imported_image(own_host.docker, add_dash, "ENV image.key=2") as base:
        link = {"entrypoint": (), "command": ("ln", "-sf", "/usr/bin/dash", "/bin/sh")}
        bench.output_of(ref=OTHER, image=base, **link)
        changes = ['ENTRYPOINT ["env"]', 'CMD ["FROM_CMD=1"]']
        image = bench.api.commit(bench.seen(OTHER).id, changes=changes)["Id"]
        bench.runtime.remove(OTHER)
        bench.run(image=image, command=(), environment={"task.key": "a b"}, **IMPORTER)
        install_rules(pid_of(bench), NO_RULES, None)
        bench.exited()
        printed = set(bench.log().splitlines())
        bench.runtime.remove(WEB)
    assert {"FROM_CMD=1", "image.key=2", "task.key=a b"} <= printed
    assert not any("sched" in line for line in printed)


@pytest.mark.full
def test_an_image_without_a_shell_fails_with_the_reason(bench):
    bench.output_of("rm /bin/sh", OTHER)
    image = bench.api.commit(bench.seen(OTHER).id)["Id"]
    try:
        with pytest.raises(RuntimeFailure, match="its image has no /bin/sh, which `imports` need"):
            bench.runtime.start(WEB, bench.task(image=image, **IMPORTER))
    finally:
        bench.runtime.remove(WEB)
        bench.api.remove_image(image)


def test_rules_go_only_into_a_namespace_that_has_the_containers_address(bench):
    bench.run(**IMPORTER)
    with pytest.raises(RuntimeFailure, match="does not have the container's address"):
        install_rules(pid_of(bench), ImportRules("10.192.32.11", ()), None)
    with pytest.raises(RuntimeFailure, match="does not have the container's address"):
        # This thread is in the testbed, on the operator's node.
        install_rules(threading.get_native_id(), ImportRules(LOCALHOST, ()), None)
    assert is_waiting(bench)


def test_a_redirect_is_balanced_and_one_with_no_destination_is_refused(bench):
    script = "for p in 81 82 83; do nc -ll -p $p -e echo $p & done; wait"
    bench.run(script, **IMPORTER)
    redirects = (
        Redirect(LOCALHOST, "tcp", 80, ((ADDRESS, 81), (ADDRESS, 82))),
        Redirect("127.128.0.1", "tcp", 83, ()),
        Redirect(LOCALHOST, "udp", 83, ()),
    )
    install_rules(pid_of(bench), ImportRules(ADDRESS, redirects), None)
    until(lambda: bench.shell("netstat -ltn | grep -c ':8[123] '") == "3\n")
    for host in ("localhost", ADDRESS):
        answers = bench.shell(f"for n in $(seq 30); do nc {host} 80; done")
        assert set(answers.split()) == {"81", "82"}
    assert "refused" in bench.shell("! nc 127.128.0.1 83")
    assert "::1" not in bench.shell("ip address show lo")


@pytest.mark.full
def test_what_listens_on_loopback_stays_out_of_a_neighbours_reach(bench, own_host):
    private, bridge = "127.9.9.9", bridge_of(subnet_of(ADDRESS))
    bench.run(f"exec httpd -f -p {private}:80 -h /www", **IMPORTER)
    install_rules(pid := pid_of(bench), NO_RULES, None)
    until(lambda: bench.shell(f"wget -qO- http://{private}/"))
    # The simulated host acts as the neighbour. Both settings vanish with the bridge.
    own_host.run("sh", "-c", f"echo 1 > /proc/sys/net/ipv4/conf/{bridge}/route_localnet")
    own_host.run("ip", "route", "add", private, "via", ADDRESS, "table", "local")

    def connect():
        with own_host.node.entered():
            socket.create_connection((private, 80), 1, (gateway_of(subnet_of(ADDRESS)), 0)).close()

    with pytest.raises(TimeoutError):
        connect()
    unguard = ["nft", "flush chain ip serviced-sched guard_loopback"]
    subprocess.run(["nsenter", f"--target={pid}", "--net", *unguard], check=True)
    connect()
