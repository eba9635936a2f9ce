"""Decides which build of an image a copy runs, when its task names only a tag.

The worker reports the build that it finds. The leader records the first such report with the
version, and then names that build in each assignment. A new copy waits for this before it starts,
so hosts that hold different images under one tag do not start different builds.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.agent.worker.lifecycle import Progress, is_in_future
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.builds import Names, has_digest
from serviced_sched.model.names import split_key
from serviced_sched.model.task import Task
from serviced_sched.runtime.interface import Observed, Runtime

# The wait is limited, because during a rolling upgrade the leader may never name a build.
LEADER_WAIT = 10.0


class _Fetched(NamedTuple):
    names: Names
    time: float | None = None  # when the worker's loop first saw it


def with_build(task: Task, assignment: Assignment) -> Task:
    return replace(task, image_build=assignment.build) if assignment.build else task


class CopyBuilds:
    def __init__(self, fetch_artifacts: Callable[[str, Task], None]) -> None:
        self._fetch_artifacts = fetch_artifacts  # given an app and a task
        self._fetched: dict[str, _Fetched] = {}  # by revision; written from background threads

    def prepare(self, runtime: Runtime, assignment: Assignment, task: Task) -> None:
        self._fetch_artifacts(split_key(assignment.service)[0], task)
        names = runtime.prepare(with_build(task, assignment))
        if names and _names_no_build(task):
            known = self._fetched.get(assignment.revision)
            self._fetched[assignment.revision] = (
                known if known and known[0] == names else _Fetched(names)
            )

    def forget_except(self, revisions: Collection[str]) -> None:
        for revision in self._fetched.copy().keys() - revisions:
            del self._fetched[revision]

    def check_prepared(self, progress: Progress, assignment: Assignment) -> Progress:
        """Marks a copy as not prepared if the leader names another build than the one fetched."""
        if not (assignment.build and progress.prepared):
            return progress
        fetched = self._fetched.get(assignment.revision)
        if fetched and assignment.build not in fetched.names:
            return replace(progress, prepared=False)
        return progress

    def awaits_leader(self, progress: Progress, assignment: Assignment, now: float) -> bool:
        fetched = self._fetched.get(assignment.revision)
        if not fetched or assignment.build or not progress.prepared or assignment.goal == "stop":
            return False
        if fetched.time is None:
            self._fetched[assignment.revision] = fetched._replace(time=now)
            return True
        return is_in_future(fetched.time + LEADER_WAIT, now, LEADER_WAIT)

    def build_to_report(
        self, assignment: Assignment, task: Task | None, seen: Observed | None
    ) -> str:
        """Returns the copy's build, or "" if its task or the leader has named that already."""
        if not task or not _names_no_build(task):
            return ""
        fetched = None if assignment.build else self._fetched.get(assignment.revision)
        names = seen.build if seen else fetched.names if fetched else ()
        return names[0] if names and assignment.build not in names else ""


def _names_no_build(task: Task) -> bool:
    return not (task.image_build or has_digest(task.image))
