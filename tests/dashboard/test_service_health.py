"""What the dashboard calls a service that is unchecked, healthy or completed."""

import pytest
from playwright.sync_api import expect

from serviced_sched.model.report import COMPLETED, AssignmentReport


@pytest.mark.full
@pytest.mark.parametrize(
    ("report", "word"),
    [
        (AssignmentReport("running", ready=True), "running"),
        (AssignmentReport("running", "healthy", ready=True), "healthy"),
        (AssignmentReport("running", "unhealthy"), "failing"),
        (COMPLETED, "completed"),
    ],
)
def test_only_a_checked_service_is_called_healthy(visit, stage, report, word):
    for row in stage.client.instances():
        serial = int(row["id"].rpartition("-")[2])
        stage.report(row["host"], assignments={serial: report})
    expect(visit().locator("#services .badge")).to_have_text(word)
