"""Commands for schedules."""

from serviced_sched.cli.groups import group

GROUP = group("schedule", "Schedules.", {"list": lambda: None})
