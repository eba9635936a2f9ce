"""Translates a definition's `Actions`, `Commands` and `Runs`, which are all commands by name."""

from collections.abc import Iterator

from serviced_sched.formats.serviced.definition import Definition
from serviced_sched.formats.serviced.template_expansion import expand
from serviced_sched.formats.serviced.warnings import Topic
from serviced_sched.model.names import check_host_name
from serviced_sched.model.task import Command


def translate_actions(definition: Definition) -> dict[str, Command]:
    """One that cannot run as written is left out, since the service works without it."""
    fields = definition.fields
    one_offs = dict(_texts(definition, "Runs")) | dict(_commands(definition))
    scripts = dict(_texts(definition, "Actions"))
    for name, script in one_offs.items():
        scripts.setdefault(f"run-{name}" if name in scripts else name, script)
    actions: dict[str, Command] = {}
    for name, script in sorted(scripts.items()):
        expansion = expand(script, definition)
        if expansion.unexpanded or not _is_name(name):
            fields.warnings.add(Topic.ACTIONS_LEFT_OUT, name, definition.name)
        elif expansion.text.strip():
            actions[name] = fields.check_text("Actions", expansion.text)
    return actions


def _texts(definition: Definition, key: str) -> Iterator[tuple[str, str]]:
    fields = definition.fields
    for name, value in fields.mapping(key).items():
        if value is not None:
            yield fields.check_text(key, name), fields.check_text(f'{key}["{name}"]', value)


def _commands(definition: Definition) -> Iterator[tuple[str, str]]:
    for name, entry in definition.fields.named_objects("Commands"):
        entry.check_keys(("Command", "CommitOnSuccess", "Description"))
        # Running it would change its data but not its image, and the two would no longer match.
        if entry.get("CommitOnSuccess"):
            entry.warnings.add(Topic.COMMITS, name, definition.name)
            yield name, ""
        else:
            yield name, entry.text("Command")


def _is_name(text: str) -> bool:
    try:
        return check_host_name(text) == text
    except ValueError:
        return False
