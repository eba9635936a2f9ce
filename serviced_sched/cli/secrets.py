"""Commands for secrets."""

from serviced_sched.cli.groups import group

GROUP = group("secret", "Secrets.", {"list": lambda: None})
