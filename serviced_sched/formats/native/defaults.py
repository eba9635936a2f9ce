"""What an absent key means where that depends on other keys. Reading and writing share these."""

from serviced_sched.model.network import NetworkKind
from serviced_sched.model.report import Health, Phase
from serviced_sched.model.service import RunState


def default_state(launch: str) -> RunState:
    return "stopped" if launch == "manual" else "running"


def default_ready(phase: Phase, health: Health) -> bool:
    return phase in ("running", "completed") and health in ("none", "healthy")


def default_network(runtimes: tuple[str, ...]) -> NetworkKind:
    """As for an agent."""
    return "wireguard" if "docker" in runtimes else "local"
