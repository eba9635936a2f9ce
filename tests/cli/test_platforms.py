"""An image is built for its hosts' CPU, and one that they cannot run is not deployed."""

import pytest

from serviced_sched.cli.project.platforms import check_image, choose_platform, host_architectures
from serviced_sched.model.container_options import ContainerOptions
from serviced_sched.model.errors import BadInput
from serviced_sched.model.service import Service
from serviced_sched.model.task import Task

BOTH = ("linux/arm64/v8", "linux/amd64")


def web(platform="", **keys):
    task = Task(image="shop-web", container=ContainerOptions(platform=platform))
    return Service("web", "shop", task, **keys)


@pytest.mark.parametrize(
    ("platform", "listed", "hosts", "expected"),
    [
        ("", (), {"arm64"}, ""),
        ("", (), set(), ""),
        ("", (), {"amd64"}, "linux/amd64"),
        ("", BOTH, {"amd64"}, "linux/amd64"),
        ("", BOTH, set(), "linux/arm64/v8"),
        ("linux/x86_64", BOTH, {"amd64", "arm64"}, "linux/x86_64"),
    ],
)
def test_an_arm_laptop_builds_for_the_hosts(platform, listed, hosts, expected):
    assert choose_platform(web(platform), listed, hosts, "arm64") == expected


@pytest.mark.parametrize(
    ("platform", "listed", "hosts", "message"),
    [
        ("", (), {"amd64", "arm64"}, "its hosts are amd64 and arm64"),
        ("", BOTH[:1], {"amd64"}, "add linux/amd64 to `build.platforms`"),
        ("linux/riscv64", BOTH, {"amd64"}, "add that to `build.platforms`"),
    ],
)
def test_a_build_that_cannot_suit_the_hosts_is_refused(platform, listed, hosts, message):
    with pytest.raises(BadInput, match=message):
        choose_platform(web(platform), listed, hosts, "arm64")


def test_only_a_named_platform_may_differ_from_the_hosts():
    assert check_image(web(), "amd64", {"amd64"}) == []
    assert "must emulate" in check_image(web("linux/arm64"), "arm64", {"amd64"})[0]
    for service in web(), web("linux/amd64"):
        with pytest.raises(BadInput, match="an image for arm64 here, and its hosts are amd64"):
            check_image(service, "arm64", {"amd64"})


def test_only_the_hosts_that_a_service_may_use_count():
    hosts = [
        {"name": name, "pool": pool, "architecture": architecture, "runtimes": [runtime]}
        for name, pool, architecture, runtime in (
            ("a", "default", "amd64", "docker"),
            ("b", "default", "arm64", "docker"),
            ("c", "default", "riscv64", "process"),
            ("old", "default", "", "docker"),
            ("pi", "edge", "arm", "docker"),
        )
    ]
    services = web(), web(host="a"), web(hosts=("b", "c")), web(pool="edge")
    found = [host_architectures(service, hosts) for service in services]
    assert found == [{"amd64", "arm64"}, {"amd64"}, {"arm64"}, {"arm"}]
