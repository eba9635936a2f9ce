"""What an absent key means where that depends on other keys. Reading and writing share these."""

from serviced_sched.model.assignment import Goal
from serviced_sched.model.report import UP_AND_READY, CopyReport, Health, Phase
from serviced_sched.model.service import RunState

SETTLED: dict[Goal, CopyReport] = {
    "run": UP_AND_READY,
    "pause": CopyReport(phase="paused"),
    "stop": CopyReport(phase="stopped"),
    "hold": CopyReport(phase="prepared"),
    "follow": CopyReport(phase="prepared"),
}


def default_state(launch: str) -> RunState:
    return "stopped" if launch == "manual" else "running"


def default_ready(phase: Phase, health: Health) -> bool:
    return phase == "running" and health in ("none", "healthy")
