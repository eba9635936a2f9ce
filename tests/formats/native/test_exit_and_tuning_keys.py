import pytest

from serviced_sched.formats.native.read import parse_definitions
from serviced_sched.formats.native.write import definitions_document, to_yaml
from serviced_sched.model.access import privileges_of
from serviced_sched.model.errors import BadInput
from serviced_sched.model.service import UpdatePolicy
from serviced_sched.model.task import RestartPolicy, Tmpfs, Ulimit

EVERYTHING = """
services:
  - name: web
    image: nginx
    one_shot: yes
    restart_policy: {condition: on-failure, delay: 5s, max_attempts: 3, window: 2m}
    rollback_config: {}
    read_only: true
    tmpfs: [/tmp, "/run:size=1m,mode=755"]
    shm_size: 1G
    sysctls: [net.core.somaxconn=1024]
    ulimits: {nproc: 512, memlock: {soft: -1, hard: -1}}
    extra_hosts: ["a:10.0.0.1", "b=[::1]", "c:::1", "d=host-gateway"]
    security_opt: ["no-new-privileges:true"]
"""
CONFIG = {"configs": [{"target": "/run/a.conf", "content": ""}]}


def test_the_keys_are_read_and_written(read):
    definitions = read(EVERYTHING)
    (service,) = definitions.services
    task = service.task
    assert (task.one_shot, task.restart_policy) == (True, RestartPolicy("on-failure", 5, 3, 120))
    assert (service.rollback_config, service.is_movable) == (UpdatePolicy(monitor=5), False)
    assert task.tmpfs == (Tmpfs("/tmp"), Tmpfs("/run", "size=1m,mode=755"))
    assert task.ulimits == (Ulimit("memlock", -1, -1), Ulimit("nproc", 512, 512))
    assert task.extra_hosts == ("a:10.0.0.1", "b:::1", "c:::1", "d:host-gateway")
    assert privileges_of(task) == []
    assert read(to_yaml(definitions_document(definitions))).services == definitions.services


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rollback_config": {"failure_action": "rollback"}}, "pause or continue"),
        (
            {"rollback_config": {"order": "start-first"}, "on_disconnect": "wait"},
            "no second container",
        ),
        ({"one_shot": True, "healthcheck": {"tcp": 80}}, "remove its healthcheck"),
        ({"tmpfs": "/run/a.conf"} | CONFIG, "is a target twice"),
        ({"tmpfs": "/data/", "volumes": ["db:/data"]}, "is a target twice"),
        ({"ulimits": {"nofiles": 1}}, "did you mean nofile"),
        ({"ulimits": {"nofile": {"soft": -1, "hard": 5}}}, "below the soft limit"),
        ({"extra_hosts": ["db=other"]}, "like db=10.0.0.5"),
        ({"security_opt": ["seccomp=./profile.json"]}, "cannot name a file here"),
    ],
)
def test_conflicting_or_invalid_keys_are_refused(keys, message):
    with pytest.raises(BadInput, match=message):
        parse_definitions({"services": [{"name": "web", "image": "nginx"} | keys]})
