"""The syntax of both languages, and errors that point into an expression."""

import re
import threading
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lark import Lark, Tree

MAX_LENGTH = 4096
MAX_DEPTH = 32
CACHE_SIZE = 4096
_SHOWN_AROUND = 80  # characters on each side of the caret

_parser_lock = threading.Lock()  # otherwise concurrent requests would each build a parser

_COMMON = r"""
QUOTED: /"[^"]*"|'[^']*'/
OPEN: "("
CLOSE: ")"
%ignore /\s+/
"""
# The lexer tries only what may come next, so a value may be a keyword: `country = in`.
REQUIREMENT = r"""
start: _chain
_chain: _term ((AND | OR) _term)*
_term: negation | group | comparison | membership
negation: NOT _term
group: OPEN _chain CLOSE
comparison: (NAME | QUOTED) OPERATOR (WORD | QUOTED)
membership: (NAME | QUOTED) NOT? IN (OPEN _values CLOSE | OPEN_LIST _values CLOSE_LIST)
_values: (WORD | QUOTED) (COMMA (WORD | QUOTED))* COMMA?

AND.2: /&&?|and(?![\w.\/-])/i
OR.2: /\|\|?|or(?![\w.\/-])/i
NOT.2: /!(?!=)|not(?![\w.\/-])/i
IN.2: /in(?![\w.\/-])/i
OPERATOR: /@>|[<>!=]=|[<>=]/
NAME: /\w[\w.\/-]*/
WORD: /([^\s()\[\],&|!=<>"']|\[[^\s\[\],"']+\])+/
OPEN_LIST: "["
CLOSE_LIST: "]"
COMMA: ","
"""
RANKING = r"""
?start: sum
?sum: product (SIGN product)*
?product: factor (TIMES factor)*
?factor: signed | group | number | name
signed: SIGN factor
group: OPEN sum CLOSE
number: NUMBER
name: NAME | QUOTED

SIGN: /[+-]/
TIMES: /[*\/]/
NUMBER: /([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?[A-Za-z]*/
NAME: /[^\W\d][\w.]*/
"""
# The first entry whose token could have come next gives the fix.
_FIXES = {
    "OPERATOR": "put =, !=, <, <=, >, >=, @> or in after the name; NAME = * tests for a label",
    "OPEN_LIST": "put the values in brackets, like zone in [a, b]",
    "IN": "write not in, like zone not in [a, b]",
    "WORD": "put a value here, in quotes if it holds spaces or symbols",
    "NUMBER": "put a name or a number here",
    "NAME": "put a comparison here, like disk = ssd",
    "COMMA": "separate the values with commas, and close the list with the matching bracket",
    "CLOSE_LIST": "close the list with ]",
    "AND": "join comparisons with 'and' or 'or', and quote a value that holds spaces or symbols",
    "SIGN": "put +, -, * or / here; a ranking is arithmetic",
}


def syntax_error(fix: str, text: str, position: int) -> ValueError:
    """Returns an error that gives the fix, the expression, and a caret at the position."""
    start, end = max(0, position - _SHOWN_AROUND), position + _SHOWN_AROUND
    before = ("..." if start > 0 else "") + text[start:position]
    after = text[position:end] + ("..." if end < len(text) else "")
    line = re.sub(r"\s", " ", before + after)
    return ValueError(f"{fix}\n  {line}\n  {' ' * len(before)}^")


def unquote(token: Any) -> str:
    return str(token[1:-1] if token.type == "QUOTED" else token)


@cache
def _parser(grammar: str) -> "Lark":
    from lark import Lark  # it is slow to import, and most commands parse no expression

    return Lark(grammar + _COMMON, parser="lalr", propagate_positions=True)


def parse(grammar: str, text: str) -> "Tree[Any]":
    from lark import UnexpectedCharacters, UnexpectedToken

    if len(text) > MAX_LENGTH:
        raise syntax_error(f"shorten the expression to {MAX_LENGTH} characters", text, MAX_LENGTH)
    with _parser_lock:
        built: Any = _parser(grammar)  # Lark leaves its methods untyped
    parser = built.parse_interactive(text)
    unclosed: list[int] = []
    try:
        for token in parser.iter_parse():
            if token.type == "OPEN":
                unclosed.append(token.start_pos)
            elif token.type == "CLOSE":
                if not unclosed and "CLOSE_LIST" not in parser.accepts():
                    raise syntax_error("remove this bracket, or open it", text, token.start_pos)
                del unclosed[-1:]
        tree: Tree[Any] = parser.feed_eof()
    except (UnexpectedCharacters, UnexpectedToken) as error:
        ended = isinstance(error, UnexpectedToken) and error.token.type == "$END"
        position = len(text.rstrip()) if ended else error.pos_in_stream or 0
        expected = parser.accepts()
        if ended and unclosed and "CLOSE" in expected:
            raise syntax_error("close this bracket", text, unclosed[-1]) from None
        if not ended and text[position] in "\"'" and text[position] not in text[position + 1 :]:
            raise syntax_error("close this quote", text, position) from None
        fix = next((fix for kind, fix in _FIXES.items() if kind in expected), "remove this")
        raise syntax_error(fix, text, position) from None
    return tree


def check_depth(tree: "Tree[Any]", text: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise syntax_error(f"nest no more than {MAX_DEPTH} deep", text, tree.meta.start_pos)
