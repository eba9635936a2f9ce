"""What a user wrote reaches the program unchanged, and no two things get the same name."""

import secrets
from collections import defaultdict
from itertools import product

import pytest
from msgspec.structs import replace

from serviced_sched.agent.worker.mounts import mounts_of
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.storage import VolumeId
from serviced_sched.model.task import ConfigFile, Volume
from serviced_sched.runtime.data_folders import disk_folder
from serviced_sched.runtime.docker.container import Owner
from serviced_sched.runtime.interface import CopyRef, RuntimeFailure
from tests.runtime.benches import OTHER, WEB
from tests.support.awkward import AWKWARD, HARMLESS, MARKUP, SHELL

WORDS = (AWKWARD, "-n", "--", "", "two words", "~", "a\necho run #")
PRINTED = "".join(f"<{word}>" for word in WORDS)


IN_FULL_IN_DOCKER = pytest.mark.parametrize(
    "real", [pytest.param("in_docker", marks=pytest.mark.full), "as_process"], indirect=True
)


@pytest.fixture(params=["in_docker", "as_process"])
def real(request):
    return request.getfixturevalue(request.param)


def test_arguments_variables_and_files_arrive_as_written(real):
    name = AWKWARD.replace("/", "")
    script = 'printf "<%s>" "$@" "$TEXT"; cat "$SERVICED_SCHED_DIR/etc/$NAME"; exec sleep 600'
    real.run(
        command=("sh", "-c", script, "sh", *WORDS),
        environment={"TEXT": AWKWARD, "NAME": name},
        configs=(ConfigFile(f"/etc/{name}", f"{AWKWARD}end\n"),),
    )
    real.printed("end")
    assert real.log() == f"{PRINTED}<{AWKWARD}>{AWKWARD}end\n"
    assert real.runtime.execute(WEB, ("printf", "<%s>", *WORDS), 60) == (0, PRINTED)


@IN_FULL_IN_DOCKER
def test_a_variable_may_have_any_name(real):
    name = f"-{MARKUP}{SHELL}{HARMLESS}"
    assert f"{name}=a=b\n" in real.output_of(command=("env",), environment={name: "a=b"})


@pytest.mark.parametrize("entrypoint", ["printf '<%s>'\n", ("printf", "<%s>")])
@IN_FULL_IN_DOCKER
def test_the_words_of_a_command_stay_words_after_any_entrypoint(real, entrypoint):
    assert real.output_of(entrypoint=entrypoint, command=WORDS) == PRINTED


def test_a_comment_in_the_entrypoint_does_not_make_a_word_a_command(as_process):
    assert as_process.output_of(entrypoint="echo a # b", command=("\necho run #",)) == "a\n"


def test_a_command_line_is_never_an_option_of_the_shell(as_process):
    assert "-x: " in as_process.output_of(command="-x")
    assert as_process.seen().exit_code == 127


@pytest.mark.full
def test_labels_reach_docker_as_written(in_docker, docker_client):
    in_docker.output_of("true", labels={AWKWARD: AWKWARD})
    assert docker_client.containers.get(in_docker.seen().id).labels[AWKWARD] == AWKWARD


@pytest.mark.parametrize("image", ["x/../{}", "./{}", "/{}", "-{}", "{}?a", "`x`.y/{}", "{}\x1b"])
def test_an_image_is_never_taken_for_a_path_in_dockers_api(in_docker, busybox_image, image):
    with pytest.raises(RuntimeFailure, match="is not an image"):
        in_docker.runtime.prepare(in_docker.task(image=image.format(busybox_image)))


@pytest.mark.parametrize(
    "image", ["z", "a_b/c__d.e-f:V_1.2", "[::1]:5000/a:b", f"Host.example:1/a/b@sha256:{'0' * 64}"]
)
def test_every_form_of_reference_is_an_image(in_docker, image):
    # The second message comes from a daemon that is too old for an IPv6 registry.
    with pytest.raises(RuntimeFailure, match=r"is not on this host|no such image: \["):
        in_docker.runtime.prepare(in_docker.task(image=image))


def _appending_task(bench, word, volume, index=0):
    script = f"cd $SERVICED_SCHED_DIR/data; echo {word} >> file; cat file"
    assignment, task = (
        Assignment("shop.web", index, "a", 1, ""),
        bench.task(script, volumes=(volume,)),
    )
    return replace(task, volumes=mounts_of(assignment, task, (), {}, has_run=False))


@IN_FULL_IN_DOCKER
def test_each_index_has_its_own_volume(real):
    volume = Volume("volume", "data", "/data", per_instance=True)
    for ref, word, seen in (
        (WEB, "a", "a"),
        (OTHER, "b", "b"),
        (WEB._replace(serial=3), "c", "a c"),
    ):
        real.start(_appending_task(real, word, volume, ref.slot), ref)
        real.exited(ref)
        assert real.log(ref).split() == seen.split()


@pytest.mark.parametrize("order", ["ab", "ba"])
@pytest.mark.full
def test_volumes_whose_names_would_collide_stay_separate(in_docker, docker_client, order):
    host = f"host-{secrets.token_hex(3)}"
    usual = f"serviced-sched.{host}.b.c.0"
    users = {
        "a": (host, "b.web", Volume("volume", "c", "/data", per_instance=True)),
        "b": (f"{host}.b", "c.web", Volume("volume", "0", "/data")),
    }

    def run(word):
        name, service, volume = users[word]
        in_docker.runtime, ref = in_docker.new_runtime(host=name), CopyRef(service, 0, 1)
        in_docker.start(_appending_task(in_docker, word, volume), ref)
        in_docker.exited(ref)
        seen = in_docker.log(ref).split()
        in_docker.runtime.remove(ref)
        return seen

    first, second = order
    try:
        assert [run(first), run(second), run(first)] == [[first], [second], [first, first]]
        docker_client.api.remove_volume(usual)  # the first volume has the usual name
        assert run(second) == [second, second]
    finally:
        for volume in docker_client.volumes.list(filters={"name": f".{host}.b.c.0"}):
            volume.remove()


@pytest.mark.full
def test_a_volume_that_was_made_by_hand_is_used(in_docker, docker_client):
    made = docker_client.volumes.create(f"serviced-sched.{in_docker.host}.shop.data.0")
    in_docker.start(
        _appending_task(in_docker, "a", Volume("volume", "data", "/data", per_instance=True))
    )
    (mount,) = docker_client.containers.get(in_docker.seen().id).attrs["Mounts"]
    assert mount["Name"] == made.name


NAMES = ("a", "0", "1", "a-0", "a_0", "0-1")
HOSTS = (*NAMES, "a.0", "0.a", "a.a", "0.0", "a.", "a..0", "a.0.1", f"a.{'c' * 12}.1")
INDEXES = (0, 1, 10)
SOURCES = (*NAMES, *(f"{name}.{index}" for name, index in product(NAMES, INDEXES)))


def _collisions(name_of, *parts):
    users = defaultdict(list)
    for each in product(*parts):
        users[name_of(*each)].append(each)
    return {name: inputs for name, inputs in users.items() if inputs[1:]}


def test_no_two_containers_or_disks_have_the_same_name():
    def container(app, service, index, host, serial):
        return Owner("c" * 32, host).container_name(CopyRef(f"{app}.{service}", index, serial))

    def disk(datastore, app, service, index, volume):
        location = VolumeId(app, "disk", volume, True, index, service).default_location
        return disk_folder(datastore, app, location)

    assert not _collisions(container, NAMES, NAMES, INDEXES, HOSTS, INDEXES)
    assert not _collisions(disk, ("/d", "/d/a"), NAMES, NAMES, INDEXES, NAMES)


def test_only_volume_names_that_end_in_a_number_need_their_fallback_name():
    def volume(host, app, source):
        return Owner("c", host).volume(app, source)

    shared = _collisions(lambda *each: volume(*each).name, HOSTS, NAMES, SOURCES)
    assert shared
    assert all(name.rpartition(".")[2].isdecimal() for name in shared)
    assert not _collisions(lambda *each: volume(*each).fallback_name, HOSTS, NAMES, SOURCES)
