import pytest
from msgspec import json

from serviced_sched.model.assignment import Assignment


@pytest.mark.parametrize(
    ("why", "method"),
    [
        ("room is made by moving default.x/0 and default.y/1", "moving"),
        ("it preempts default.x/0", "preempting"),
        ("a is lost; it preempts nothing", None),
        ("", None),
    ],
)
def test_a_stored_assignment_tells_how_its_room_is_made(why, method):
    """Running clusters have stored these words, so do not update them to match the code."""
    stored = f'["default.big",0,"a",3,"r1",0,"hold",0,[],["displacing"],"{why}"]'
    assert json.decode(stored, type=Assignment).room_made_by == method
