"""The openings of messages that quote a program or Docker, and how viewers are shown them.

A quote may hold a hidden value in any form. Events and jobs repeat such messages as plain text, and
outlive the values, so searching for the values themselves would not do. Whoever writes such a
message therefore takes its opening from here, and rewording one cannot uncover anything.
"""

import re
from copy import copy
from enum import StrEnum
from typing import Any, Final, TypeVar

import msgspec
from msgspec.structs import replace

from serviced_sched.model.errors import BadInput, Blocked
from serviced_sched.model.hidden_values import HIDDEN

T = TypeVar("T")


class QuotedAction(StrEnum):
    """What follows "cannot" in the failure of a runtime that quotes something."""

    START_CONTAINER = "start the container"
    START_PROCESS = "start the process"
    RUN_POST_START = "run post_start"
    SPLIT_COMMAND = "split"


HEALTH_CHECK_FAILED: Final = "health check failed"
RAN_PROGRAM: Final = "ran a program"  # An event gives the name of the program after this.
EXIT_CODE: Final = "exit code"  # It may come before a health check's output, and stays visible.

# A revision is a hash of the values, against which guesses can be tested. Messages give its key.
_REVISION_FOLDER = "revisions/"
_QUOTE = re.compile(
    rf"({HEALTH_CHECK_FAILED}(?:: {EXIT_CODE} \d+)?+(?=:)|{RAN_PROGRAM}"
    rf"|cannot (?:{'|'.join(QuotedAction)}))"
    rf"[: ].*|({_REVISION_FOLDER})[0-9a-f]{{16}}",
    re.DOTALL,
)
_QUOTE_STARTS = tuple(
    text.encode() for text in (HEALTH_CHECK_FAILED, RAN_PROGRAM, _REVISION_FOLDER, *QuotedAction)
)


def hide_quotes(answer: T) -> T:
    """Returns a text, or JSON data, without the parts of messages that may hold a hidden value."""
    value: Any = answer
    if isinstance(value, str):
        value = _QUOTE.sub(lambda found: (found[2] or f"{found[1]}: ") + HIDDEN, value)
    elif not any(map(msgspec.json.encode(value, enc_hook=str).__contains__, _QUOTE_STARTS)):
        pass  # Most answers have no such message, and this finds that out quickly.
    elif isinstance(value, dict):
        value = {hide_quotes(key): hide_quotes(item) for key, item in value.items()}
    elif isinstance(value, tuple):
        value = tuple(map(hide_quotes, value))
    else:
        value = copy(value)  # A page of a list keeps its cursor.
        value[:] = map(hide_quotes, value)
    hidden: T = value
    return hidden


def hide_quotes_in_error(error: BadInput | Blocked) -> BadInput | Blocked:
    if isinstance(error, Blocked):
        return type(error)(hide_quotes(str(error)))
    return type(error)(*(replace(p, message=hide_quotes(p.message)) for p in error.problems))
