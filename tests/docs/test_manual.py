"""The manual's commands run, its examples load, and its links work."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.local import EXAMPLES, Machine

ROOT = EXAMPLES.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    return [text for kind, text in BLOCK.findall(page.read_text()) if kind == language]


@pytest.fixture
def machine(tmp_path):
    with Machine(tmp_path) as machine:
        yield machine


@pytest.mark.full
def test_the_tutorials_commands_print_what_it_shows(machine):
    page = ROOT / "docs/tutorial.md"
    [start], [definition] = blocks(page, "sh"), blocks(page, "yaml")
    machine.up(*shlex.split(start)[2:])
    machine.write("shop.yaml", definition)
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    steps = re.split(r"^\$ ", "".join(blocks(page, "console")), flags=re.MULTILINE)[1:]
    assert len(steps) > 10
    for command, *expected in map(str.splitlines, steps):
        done = subprocess.run(
            f"exec 2>&1; {command}",
            shell=True,
            cwd=machine.folder,
            env=machine.env | path | {"COLUMNS": "200"},
            stdout=subprocess.PIPE,
            text=True,
        )
        assert done.returncode == 0, (command, done.stdout)
        shown = [" ".join(line.split()) for line in done.stdout.splitlines()]
        for line in expected:
            pattern = ".*".join(map(re.escape, " ".join(line.split()).split("...")))
            assert any(re.fullmatch(pattern, each) for each in shown), (command, line, done.stdout)


DEFINITIONS = [
    pytest.param(text, id=f"{page.name}-{number}")
    for page in PAGES
    for number, text in enumerate(blocks(page, "yaml"))
    if re.search(r"^(services|pools|hosts|datastores):", text, re.MULTILINE)
]


@pytest.mark.parametrize("text", DEFINITIONS)
def test_a_definition_in_the_manual_loads(machine, text):
    for name in re.findall(r"\bfile: ([\w./-]+)", text):
        machine.write(name, "some text")
    assert machine.json("convert", machine.write("example.yaml", text))


@pytest.mark.parametrize(
    "path", [*EXAMPLES.glob("*.yaml"), EXAMPLES / "compose"], ids=lambda path: path.name
)
def test_an_example_loads(machine, path):
    assert machine.json("convert", path)["services"]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_no_link_is_broken():
    broken = []
    for page in PAGES:
        prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", page.read_text()))
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, link))
    assert broken == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)", PAGES[0].read_text()))
    assert listed == {page.name for page in PAGES[1:]}
