"""Commands for jobs."""

from collections.abc import Callable

COMMANDS: tuple[Callable[..., None], ...] = ()
