"""Commands for config."""

from collections.abc import Callable

COMMANDS: tuple[Callable[..., None], ...] = ()
