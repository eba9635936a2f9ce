"""Commands for maintenance."""

from collections.abc import Callable

COMMANDS: tuple[Callable[..., None], ...] = ()
