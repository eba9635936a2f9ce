"""The cluster's identity, and the agents that are in it now."""

from typing import Literal

from serviced_sched.model.value import Value

FORMAT_VERSION = 2  # of everything in the store

Role = Literal["scheduler", "worker"]


class Cluster(Value, frozen=True):
    id: str
    format: int


class Presence(Value, frozen=True):
    """A live agent. The record ends with its session."""

    run: str  # differs for each start of the agent
    installation: str  # the same for each start from one data directory on one machine
    roles: tuple[Role, ...]
    url: str
    secret: str  # what other agents present to it
    version: str
    session_timeout: float
    format: int = 1  # the newest store format that it reads


class Orphan(Value, frozen=True):
    """An agent that finds the store empty leaves this in the place of its status record."""

    orphan_of: str = ""  # the id of its cluster
