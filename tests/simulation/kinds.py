"""The kinds of service that a seed chooses from, and their images."""

from dataclasses import replace
from math import inf

from tests.support.fake_runtime import Behaviour

SHARE = "/nas"
DATASTORES = [
    {"name": "ssd", "path": "/ssd", "size": "99G", "labels": {"tier": "ssd"}},
    {"name": "nas", "path": SHARE, "size": "99G", "shared": True, "labels": {"tier": "nas"}},
]
MAX_ATTEMPTS = 2
_CHECK = {"test": "true", "interval": 5, "retries": 2}
_NFS = {"type": "nfs", "device": ":/export"}


def _mount(name, **keys):
    return {"volumes": [{"source": name, "target": f"/{name}"} | keys]}


PLAIN = {
    "web": {"ports": ["80:80"]},
    "api": {"healthcheck": _CHECK, "memory": "2G"},
    "log": {"instances": "per-host"},
    "pair": {"standby": True},
    "app": {"depends_on": ["db"]},
    "job": {"strategy": "pack"},
    "zk": {"change_options": ["restartAllOnInstanceChanged"], "start_level": 1},
    "once": {"restart_policy": {"condition": "none"}},
    "retry": {"restart_policy": {"condition": "on-failure", "max_attempts": MAX_ATTEMPTS}},
    "migrate": {"one_shot": True},
    "site": {"depends_on": ["migrate"]},
    "batch": {"completes": True},
}
# A mount's target says whose data it is: see the sets below.
WITH_DATA = {
    "db": _mount("data") | {"memory": "2G"},
    "backup": _mount("data"),
    "files": {"volumes": ["/srv/files:/files"]},
    "shard": _mount("shard", per_instance=True),
    "pg": {},  # its image declares /pg
    "vm": _mount("vm", size="1G", requires="tier == ssd"),
    "san": _mount("san", size="1G", requires="tier == nas"),
    "nfs": _mount("nfs", driver_opts=_NFS),
    "node": _mount("node") | {"instances": "per-host"},
    "cache": _mount("scratch") | {"disposable_data": True},
}
USUAL_KINDS = [*PLAIN, *WITH_DATA]
# Only the seeds that aim at moves of data choose these.
WITH_DATA |= {
    "quorum": _mount("quorum", per_instance=True) | {"instances": 3, "min_available": 2},
    "twins": _mount("twins") | {"instances": 2, "min_available": 1},  # They can never move.
    "apart": _mount("apart") | {"instances": 2, "max_per_host": 1},
    "multi": {"volumes": ["data:/data", "more:/more"]},
}
KINDS = PLAIN | WITH_DATA
COMPANIONS = {"app": "db", "backup": "db", "site": "migrate"}
OWN_TARGETS = {"/shard", "/pg", "/vm", "/san", "/quorum", "/apart"}  # each instance has its own
COMMON_TARGETS = {"/data", "/files", "/nfs", "/twins", "/more"}  # there is one in the cluster
HOST_TARGETS = {"/node"}  # there is one on each host
ON_SHARED_STORAGE = {"san", "nfs"}
FINITE = {"migrate", "batch"}  # these exit when their work is done

GOOD_TAGS = {"v1": Behaviour(), "v2": Behaviour(), "slow": Behaviour(healthy_after=3)}
BAD_TAGS = {
    "missing": Behaviour(pullable=False),
    "broken": Behaviour(startable=False),
    "crashing": Behaviour(exits_after=0.5, exit_code=1),
    "sick": Behaviour(healthy_after=inf),
}


def kind_of(name):
    """Returns the kind of a service, given its name or key from before or after a rename."""
    return name.rpartition(".")[2].partition("-")[0]


def other_names(name):
    kind = kind_of(name)
    return [other for other in (kind, f"{kind}-x", f"{kind}-y") if other != name]


def image_of(kind, tag):
    """Returns an image name for this kind of service.

    A rename is recognised by the image's repository, so each kind with data has its own.
    """
    return f"{kind}:{tag}" if kind in WITH_DATA or kind in FINITE else tag


def tag_of(image):
    return image.rpartition(":")[2]


def _behaviour(kind, usual):
    if kind in FINITE and usual.exits_after is None:
        return replace(usual, exits_after=2.0)
    return replace(usual, volumes=("/pg",)) if kind == "pg" else usual


TASK_IMAGE, LONG_TASK_IMAGE = "task:short", "task:long"  # A long one outlasts a lease.
_TASKS = {TASK_IMAGE: Behaviour(exits_after=2.0), LONG_TASK_IMAGE: Behaviour(exits_after=20.0)}
BEHAVIOURS = _TASKS | {
    image_of(kind, tag): _behaviour(kind, usual)
    for kind in KINDS
    for tag, usual in (GOOD_TAGS | BAD_TAGS).items()
}
