"""The records of the whole cluster: its identity, its live agents and its settings."""

from typing import Literal

from serviced_sched.model.network import DEFAULT_RANGE
from serviced_sched.model.value import Value

FORMAT_VERSION = 2  # the format of all the records in the store

MIN_CERTIFICATE_LIFE = 5.0  # Certificates count whole seconds, and are renewed after a third.

Role = Literal["scheduler", "worker"]


class Cluster(Value, frozen=True):
    id: str
    format: int


class Member(Value, frozen=True):
    """A live agent. The store deletes this record when the agent's session ends."""

    run: str  # an id that changes each time the agent starts
    installation: str  # an id that stays the same for one data directory on one machine
    roles: tuple[Role, ...]
    url: str
    secret: str  # other agents authenticate to this one with it
    version: str
    session_timeout: float
    format: int = 1  # the newest store format that it reads
    has_identity: bool = False  # whether its API has a certificate from the cluster's CA


class Orphan(Value, frozen=True):
    """The record that an agent writes instead of its status when it finds the store empty."""

    orphan_of: str = ""  # the id of its cluster


class Settings(Value, frozen=True):
    """The cluster settings that `config set` changes."""

    predictive_queue: bool = True
    max_running_jobs: int = 20
    auto_rebalance: bool = False
    rebalance_gain: float = 0.02  # the smallest drop in the score that justifies a move
    rebalance_settle: float = 300.0  # how long a host's state must have been unchanged
    rebalance_moves: int = 20  # the most moves in one automatic round
    brake_hosts: int = 2  # this many vanished hosts turn the brake on; 0 disables it
    brake_share: float = 0.2  # they must also be at least this share of their pool
    last_filter: int = 0  # the highest id of a removed filter, so that no id is used twice
    network_range: str = DEFAULT_RANGE  # new addresses come from it; those in use stay
    certificate_life: float = 90 * 86400.0  # of the certificates that the cluster's CAs issue
    prometheus_url: str = ""  # where the queries of autoscaled services are sent


DEFAULT_SETTINGS = Settings()
