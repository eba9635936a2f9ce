"""Finds the filter rule that applies to each job, and checks the rules' conditions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, get_args

import numpy as np

from serviced_sched.model.errors import did_you_mean
from serviced_sched.model.expressions import grammar, parse_requirement
from serviced_sched.model.expressions.facts import Column, Texts
from serviced_sched.model.job import AUTOMATIC, Filter, Job, JobKind, job_number
from serviced_sched.model.names import split_key

_TEXT_FACTS: dict[str, Callable[[Job], str]] = {
    "id": lambda job: job.id,
    "kind": lambda job: job.kind,
    "app": lambda job: job.service and split_key(job.service)[0],
    "service": lambda job: job.service and split_key(job.service)[1],
    "host": lambda job: job.host,
    "pool": lambda job: job.pool,
    "reason": lambda job: job.reason,
    "by": lambda job: job.by,
    "automatic": lambda job: "yes" if job.id.startswith(AUTOMATIC) else "no",
}
FACTS = (*_TEXT_FACTS, "priority", "new")
_CHOICES = {"kind": get_args(JobKind), "automatic": ("yes", "no"), "new": ("yes", "no")}


class _JobFacts:
    """Presents jobs as the columns that a rule's condition is evaluated on."""

    def __init__(self, jobs: Sequence[Job], rule: Filter) -> None:
        self._jobs, self._watermark = jobs, rule.watermark

    def __len__(self) -> int:
        return len(self._jobs)

    def column(self, name: str) -> Column | None:
        if name == "priority":
            return np.array([job.priority for job in self._jobs], np.float64)
        text = self._is_new if name == "new" else _TEXT_FACTS.get(name)
        return Texts(text(job) or None for job in self._jobs) if text else None

    def _is_new(self, job: Job) -> str:
        last = self._watermark[job.id.startswith(AUTOMATIC)]
        return "yes" if job_number(job.id) > last else "no"


def check_condition(text: str) -> None:
    """Raises ValueError if the condition cannot be parsed, or has an unknown fact or value."""
    for name in sorted(parse_requirement(text).names - set(FACTS)):
        hint = did_you_mean(name, FACTS) or f"; there are {', '.join(FACTS)}"
        raise ValueError(f"a job has no {name!r}{hint}")
    # Without this check, a misspelt rule would block nothing, and nobody would notice.
    for name, pattern in _find_comparisons(text):
        choices = _CHOICES.get(name, ())
        if choices and not any(fnmatchcase(choice, pattern) for choice in choices):
            raise ValueError(f"{name} is never {pattern!r}; it may be {', '.join(choices)}")


def _find_comparisons(text: str) -> Iterator[tuple[str, str]]:
    """Yields each fact in the condition, with each value that it is compared to."""
    if not text.strip():
        return
    for tree in grammar.parse(grammar.REQUIREMENT, text).iter_subtrees():
        tokens: list[Any] = tree.children
        if tree.data in ("comparison", "membership"):
            values = (token for token in tokens[2:] if token.type in ("WORD", "QUOTED"))
            yield from ((grammar.unquote(tokens[0]), grammar.unquote(v)) for v in values)


def sort_filters(filters: Iterable[Filter]) -> list[Filter]:
    return sorted(filters, key=lambda rule: (rule.priority, int(rule.id)))


def match_filters(filters: Iterable[Filter], jobs: Sequence[Job]) -> dict[str, Filter]:
    """Returns the first rule that matches each job, by job id.

    No rule applies to an automatic rollback, so that a failed update can always be undone.
    """
    found: dict[str, Filter] = {}
    jobs = [job for job in jobs if not (job.traits.undoes_update and job.id.startswith(AUTOMATIC))]
    if not jobs:
        return found
    for rule in sort_filters(filters):
        holds = parse_requirement(rule.when).holds(_JobFacts(jobs, rule))
        for job in (job for job, matches in zip(jobs, holds, strict=True) if matches):
            found.setdefault(job.id, rule)
    return found


def describe(rule: Filter) -> str:
    return f"filter {rule.id} ({rule.reason})" if rule.reason else f"filter {rule.id}"
