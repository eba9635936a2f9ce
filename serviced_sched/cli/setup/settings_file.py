"""Adds settings to an agent's YAML file. It keeps all else in the file, comments included."""

from collections.abc import Mapping
from typing import Any

import yaml

from serviced_sched.cli.launch.config import parse_settings, setting_name, to_yaml
from serviced_sched.model.errors import BadInput

NEW_FILE = """\
# The settings of this host's agent. `serviced-sched agent --help` lists them all.
# After a change, run `systemctl restart serviced-sched`. Instances keep running.
"""


def with_settings(text: str, settings: Mapping[str, list[str]]) -> str:
    """Returns the text of a valid file with these values. An old value becomes a comment."""
    present = parse_settings(text, "the settings")
    changed = {name: texts for name, texts in settings.items() if present.get(name) != texts}
    if not changed:
        return text
    lines = text.splitlines()
    document: Any = yaml.compose(text, yaml.SafeLoader)
    if document is None or not (document.start_mark.column or document.flow_style):
        for key, value in document.value if document else ():
            if setting_name(key.value) in changed:
                _comment_out(lines, key.start_mark, value.end_mark)
        edited = "\n".join([*lines, to_yaml(changed)])
        if _holds(edited, present | changed):
            return edited
    # Lines cannot be added to this layout, such as JSON's, so the settings are written anew.
    comments = [line if line.lstrip()[:1] in ("", "#") else f"#{line}" for line in lines]
    return "\n".join([*comments, to_yaml(present | changed)])


def _comment_out(lines: list[str], start: yaml.Mark, end: yaml.Mark) -> None:
    # A value of several lines ends where the next key starts.
    last = end.line if end.column else end.line - 1
    for number in range(start.line, min(max(last, start.line) + 1, len(lines))):
        if lines[number].strip() and not lines[number].startswith("#"):
            lines[number] = f"#{lines[number]}"


def _holds(text: str, settings: Mapping[str, list[str]]) -> bool:
    try:
        return parse_settings(text, "the settings") == settings
    except BadInput:
        return False
