"""Tests which build a tag means, for various answers from hosts and a registry."""

import threading
from functools import partial
from types import SimpleNamespace

import pytest

from serviced_sched.api import worker_images
from serviced_sched.model.access import Grant, Token
from serviced_sched.model.builds import RegistryAnswer, built_name
from serviced_sched.model.cluster import Member
from serviced_sched.model.errors import Blocked, Forbidden
from serviced_sched.operations.builds import lookup
from serviced_sched.operations.builds.finder import BuildFinder
from serviced_sched.operations.builds.lookup import ImageQuery, look_up_builds
from serviced_sched.runtime.interface import RuntimeDown
from serviced_sched.store import layout
from serviced_sched.store.interface import Put
from tests.support.builders import definitions, host
from tests.support.stage import Stage

IMAGE = "registry.invalid/web"
ID_1, ID_2 = (f"sha256:{digit * 64}" for digit in "12")
OLD, NEW = (f"{IMAGE}@sha256:{digit * 64}" for digit in "ab")
BUILT, REBUILT, PULLED = (ID_1,), (ID_2,), (OLD, ID_1)
IN_CONTAINERD = (ID_1, f"{IMAGE}@{ID_1}")  # whether it was built or pulled
NO_ANSWER = None


class FakeImageSource:
    def __init__(self, on_hosts, registry):
        self._on_host, self._registry, self.asked = on_hosts, registry, []

    def on_host(self, images):
        if self._on_host is NO_ANSWER:
            raise RuntimeDown("no Docker")
        self.asked += images
        return dict.fromkeys(images, self._on_host)

    def in_registry(self, images):
        self.asked += (f"registry: {image}" for image in images)
        found = {image: self._registry.get(image, "") for image in images}
        return {name: RegistryAnswer(b, "" if b else "it is down") for name, b in found.items()}


def find_build(on_hosts, registry=None, recorded="", **keys):
    """Returns the build (None keeps the recorded one), if a registry was asked, and warnings."""
    (service,) = definitions({"name": "web", "image": IMAGE} | keys).services
    sources = {
        name: FakeImageSource(names, registry or {})
        for name, names in zip("abc", on_hosts, strict=False)
    }
    found = look_up_builds([ImageQuery(service, recorded, list(sources))], sources)
    asked = any("registry: " in each for source in sources.values() for each in source.asked)
    return next(iter(found.builds[service.key]), None), asked, found.warnings


@pytest.mark.parametrize(
    ("on_hosts", "policy", "build", "asks_registry"),
    [
        ([(), ()], "missing", NEW, True),
        ([PULLED, ()], "missing", NEW, True),
        ([BUILT, ()], "missing", ID_1, False),
        ([BUILT, NO_ANSWER], "missing", ID_1, False),
        ([BUILT, REBUILT], "missing", NEW, True),
        ([BUILT, BUILT], "always", NEW, True),
        ([PULLED, PULLED], "never", OLD, False),
        ([PULLED, BUILT], "never", ID_1, False),
        ([(), ()], "never", None, False),
    ],
)
def test_the_registry_decides_unless_the_image_was_built_on_the_hosts(
    on_hosts, policy, build, asks_registry
):
    assert find_build(on_hosts, {IMAGE: NEW}, pull_policy=policy) == (build, asks_registry, [])


def test_a_containerd_digest_counts_only_if_the_registry_knows_it():
    assert find_build([IN_CONTAINERD], {IMAGE: NEW})[0] == ID_1
    assert find_build([IN_CONTAINERD], {IMAGE: NEW, IN_CONTAINERD[1]: IN_CONTAINERD[1]})[0] == NEW
    assert find_build([IN_CONTAINERD], recorded=ID_2)[0] == ID_1


@pytest.mark.parametrize(
    "on_hosts", [[PULLED], [()], [NO_ANSWER], [BUILT, NO_ANSWER], [BUILT, REBUILT]]
)
def test_a_registry_that_is_down_changes_no_build(on_hosts):
    build, _, (warning,) = find_build(on_hosts, recorded=NEW)
    assert build is None
    assert warning.startswith(f"default.web keeps build bbbbbbbbbbbb, as {IMAGE} could not be")


@pytest.mark.parametrize(
    ("image", "on_hosts", "policy", "build", "asks_registry"),
    [
        ("acme/web", [(), ()], "missing", None, False),
        ("acme/web", [(), NO_ANSWER], "missing", None, False),
        ("acme/web", [(f"acme/web@{ID_1}", ID_2)], "missing", None, False),
        ("acme/web", [BUILT], "missing", ID_1, False),
        ("acme/web", [()], "always", f"acme/web@{ID_2}", True),
        (IMAGE, [()], "missing", NEW, True),
    ],
)
def test_docker_hub_does_not_replace_an_image_that_was_sent_to_the_cluster(
    image, on_hosts, policy, build, asks_registry
):
    registry, sent = {IMAGE: NEW, "acme/web": f"acme/web@{ID_2}"}, built_name("default", ID_1)
    found = find_build(on_hosts, registry, sent, image=image, pull_policy=policy)
    assert found == (build, asks_registry, [])


def test_a_new_service_uses_the_hosts_image_while_the_registry_is_down():
    assert find_build([PULLED, ()]) == (OLD, True, [])
    build, _, (warning,) = find_build([PULLED], pull_policy="always")
    assert (build, "it is down" in warning) == (OLD, True)


def test_hosts_with_different_images_are_named_and_docker_hub_does_not_decide():
    with pytest.raises(Blocked, match=r"box \(111111111111 on a, c; 222222222222 on b\)"):
        find_build([BUILT, REBUILT, BUILT], {"box": f"box@{ID_2}"}, image="box")


def test_a_host_with_the_login_answers_for_one_without():
    (service,) = definitions({"name": "web", "image": IMAGE}).services
    sources = {
        "a": FakeImageSource((), {}),
        "b": FakeImageSource((), {IMAGE: NEW}),
        "c": FakeImageSource((), {IMAGE: NEW}),
    }
    assert look_up_builds([ImageQuery(service, "", "abc")], sources).builds == {service.key: (NEW,)}
    assert sources["c"].asked == [IMAGE]


def test_a_host_that_hangs_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(lookup, "LOOKUP_SECONDS", 0)
    (service,) = definitions({"name": "web", "image": IMAGE}).services
    released = threading.Event()
    sources = {
        "a": SimpleNamespace(on_host=lambda _: released.wait()),
        "b": FakeImageSource(BUILT, {}),
    }
    try:
        assert (
            look_up_builds([ImageQuery(service, "", "ab")], sources).builds[service.key][0] == ID_1
        )
    finally:
        released.set()


def overwrite(store, key, value):
    old = store.read([key]).get(key)
    store.commit([Put(key, layout.encode(value), old.version if old else None)])


def test_a_token_learns_only_of_images_that_it_could_deploy(tmp_path, monkeypatch):
    sources = {name: FakeImageSource(BUILT, {}) for name in "abc"}
    monkeypatch.setattr(worker_images, "_RemoteImages", lambda worker: sources[worker.host])

    def hosts_asked(role, app="shop", **keys):
        for source in sources.values():
            source.asked.clear()
        wanted = definitions({"name": "web", "image": "app"} | keys, app=app)
        connect = partial(worker_images.connect_to_workers, stage.agent)
        BuildFinder(stage.agent.cache, connect).find(Token("", "t", role, ("shop",)), wanted)
        return [name for name, source in sources.items() if source.asked]

    with Stage(tmp_path, [host("a"), host("b"), host("c", pool="other")]) as stage:
        stage.apply("shop", {"name": "web"})
        for name in sources:
            member = Member(name, name, ("worker",), "http://worker.invalid", "", "", 10.0)
            overwrite(stage.agent.store, layout.key(layout.AGENTS, name), member)
        assert hosts_asked("operator", image="secret") == hosts_asked("viewer") == ["a", "b"]
        assert hosts_asked("viewer", image="secret") == hosts_asked("viewer", pool="other") == []
        with pytest.raises(Forbidden):
            hosts_asked("operator", app="bank")
        grant = Grant("shop", pools=("default",), hosts=("b", "c"))
        overwrite(stage.agent.store, layout.key(layout.GRANTS, "shop"), grant)
        assert (hosts_asked("operator"), hosts_asked("operator", pool="other")) == (["b"], [])
