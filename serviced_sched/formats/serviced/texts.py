"""The fields of a definition that are Go templates."""

from serviced_sched.formats.serviced.definition import Definition
from serviced_sched.formats.serviced.expansion import Expansion, expand
from serviced_sched.formats.serviced.fields import Fields
from serviced_sched.formats.serviced.notes import Topic


def expanded(
    definition: Definition, fields: Fields, key: str, template: str | None = None
) -> Expansion:
    """The field's text, or `template` in its place. What stays as typed goes into the warning."""
    expansion = expand(fields.text(key) if template is None else template, definition)
    fields.checked_text(key, expansion.text)
    for form in expansion.unexpanded:
        fields.notes.add(Topic.UNEXPANDED, form, definition.name)
    return expansion
