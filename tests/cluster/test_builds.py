"""All instances of a version run one build, on hosts with their own Docker and a real registry."""

import hashlib
import json
import socket
import time
from functools import partial
from pathlib import Path

import httpx
import pytest

from serviced_sched.runtime.docker.kept_images import KEPT_REPOSITORY
from tests.support import current_docker, programs
from tests.support.docker_host import DockerHost
from tests.support.testbed import source_tree
from tests.support.waiting import until

pytestmark = [pytest.mark.full, pytest.mark.timeout(600)]

SAME_TAG = Path(__file__).parents[1] / "data" / "faults" / "same-tag.yaml"
MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
WEB = {
    "name": "web",
    "command": ["sleep", "9999"],
    "update_config": {"monitor": "0s", "parallelism": 0},
}


@pytest.fixture(params=["classic", "containerd"])
def image_store(request, monkeypatch):
    """Docker's two image stores give an image different ids and digests."""
    if request.param == "containerd":
        if not current_docker.ENGINE.exists():
            programs.missing("A current Docker", "run `scripts/install-test-programs --full`")
        host = partial(DockerHost, engine=current_docker.ENGINE, settings=current_docker.SETTINGS)
        monkeypatch.setattr("tests.support.testbed.DockerHost", host)
    return request.param


def versions(testbed, app):
    testbed.settle(app, timeout=120)
    running = testbed.docker.running(app)
    return [int(testbed.docker.execute(each, "cat /version")) for each in running]


def manifest_of(registry, tag):
    url = f"http://{registry.address}/v2/web/manifests/{tag}"
    response = httpx.get(url, headers={"Accept": MANIFEST}, trust_env=False).raise_for_status()
    return response.headers["Docker-Content-Digest"], response.content


def retag(image, *agents):
    for agent in agents:
        agent.host.docker.api.tag(image, "box", "latest")


def test_only_apply_follows_a_tag_that_moved_on_the_hosts(testbed, tmp_path, image_store):
    a, b = testbed.start("a", "b")
    one, two = (a.host.docker.images.get(f"box:{n}").id for n in (1, 2))
    testbed.run("apply", SAME_TAG, "--wait")
    assert "unchanged" in testbed.run("apply", SAME_TAG).stdout

    retag("box:2", b)
    refusal = testbed.run("apply", SAME_TAG, status=1).stderr
    assert f"images as box:latest ({one[7:19]} on a; {two[7:19]} on b)" in refusal
    retag("box:2", a)
    testbed.run("scale", "web", 2)
    assert versions(testbed, "tag") == [1, 1]

    saved = tmp_path / "plan.json"
    shown = testbed.run("plan", SAME_TAG, "--out", saved).stdout
    assert f"tag.web changed: image (build {one[7:19]} -> {two[7:19]})" in shown
    retag("box:volume", a, b)
    testbed.run("apply", "--plan", saved)
    assert versions(testbed, "tag") == [2, 2]
    assert f"box:latest@{two[7:19]}" in testbed.run("services").stdout
    assert [row["digest"] for row in testbed.report("history", "web")] == [one, two]

    snapshot = tmp_path / "snapshot.yaml"
    snapshot.write_text(testbed.run("snapshot").stdout)
    offline = testbed.report("plan", SAME_TAG, "--cluster", snapshot)
    assert ([c["change"] for c in offline["changes"]], offline["actions"]) == (["unchanged"], [])

    for agent in (a, b):
        agent.host.docker.api.remove_image("box:1")
        agent.host.docker.images.prune()
    testbed.run("rollback", "web")
    assert versions(testbed, "tag") == [1, 1]

    for agent in (a, b):
        agent.host.docker.api.remove_image(two, force=True)
    before = testbed.docker.running("tag")
    testbed.run("rollback", "web", "--to", 2)
    gone = f"runs build {two[7:19]} of box:latest, which is not on this host"
    until(lambda: any(gone in row["reason"] for row in testbed.client.instances()))
    assert testbed.docker.running("tag") == before


@pytest.mark.parametrize(
    ("policy", "image_store"),
    [("missing", "classic"), ("always", "classic"), ("missing", "containerd")],
    indirect=["image_store"],
)
def test_only_apply_follows_a_tag_that_moved_in_a_registry(testbed, policy, image_store):
    testbed.start("s", role="scheduler")  # it has no Docker
    builder, *_ = testbed.add_hosts("builder", "a", "b")
    a, b = testbed.start("a", "b", role="worker")
    registry = testbed.start_registry()
    web = WEB | {"image": registry.push(builder, "box:1", "web:1"), "pull_policy": policy}

    def apply():
        answer = testbed.client.apply({"app": "shop", "services": [web]})
        return answer["changes"][0], answer["warnings"]

    first, _ = apply()
    assert first["digest"] == manifest_of(registry, "1")[0]
    assert versions(testbed, "shop") == [1]

    registry.push(builder, "box:2", "web:1")
    testbed.client.scale("web", 2)
    assert versions(testbed, "shop") == [1, 1]
    assert {each.host for each in testbed.docker.running("shop")} == {"a", "b"}
    second, _ = apply()
    assert (second["fields"], second["digest"]) == (["image"], manifest_of(registry, "1")[0])
    assert versions(testbed, "shop") == [2, 2]

    registry.stop()
    address, port = registry.address.split(":")
    with testbed.hub.entered(), socket.create_server((address, int(port))):  # it never answers
        began = time.monotonic()
        change, (warning,) = apply()
        assert time.monotonic() - began < 15
        assert (change["change"], "could not be checked" in warning) == ("unchanged", True)
        lost = testbed.docker.running("shop", host="a")[0]
        a.host.docker.api.remove_container(lost.id, force=True)
        until(lambda: len(testbed.docker.running("shop")) == 2)
        testbed.client.scale("web", 3)
        assert versions(testbed, "shop") == [2, 2, 2]
        b.host.docker.images.prune()
        testbed.client.rollback("web")
        assert versions(testbed, "shop") == [1, 1, 1]


def test_an_image_that_was_built_on_a_host_is_preferred_to_the_registrys(testbed, image_store):
    builder, *_ = testbed.add_hosts("builder", "a", "b")
    a, _ = testbed.start("a", "b")
    registry = testbed.start_registry()
    image = registry.push(builder, "box:1", "web:1")
    built = a.host.docker.containers.create("box:2", "true").commit(*image.rsplit(":", 1))
    web = WEB | {"image": image, "instances": "per-host"}
    app = testbed.apply(web)

    def b_lacks_it():
        return any("is not on this host" in row["reason"] for row in testbed.client.instances())

    until(b_lacks_it)
    (only,) = until(lambda: testbed.docker.running(app))
    assert (only.host, testbed.client.services()[0]["digest"]) == ("a", built.id)

    def apply_again():
        return testbed.client.apply({"app": app, "services": [web]})["changes"][0]["change"]

    assert apply_again() == "unchanged"
    if image_store == "classic":
        a.host.docker.images.push(image)
        assert versions(testbed, app) == [2, 2]
        assert apply_again() == "unchanged"
    else:  # this registry cannot put an OCI manifest over a Docker one, so it gets another tag
        registry.push(a.host, built.id, "web:built")
        assert versions(testbed, app) == [2, 2]


def test_an_upgrade_records_the_running_build_and_replaces_nothing(testbed, tmp_path):
    builder, _ = testbed.add_hosts("builder", "a")
    registry = testbed.start_registry()
    (a,) = testbed.start("a", source=source_tree("5c49b3b", tmp_path))
    pulled = {"name": "web", "image": registry.push(builder, "box:1", "web:1")}
    document = {"app": "shop", "services": [pulled, {"name": "local", "image": "box"}]}
    digests = [a.host.docker.images.get("box").id, manifest_of(registry, "1")[0]]
    testbed.client.apply(document)
    assert versions(testbed, "shop") == [1, 1]
    before = testbed.docker.running("shop")

    a.stop()
    a.source = None
    a.start().wait_until_ready()
    until(lambda: [row["digest"] for row in testbed.client.services()] == digests)
    until(lambda: testbed.client.status()["format"] == 2)
    assert not any("image" in c["fields"] for c in testbed.client.apply(document)["changes"])
    registry.push(builder, "box:2", "web:1")
    retag("box:2", a)
    assert versions(testbed, "shop") == [1, 1]
    assert testbed.docker.running("shop") == before
    assert [c["fields"] for c in testbed.client.apply(document)["changes"]] == [["image"]] * 2
    assert versions(testbed, "shop") == [2, 2]


def test_a_multi_platform_image_is_recorded_by_its_index(testbed):
    (a,) = testbed.start("a")
    registry = testbed.start_registry()
    registry.push(a.host, "box:2", "web:one-platform")
    digest, manifest = manifest_of(registry, "one-platform")
    kind = "application/vnd.docker.distribution.manifest.list.v2+json"
    platform = {"architecture": a.host.docker.version()["Arch"], "os": "linux"}
    entry = {"mediaType": MANIFEST, "size": len(manifest), "digest": digest, "platform": platform}
    index = json.dumps({"schemaVersion": 2, "mediaType": kind, "manifests": [entry]}).encode()
    url = f"http://{registry.address}/v2/web/manifests/all"
    httpx.put(
        url, content=index, headers={"Content-Type": kind}, trust_env=False
    ).raise_for_status()

    by_tag = WEB | {"image": f"{registry.address}/web:all"}
    by_digest = WEB | {"name": "pinned", "image": f"{registry.address}/web@{digest}"}
    app = testbed.apply(by_tag, by_digest)
    assert versions(testbed, app) == [2, 2]
    recorded = [row["digest"] for row in testbed.client.services(app=app)]
    assert recorded == [digest, f"sha256:{hashlib.sha256(index).hexdigest()}"]


def test_a_version_that_was_applied_before_its_hosts_joined_gets_one_build(testbed):
    testbed.start("s", role="scheduler")
    _, b = testbed.add_hosts("a", "b")
    b.docker.api.tag("box:2", "box", "latest")
    app = testbed.apply(WEB | {"image": "box", "instances": "per-host"})
    testbed.start("a", "b", role="worker")
    until(lambda: len(testbed.docker.running(app)) == 2)

    first, second = versions(testbed, app)
    assert first == second  # each host has both builds, under other tags
    image = b.docker.images.get(f"box:{first}")
    assert testbed.client.services()[0]["digest"] == image.id
    assert any(tag.startswith(KEPT_REPOSITORY) for tag in image.tags)
