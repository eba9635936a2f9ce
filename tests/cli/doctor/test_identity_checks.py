"""The verdicts on a joined host's certificate, clock and membership, at their limits."""

import pytest

from serviced_sched.cli.doctor import identity_checks as checks
from serviced_sched.cli.doctor.identity_checks import SchedulerAnswer
from serviced_sched.security.certificates import Holder

DAY = 86400


@pytest.mark.parametrize(
    ("day", "status"), [(-1, "failed"), (0, "ok"), (31, "ok"), (46, "warning"), (91, "failed")]
)
def test_a_certificate_is_reported_only_once_its_renewal_is_overdue(day, status):
    holder = Holder("w", "id", "ca", 100 * DAY, 190 * DAY, "key", frozenset())
    assert checks.check_own_certificate(holder, True, (100 + day) * DAY).status == status


@pytest.mark.parametrize(
    ("skew", "status"), [(None, "skipped"), (2, "ok"), (-11, "warning"), (3600, "failed")]
)
def test_the_clock_is_judged_by_its_distance_in_either_direction(skew, status):
    assert checks.check_clock([SchedulerAnswer("a", "absent", skew=skew)]).status == status


@pytest.mark.parametrize(
    ("states", "status"),
    [
        (["refuses", "admits"], "ok"),  # One scheduler may lag.
        (["absent", "refuses"], "failed"),
        (["old ca"], "failed"),
        (["absent", "not ready"], "skipped"),
    ],
)
def test_a_worker_is_a_member_if_any_scheduler_says_so(states, status):
    answers = [SchedulerAnswer("url", state) for state in states]
    assert checks.check_worker_identity("w", answers).status == status
