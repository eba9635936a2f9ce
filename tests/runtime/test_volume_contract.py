"""What every runtime does about volumes that are missing, or are another cluster's."""

import secrets

import pytest
from msgspec.structs import replace

from serviced_sched.model.storage import FoundVolume
from serviced_sched.model.task import Volume
from serviced_sched.runtime.interface import RuntimeFailure
from tests.runtime.benches import OTHER, WEB

DATA = Volume("volume", "data", "/data")
APPEND = "cd $SERVICED_SCHED_DIR/data; echo run >> runs; cat runs"


@pytest.fixture(params=["in_docker", "as_process", "in_memory"])
def bench(request):
    if request.param == "in_docker":
        request.getfixturevalue("docker_client")
    return request.getfixturevalue(request.param)


def own_volumes(bench):
    return [each for each in bench.runtime.volumes() if each.app]


def become_another_cluster(bench):
    """Returns the first cluster's id."""
    if not hasattr(bench.runtime, "stored"):
        bench.runtime = bench.new_runtime(cluster=bench.cluster[::-1] + "0")
        return bench.cluster
    first, bench.runtime.cluster = bench.runtime.cluster, "other"
    return first


def test_a_recorded_volume_is_never_created_again(bench):
    bench.run(volumes=(DATA,))
    bench.runtime.remove(WEB)
    assert own_volumes(bench) == [FoundVolume("data", "shop")]

    bench.runtime.remove_volume("shop", DATA)
    bench.runtime.remove_volume("shop", DATA)
    with pytest.raises(RuntimeFailure, match=r"its data is missing.*data$"):
        bench.run(ref=OTHER, volumes=(replace(DATA, must_exist=True),))
    assert own_volumes(bench) == []


def test_another_clusters_volume_is_refused_until_it_is_adopted(bench):
    bench.run(volumes=(DATA,))
    bench.runtime.remove(WEB)
    first = become_another_cluster(bench)
    assert own_volumes(bench) == [FoundVolume("data", "shop", first)]

    with pytest.raises(RuntimeFailure, match=rf"another cluster \({first}\).*volume adopt"):
        bench.run(ref=OTHER, volumes=(DATA,))
    bench.run(ref=OTHER, volumes=(replace(DATA, adopted=True),))
    assert bench.seen(OTHER).state == "running"


def test_an_adopted_volume_is_refused_while_its_first_cluster_uses_it(in_docker, docker_client):
    in_docker.run(volumes=(DATA,))
    first = become_another_cluster(in_docker)
    with pytest.raises(RuntimeFailure, match=f"cluster {first} is using"):
        in_docker.run(ref=OTHER, volumes=(replace(DATA, adopted=True),))


def test_a_driver_and_its_options_go_to_docker(in_docker, docker_client):
    options = {"type": "tmpfs", "device": "tmpfs", "o": "size=1m"}
    volume = replace(DATA, name=f"own-{secrets.token_hex(4)}", driver_opts=options)
    assert "tmpfs /data" in in_docker.output_of("cat /proc/mounts", volumes=(volume,))
    assert docker_client.volumes.get(volume.name).attrs["Options"] == options

    other = replace(volume, driver_opts=options | {"o": "size=2m"})
    with pytest.raises(RuntimeFailure, match="exists with another driver or other options"):
        in_docker.run(ref=OTHER, volumes=(other,))


def test_nfs_options_go_to_docker_and_a_failed_mount_uses_no_local_folder(in_docker, docker_client):
    options = {"type": "nfs", "o": "addr=127.0.0.1,port=1,soft,retry=0", "device": ":/export"}
    with pytest.raises(RuntimeFailure, match="mount"):
        in_docker.run(volumes=(replace(DATA, driver_opts=options),))
    label = f"serviced-sched.cluster={in_docker.cluster}"
    (volume,) = docker_client.volumes.list(filters={"label": label})
    assert volume.attrs["Options"] == options


def test_an_external_volume_is_used_by_its_name_and_never_created(in_docker, docker_client):
    volume = replace(DATA, name=f"legacy-{secrets.token_hex(4)}", external=True)
    with pytest.raises(RuntimeFailure, match=f"external volume {volume.name} does not exist"):
        in_docker.run(volumes=(volume,))
    docker_client.volumes.create(volume.name)
    assert FoundVolume(volume.name) in in_docker.runtime.volumes()
    assert in_docker.output_of(APPEND, volumes=(volume,)) == "run\n"
    assert docker_client.containers.list(all=True, filters={"volume": volume.name})
