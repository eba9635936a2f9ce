"""Faults of agents and ZooKeeper members, each of which lasts for a `with` block."""

import signal
from contextlib import contextmanager
from functools import partial

from tests.support.network import partition


@contextmanager
def killed(rig, *victims):
    for victim in victims:
        victim.kill()
    try:
        yield
    finally:
        for victim in victims:
            victim.start()


@contextmanager
def frozen(rig, *victims):
    for victim in victims:
        victim.send(signal.SIGSTOP)
    try:
        yield
    finally:
        for victim in victims:
            victim.send(signal.SIGCONT)


def cut_off(rig, *victims, **directions):
    others = [each.node for each in (*rig.agents, *rig.ensemble.members) if each not in victims]
    return partition([victim.node for victim in victims], others, **directions)


FAULTS = {
    "killed": killed,
    "frozen": frozen,
    "cut-off": cut_off,
    "deaf": partial(cut_off, outgoing=False),
    "mute": partial(cut_off, incoming=False),
}
DOCKER_FAULTS = {
    "refusing": lambda rig, host: host.docker.refusing(),
    "hanging": lambda rig, host: host.docker.hanging(),
}
