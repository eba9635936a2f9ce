"""Expands a Go template for all instances at once, with placeholders where they differ.

The template runs once for an arbitrary instance, and then once for each index that a comparison in
it treats specially. A top-level form that fails in any of those runs stays as it was typed.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby

from serviced_sched.formats.serviced.definition import Definition
from serviced_sched.formats.serviced.json_fields import Fields
from serviced_sched.formats.serviced.template_syntax import (
    Branch,
    CannotExpand,
    Constant,
    Form,
    Function,
    Node,
    Operand,
    Pipeline,
    parse_code,
    parse_template,
)
from serviced_sched.formats.serviced.template_values import (
    AnyIndex,
    Instance,
    call_function,
    format_value,
    get_field,
    is_true,
)
from serviced_sched.formats.serviced.warnings import Topic
from serviced_sched.model import limits
from serviced_sched.model.placeholders import by_index, index_plus, literal

MAX_STEPS = 200_000
MAX_OUTPUT = 1_000_000  # characters, beyond the template's own plain text
_MAX_LABEL_LENGTH = 60

Piece = str | AnyIndex
# A scope holds the variables and the dot, innermost first. A ChainMap would double the time of a
# loop.
Scope = tuple[dict[str, object], ...]


@dataclass(frozen=True)
class Expansion:
    """The result of expanding a template. Its texts use the syntax of `model.placeholders`."""

    text: str  # the text for all instances, with cases where they differ
    special: dict[int, str]  # the text for each special index, without cases
    general: str  # the text for all other indexes, without cases
    unexpanded: tuple[str, ...]


def expand_field(
    definition: Definition, fields: Fields, key: str, template: str | None = None
) -> Expansion:
    """Expands a field's text, or `template` in its place, and warns of forms left as typed."""
    expansion = expand(fields.text(key) if template is None else template, definition)
    fields.check_text(key, expansion.text)
    for form in expansion.unexpanded:
        fields.warnings.add(Topic.UNEXPANDED, form, definition.name)
    return expansion


def expand(template: str, definition: Definition) -> Expansion:
    spend = definition.fields.spend
    limits.TEXT_LENGTH.check(len(template), definition.fields.where())
    nodes = parse_template(template)
    evaluator = _Evaluator()
    indexes: set[int] = set()
    runs = [evaluator.run(nodes, Instance(definition, AnyIndex(indexes)))]
    cases = sorted(indexes)
    spend(limits.TEMPLATE_STEPS, len(nodes) * (1 + len(cases)))
    spend(limits.TEMPLATE_TEXT, len(template) * (1 + len(cases)))
    runs += (evaluator.run(nodes, Instance(definition, index)) for index in cases)
    spend(limits.TEMPLATE_STEPS, evaluator.steps)
    spend(limits.TEMPLATE_TEXT, min(evaluator.output, MAX_OUTPUT))

    unexpanded: dict[str, None] = {}
    rows: list[list[list[Piece]]] = []  # for each node, its output in each run
    for node, *outputs in zip(nodes, *runs, strict=True):
        if isinstance(node, Form) and None in outputs:
            unexpanded[_shorten_form(node.source)] = None
            outputs = [[node.source]] * len(runs)
        rows.append(outputs)

    general, *special = (_format_pieces(chain(*column)) for column in zip(*rows, strict=True))
    return Expansion(
        _format_with_cases(rows, cases),
        dict(zip(cases, special, strict=True)),
        general,
        (*unexpanded,),
    )


def _format_with_cases(rows: list[list[list[Piece]]], cases: list[int]) -> str:
    """Writes cases only for the forms that differ by index, not for the text around them."""
    text = ""
    common: list[Piece] = []
    for general, *special in rows:
        plain = _format_pieces(general)
        branching = by_index(dict(zip(cases, map(_format_pieces, special), strict=True)), plain)
        if branching == plain:
            common += general
        else:
            text += _format_pieces(common) + branching
            common = []
    return text + _format_pieces(common)


def _format_pieces(pieces: Iterable[Piece]) -> str:
    # Neighbouring texts are joined first, since together they might spell a placeholder.
    return "".join(
        literal("".join(map(str, run)))
        if is_text
        else "".join(index_plus(piece.offset) for piece in run if isinstance(piece, AnyIndex))
        for is_text, run in groupby(pieces, lambda piece: isinstance(piece, str))
    )


def _shorten_form(source: str) -> str:
    label = " ".join(source.split())
    return label if len(label) <= _MAX_LABEL_LENGTH else f"{label[: _MAX_LABEL_LENGTH - 3]}..."


class _Evaluator:
    """Runs one template. All its runs share one limit on steps and on output."""

    def __init__(self) -> None:
        self.steps = 0
        self.output = 0

    def run(self, nodes: list[Node], instance: Instance) -> list[list[Piece] | None]:
        """Returns the output of each node, or None for a node that failed."""
        scope: Scope = ({".": instance, "$": instance},)
        outputs: list[list[Piece] | None] = []
        for node in nodes:
            try:
                outputs.append(
                    [node] if isinstance(node, str) else list(self._run_form(node, scope))
                )
            except CannotExpand:
                outputs.append(None)
        return outputs

    def _spend(self, characters: int = 0) -> None:
        self.steps += 1
        self.output += characters
        if self.steps > MAX_STEPS or self.output > MAX_OUTPUT:
            raise CannotExpand

    def _run_form(self, form: Form, scope: Scope) -> Iterator[Piece]:
        if form.branches:
            yield from self._run_block(form.branches, ({}, *scope))
            return
        variables, pipeline = parse_code(form.code)
        value = self._evaluate_pipeline(pipeline, scope)
        if variables:
            scope[0][variables[-1]] = value
        else:
            piece = format_value(value)
            self._spend(len(piece) if isinstance(piece, str) else 1)
            yield piece

    def _run_body(self, nodes: list[Node], scope: Scope) -> Iterator[Piece]:
        self._spend()
        for node in nodes:
            if isinstance(node, str):
                self._spend(len(node))
                yield node
            else:
                yield from self._run_form(node, scope)

    def _run_block(self, branches: list[Branch], scope: Scope) -> Iterator[Piece]:
        for branch in branches:
            if not branch.keyword and not branch.code:
                yield from self._run_body(branch.body, scope)
                return
            if branch.keyword not in ("if", "with", "range"):
                raise CannotExpand
            variables, pipeline = parse_code(branch.code)
            value = self._evaluate_pipeline(pipeline, scope)
            scope[0].update(dict.fromkeys(variables, value))
            if not is_true(value):
                continue
            if branch.keyword == "range":
                for key, item in _range_items(value):
                    named = {".": item}
                    if variables:
                        named.update(zip(reversed(variables), (item, key), strict=False))
                    yield from self._run_body(branch.body, (named, *scope))
            else:
                if branch.keyword == "with":
                    scope[0]["."] = value
                yield from self._run_body(branch.body, scope)
            return

    def _evaluate_pipeline(self, pipeline: Pipeline, scope: Scope) -> object:
        piped: list[object] = []
        for head, *operands in pipeline:
            self._spend()
            arguments = [self._evaluate_operand(operand, scope) for operand in operands] + piped
            if isinstance(head, Function):
                piped = [call_function(head.name, arguments)]
            elif arguments:
                raise CannotExpand
            else:
                piped = [self._evaluate_operand(head, scope)]
        return piped[0]

    def _evaluate_operand(self, operand: Operand, scope: Scope) -> object:
        self._spend()
        if isinstance(operand, Constant):
            return operand.value
        if isinstance(operand, Function):
            raise CannotExpand
        base = operand.base
        value = (
            _look_up_variable(base, scope)
            if isinstance(base, str)
            else self._evaluate_pipeline(base, scope)
        )
        for name in operand.fields:
            value = get_field(value, name)
        return value


def _look_up_variable(name: str, scope: Scope) -> object:
    for variables in scope:
        if name in variables:
            return variables[name]
    raise CannotExpand


def _range_items(value: object) -> Iterable[tuple[object, object]]:
    if isinstance(value, dict):
        return sorted(value.items(), key=lambda entry: str(entry[0]))
    if isinstance(value, list | range):
        return enumerate(value)
    raise CannotExpand
