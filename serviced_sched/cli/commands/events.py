"""`events`, which can keep printing with --follow."""

from __future__ import annotations

import json
import time
from datetime import datetime
from typing import TYPE_CHECKING

from serviced_sched.cli.decorators import command
from serviced_sched.cli.options import Follow, Tail
from serviced_sched.cli.output import print_json, print_line, print_message
from serviced_sched.cli.tables import format_service
from serviced_sched.cli.target import AgentTarget
from serviced_sched.client import Client, Unreachable

if TYPE_CHECKING:
    from serviced_sched.model.api import EventRow, Events

_EVENT_POLL_INTERVAL = 0.5


@command("events --follow", "events --tail 20")
def events(
    follow: Follow = False,
    tail: Tail = None,
    *,
    target: AgentTarget,
) -> None:
    """Print recent history. As JSON it is a list or, with --follow, an object on each line."""
    client = target.connect()
    page = client.events()
    if tail is not None:
        page["events"] = page["events"][-tail:] if tail else []
    if target.is_json and not follow:
        print_json(page["events"])
        return
    while True:
        for event in page["events"]:
            print_line(json.dumps(event) if target.is_json else _format_event(event))
        if not follow:
            return
        page = _wait_for_next_page(client, page["cursor"])


def _wait_for_next_page(client: Client, cursor: str) -> Events:
    warned = False
    while True:
        time.sleep(_EVENT_POLL_INTERVAL)
        try:
            page = client.events(cursor)
        except Unreachable as error:
            if not warned:
                print_message("warning", f"{error}; still trying")
            warned = True
        else:
            return page


def _format_event(event: EventRow) -> str:
    subject = event["app"] or event["host"] or ""
    if event["app"] and event["service"]:
        subject = format_service(event["app"], event["service"])
        if event["index"] is not None:
            subject += f"/{event['index']}"
        if event["host"]:
            subject += f" on {event['host']}"
    text = f"{subject}: {event['message']}" if subject else event["message"]
    by = f" (by {event['by']})" if event["by"] else ""
    when = datetime.fromtimestamp(event["time"]).strftime("%Y-%m-%d %H:%M:%S")
    return f"{when}  {event['kind']:<11}  {text}{by}"
