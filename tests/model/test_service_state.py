import pytest

from serviced_sched.model.service_state import derive_service_state


@pytest.mark.parametrize(
    ("state", "wanted", "unhealthy", "completed", "expected"),
    [
        ("running", 2, 0, 1, "running"),
        ("running", 2, 0, 2, "completed"),
        ("running", 0, 0, 0, "running"),
        ("running", 1, 1, 1, "unhealthy"),
        ("paused", 1, 1, 0, "paused"),
        ("stopped", 0, 0, 1, "stopped"),
    ],
)
def test_instances_change_only_a_running_services_state(
    state, wanted, unhealthy, completed, expected
):
    derived = derive_service_state(
        state, wanted=wanted, unhealthy=unhealthy, completed=completed, has_failed=False
    )
    assert derived == expected
