"""Which build a tag stands for, given what hosts and a registry say."""

import threading
from functools import partial
from types import SimpleNamespace

import pytest

from serviced_sched.api import image_hosts
from serviced_sched.model.access import Grant, Token
from serviced_sched.model.builds import RegistryAnswer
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
SILENT = None


class Source:
    def __init__(self, held, registry):
        self._held, self._registry, self.asked = held, registry, []

    def on_host(self, images):
        if self._held is SILENT:
            raise RuntimeDown("no Docker")
        self.asked += images
        return dict.fromkeys(images, self._held)

    def in_registry(self, images):
        self.asked += (f"registry: {image}" for image in images)
        found = {image: self._registry.get(image, "") for image in images}
        return {name: RegistryAnswer(b, "" if b else "it is down") for name, b in found.items()}


def ask(held, registry=None, recorded="", **keys):
    """The build, or None to keep the recorded one; whether a registry was asked; the warnings."""
    (service,) = definitions({"name": "web", "image": IMAGE} | keys).services
    sources = {name: Source(own, registry or {}) for name, own in zip("abc", held, strict=False)}
    found = look_up_builds([ImageQuery(service, recorded, list(sources))], sources)
    asked = any("registry: " in each for source in sources.values() for each in source.asked)
    return next(iter(found.builds[service.key]), None), asked, found.warnings


@pytest.mark.parametrize(
    ("held", "policy", "build", "asks_registry"),
    [
        ([(), ()], "missing", NEW, True),
        ([PULLED, ()], "missing", NEW, True),
        ([BUILT, ()], "missing", ID_1, False),
        ([BUILT, SILENT], "missing", ID_1, False),
        ([BUILT, REBUILT], "missing", NEW, True),
        ([BUILT, BUILT], "always", NEW, True),
        ([PULLED, PULLED], "never", OLD, False),
        ([PULLED, BUILT], "never", ID_1, False),
        ([(), ()], "never", None, False),
    ],
)
def test_the_registry_decides_unless_the_image_is_the_hosts_own(held, policy, build, asks_registry):
    assert ask(held, {IMAGE: NEW}, pull_policy=policy) == (build, asks_registry, [])


def test_the_containerd_store_s_digest_counts_only_if_the_registry_knows_it():
    assert ask([IN_CONTAINERD], {IMAGE: NEW})[0] == ID_1
    assert ask([IN_CONTAINERD], {IMAGE: NEW, IN_CONTAINERD[1]: IN_CONTAINERD[1]})[0] == NEW
    assert ask([IN_CONTAINERD], recorded=ID_2)[0] == ID_1


@pytest.mark.parametrize("held", [[PULLED], [()], [SILENT], [BUILT, SILENT], [BUILT, REBUILT]])
def test_a_registry_that_is_down_changes_no_build(held):
    build, _, (warning,) = ask(held, recorded=NEW)
    assert build is None
    assert warning.startswith(f"default.web keeps build bbbbbbbbbbbb, as {IMAGE} could not be")


def test_a_new_service_uses_the_hosts_image_while_the_registry_is_down():
    assert ask([PULLED, ()]) == (OLD, True, [])
    build, _, (warning,) = ask([PULLED], pull_policy="always")
    assert (build, "it is down" in warning) == (OLD, True)


def test_hosts_that_disagree_are_named_and_no_public_image_settles_it():
    with pytest.raises(Blocked, match=r"box \(111111111111 on a, c; 222222222222 on b\)"):
        ask([BUILT, REBUILT, BUILT], {"box": f"box@{ID_2}"}, image="box")


def test_a_host_with_the_login_answers_for_one_without():
    (service,) = definitions({"name": "web", "image": IMAGE}).services
    sources = {"a": Source((), {}), "b": Source((), {IMAGE: NEW}), "c": Source((), {IMAGE: NEW})}
    assert look_up_builds([ImageQuery(service, "", "abc")], sources).builds == {service.key: (NEW,)}
    assert sources["c"].asked == [IMAGE]


def test_a_host_that_hangs_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(lookup, "LOOKUP_SECONDS", 0)
    (service,) = definitions({"name": "web", "image": IMAGE}).services
    released = threading.Event()
    sources = {"a": SimpleNamespace(on_host=lambda _: released.wait()), "b": Source(BUILT, {})}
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
    sources = {name: Source(BUILT, {}) for name in "abc"}
    monkeypatch.setattr(image_hosts, "_RemoteImages", lambda _, owner: sources[owner.run])

    def asked(role, app="shop", **keys):
        for source in sources.values():
            source.asked.clear()
        wanted = definitions({"name": "web", "image": "app"} | keys, app=app)
        connect = partial(image_hosts.connect_to_workers, stage.agent)
        BuildFinder(stage.agent.cache, connect).find(Token("", "t", role, ("shop",)), wanted)
        return [name for name, source in sources.items() if source.asked]

    with Stage(tmp_path, [host("a"), host("b"), host("c", pool="other")]) as stage:
        stage.apply("shop", {"name": "web"})
        for name in sources:
            member = Member(name, name, ("worker",), "http://worker.invalid", "", "", 10.0)
            overwrite(stage.agent.store, layout.key(layout.AGENTS, name), member)
        assert asked("operator", image="secret") == asked("viewer") == ["a", "b"]
        assert asked("viewer", image="secret") == asked("viewer", pool="other") == []
        with pytest.raises(Forbidden):
            asked("operator", app="bank")
        grant = Grant("shop", pools=("default",), hosts=("b", "c"))
        overwrite(stage.agent.store, layout.key(layout.GRANTS, "shop"), grant)
        assert (asked("operator"), asked("operator", pool="other")) == (["b"], [])
