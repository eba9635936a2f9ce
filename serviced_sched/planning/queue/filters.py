"""Filter rules: which of them decides for each job."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, get_args

import numpy as np

from serviced_sched.model.errors import did_you_mean
from serviced_sched.model.expressions import grammar, parse_requirement
from serviced_sched.model.expressions.facts import Column, Texts
from serviced_sched.model.job import AUTOMATIC, Filter, Job, JobKind, job_number
from serviced_sched.model.names import split_key

_TEXTS: dict[str, Callable[[Job], str]] = {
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
FACTS = (*_TEXTS, "priority", "new")
_CHOICES = {"kind": get_args(JobKind), "automatic": ("yes", "no"), "new": ("yes", "no")}


class _JobFacts:
    def __init__(self, jobs: Sequence[Job], rule: Filter) -> None:
        self._jobs, self._watermark = jobs, rule.watermark

    def __len__(self) -> int:
        return len(self._jobs)

    def column(self, name: str) -> Column | None:
        if name == "priority":
            return np.array([job.priority for job in self._jobs], np.float64)
        text = self._is_new if name == "new" else _TEXTS.get(name)
        return Texts(text(job) or None for job in self._jobs) if text else None

    def _is_new(self, job: Job) -> str:
        last = self._watermark[job.id.startswith(AUTOMATIC)]
        return "yes" if job_number(job.id) > last else "no"


def check_condition(text: str) -> None:
    """Raises ValueError."""
    for name in sorted(parse_requirement(text).names - set(FACTS)):
        hint = did_you_mean(name, FACTS) or f"; there are {', '.join(FACTS)}"
        raise ValueError(f"a job has no {name!r}{hint}")
    for name, pattern in _compared(text):  # a misspelt freeze would stop nothing, unnoticed
        choices = _CHOICES.get(name, ())
        if choices and not any(fnmatchcase(choice, pattern) for choice in choices):
            raise ValueError(f"{name} is never {pattern!r}; it may be {', '.join(choices)}")


def _compared(text: str) -> Iterator[tuple[str, str]]:
    """Each fact, with each value that it is compared to."""
    for tree in grammar.parse(grammar.REQUIREMENT, text).iter_subtrees() if text.strip() else ():
        tokens: list[Any] = tree.children
        if tree.data in ("comparison", "membership"):
            values = (token for token in tokens[2:] if token.type in ("WORD", "QUOTED"))
            yield from ((grammar.unquote(tokens[0]), grammar.unquote(v)) for v in values)


def in_order(filters: Iterable[Filter]) -> list[Filter]:
    return sorted(filters, key=lambda rule: (rule.priority, int(rule.id)))


def deciding(filters: Iterable[Filter], jobs: Sequence[Job]) -> dict[str, Filter]:
    """The first rule that holds for each job. Nothing keeps a failed update from being undone."""
    found: dict[str, Filter] = {}
    jobs = [job for job in jobs if not (job.traits.undoes_update and job.id.startswith(AUTOMATIC))]
    for rule in in_order(filters) if jobs else ():
        holds = parse_requirement(rule.when).holds(_JobFacts(jobs, rule))
        for job in (job for job, matches in zip(jobs, holds, strict=True) if matches):
            found.setdefault(job.id, rule)
    return found


def describe(rule: Filter) -> str:
    return f"filter {rule.id}" + f" ({rule.reason})" * bool(rule.reason)
