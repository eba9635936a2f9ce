"""Commands for tokens."""

from serviced_sched.cli.groups import group

GROUP = group("token", "Tokens.", {"list": lambda: None})
