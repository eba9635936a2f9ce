"""`schedule`, on a real cluster."""

from datetime import datetime
from zoneinfo import ZoneInfo

from tests.support.waiting import until


def test_a_schedule_is_added_fires_is_listed_and_is_removed(app, live):
    app.run(web={})
    app_option = "--app", app.name
    live.run(
        "schedule", "create", "grow", "scale", "web", "--instances", 2, "--at", "+0.1s", *app_option
    )
    hour = (datetime.now(ZoneInfo("Asia/Tokyo")).hour + 12) % 24  # It never fires during the test.
    when = "--cron", f"0 {hour} * * *", "--timezone", "asia/tokyo"
    added = live.run("schedule", "add", "night", "stop", *app_option, *when)
    assert added.out.count(f"{hour:02}:00:00 JST") == 3
    until(lambda: len(app.instances()) == 2)
    rows = live.json("schedule", "list", *app_option)
    assert [(row["name"], row["outcome"]) for row in rows] == [("grow", "fired"), ("night", None)]
    saved = live.write("saved.yaml", live.run("snapshot").out)
    assert live.json("schedule", "list", "--cluster", saved, *app_option)[1] == rows[1]
    live.run("schedule", "remove", "night", *app_option)
    live.run("schedule", "remove", app["grow"])
    assert "no schedule named" in live.run("schedule", "remove", "grow", *app_option, status=2).err
