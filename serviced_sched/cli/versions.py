"""Commands for versions."""

from collections.abc import Callable

COMMANDS: tuple[Callable[..., None], ...] = ()
