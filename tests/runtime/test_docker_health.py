"""What the Docker runtime reports about an image's health check, and why a container exited."""

import secrets

import pytest

from serviced_sched.model.task import HealthCheck, Limits
from tests.runtime.benches import OTHER, WEB
from tests.support.containers import remove_image
from tests.support.waiting import until


@pytest.mark.parametrize(
    ("instruction", "check"),
    [
        (
            "--interval=2s --start-period=1m CMD test -f /ok",
            HealthCheck(("/bin/sh", "-c", "test -f /ok"), interval=2, timeout=30, start_period=60),
        ),
        ("NONE", None),
    ],
)
def test_it_reads_the_images_check(in_docker, docker_client, busybox_image, instruction, check):
    name, source = (
        f"checked-{secrets.token_hex(4)}",
        docker_client.containers.create(busybox_image, "sh"),
    )
    source.commit(name, changes=f"HEALTHCHECK {instruction}")
    source.remove()
    try:
        in_docker.run(image=name)
        assert in_docker.seen().image_check == check
    finally:
        in_docker.remove_all()
        remove_image(docker_client.api, name)


def test_it_distinguishes_an_exit_from_a_stop_by_someone_else(in_docker, docker_client):
    in_docker.run("exit 0")
    assert in_docker.exited().ended_by == "itself"
    in_docker.run("trap 'exit 0' TERM; echo up; sleep 600 & wait", OTHER)
    until(lambda: "up" in in_docker.log(OTHER))
    docker_client.api.stop(in_docker.seen(OTHER).id)
    seen = in_docker.exited(OTHER)
    assert (seen.exit_code, seen.ended_by) == (0, "signal")


def test_a_child_that_was_killed_for_memory_is_not_the_cause_of_a_later_exit(in_docker):
    greedy = "(x=x; while true; do x=$x$x; done); echo child ended with $?; exit 3"
    in_docker.run(greedy, limits=Limits(memory=16 * 1024**2))
    seen = in_docker.exited()
    assert "child ended with 137" in in_docker.log(WEB)
    assert (seen.exit_code, seen.oom_killed) == (3, False)
