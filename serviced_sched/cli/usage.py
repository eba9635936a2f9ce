"""Typer's own errors, which repeat what was typed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from typer.core import TyperGroup

from serviced_sched.cli.output import printable


class PlainErrors(TyperGroup):
    """For the outermost group, through which every subcommand's errors pass."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _escaping():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _escaping():
            return super().invoke(ctx)


@contextmanager
def _escaping() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        kinds = {kind.__name__ for kind in type(error).__mro__}  # Typer does not export them
        if "UsageError" in kinds and "NoArgsIsHelpError" not in kinds:
            error.message = printable(error.message)  # type: ignore[attr-defined]
        raise
