"""Commands for redundancy."""

from collections.abc import Callable

COMMANDS: tuple[Callable[..., None], ...] = ()
