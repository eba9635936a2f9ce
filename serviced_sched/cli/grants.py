"""Commands for grants."""

from serviced_sched.cli.groups import group

GROUP = group("grant", "Grants.", {"list": lambda: None})
