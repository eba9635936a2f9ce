"""The cluster's identity, and the agents that are in it now.

What holds for the whole cluster.
"""

from typing import Literal

from serviced_sched.model.network import DEFAULT_RANGE
from serviced_sched.model.value import Value

FORMAT_VERSION = 2  # of everything in the store

Role = Literal["scheduler", "worker"]


class Cluster(Value, frozen=True):
    id: str
    format: int


class Member(Value, frozen=True):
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


class Settings(Value, frozen=True):
    predictive_queue: bool = True
    max_running_jobs: int = 20
    auto_rebalance: bool = False
    rebalance_gain: float = 0.02  # the least fall in the score that is worth moving for
    rebalance_settle: float = 300.0  # how long a host's state must have stood
    rebalance_moves: int = 20  # the most in one automatic round
    brake_hosts: int = 2  # the fewest whose vanishing trips the brake; 0: it never trips
    brake_share: float = 0.2  # and their least share of the pool
    last_filter: int = 0  # the highest id of a removed filter, so that no id is used twice
    network_range: str = DEFAULT_RANGE  # new addresses come from it; those in use stay


DEFAULT_SETTINGS = Settings()
