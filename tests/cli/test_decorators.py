"""`@command` shows Typer the options of each group, and gives the command one object for each."""

from dataclasses import dataclass
from typing import Annotated

import pytest
import typer
from typer.testing import CliRunner

from serviced_sched.cli.decorators import Only, command


@dataclass
class Size:
    width: int = 1
    height: int = 2
    depth: int = 3


@pytest.fixture
def received():
    return []


@pytest.fixture
def app(received):
    @command("draw box")
    def draw(
        name: str,
        before: int = 0,
        *,
        size: Annotated[Size, Only("height", "width")],
        after: int = 0,
    ) -> None:
        received.append((name, before, size, after))

    app = typer.Typer(add_completion=False)
    app.command()(draw)
    return app


def test_the_chosen_options_take_the_groups_place_in_the_chosen_order(app):
    names = [parameter.name for parameter in typer.main.get_command(app).params]
    assert names == ["name", "before", "height", "width", "after"]


def test_the_command_gets_one_object_with_defaults_for_the_other_fields(app, received):
    CliRunner().invoke(app, ["box", "--width", "7", "--after", "9"], catch_exceptions=False)
    assert received == [("box", 0, Size(width=7, height=2, depth=3), 9)]
