"""Finds which host names a Traefik rule can match."""

import re
from collections import deque
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

# Traefik reads a rule as a Go expression. This is the part of Go that its matchers need.
_STRING = r'`[^`]*`|"(?:[^"\\]|\\.)*"'
_TOKEN = re.compile(rf" *(&&|\|\||[!(),]|[A-Za-z]+|{_STRING})")
_HOST_MATCHERS = ("host", "hostheader")
_HOST = re.compile(r"[a-z0-9_.:-]{1,253}")
_MAX_DEPTH = 50


class RuleHosts(NamedTuple):
    # The names in `Host` matchers, in lower case with no final dot.
    named: frozenset[str] = frozenset()
    is_open: bool = True  # it may match other host names too


@lru_cache(maxsize=4096)
def hosts_of(rule: str) -> RuleHosts:
    """Returns the host names that the rule can match. Raises ValueError if it is malformed."""
    tokens, position = deque[str](), 0
    while found := _TOKEN.match(rule, position):
        tokens.append(found[1])
        position = found.end()
    tokens.append("")  # the end
    hosts = _parse_or(tokens, 0)
    if position < len(rule) or tokens[0]:
        raise ValueError("it has text that is no part of a matcher")
    return hosts


def without_hosts(rule: str, hosts: Collection[str]) -> str:
    """Returns a rule that matches the same requests, except those for these host names.

    It does not use `Host`, since Traefik would request the router's certificates for those names.
    """
    names = "|".join(re.escape(host) for host in sorted(hosts))
    return f"({rule}) && !HostRegexp(`(?i)^({names})\\.?$`)"


def _parse_or(tokens: deque[str], depth: int) -> RuleHosts:
    parts = [_parse_and(tokens, depth)]
    while _take(tokens, "||"):
        parts.append(_parse_and(tokens, depth))
    return RuleHosts(_all_named(parts), any(part.is_open for part in parts))


def _parse_and(tokens: deque[str], depth: int) -> RuleHosts:
    parts = [_parse_operand(tokens, depth)]
    while _take(tokens, "&&"):
        parts.append(_parse_operand(tokens, depth))
    return RuleHosts(_all_named(parts), all(part.is_open for part in parts))


def _parse_operand(tokens: deque[str], depth: int) -> RuleHosts:
    if depth > _MAX_DEPTH:
        raise ValueError("it is nested too deeply")
    if _take(tokens, "!"):
        _parse_operand(tokens, depth + 1)
        return RuleHosts()
    hosts = _parse_or(tokens, depth + 1) if _take(tokens, "(") else _parse_matcher(tokens)
    if not _take(tokens, ")"):
        raise ValueError("a closing parenthesis is missing")
    return hosts


def _parse_matcher(tokens: deque[str]) -> RuleHosts:
    """Parses a matcher up to its closing parenthesis. A wildcard or an escape names no host."""
    if not (tokens[0].isalpha() and tokens[1] == "("):
        raise ValueError("a matcher is missing, like Host(`example.com`)")
    name, _ = tokens.popleft().lower(), tokens.popleft()
    values = []
    while tokens[0].startswith(("`", '"')):
        values.append(tokens.popleft()[1:-1].lower().rstrip("."))
        if not _take(tokens, ","):
            break
    if name not in _HOST_MATCHERS:
        return RuleHosts()
    named = frozenset(filter(_HOST.fullmatch, values))
    return RuleHosts(named, not (named and named.issuperset(values)))


def _take(tokens: deque[str], wanted: str) -> bool:
    if is_next := tokens[0] == wanted:
        tokens.popleft()
    return is_next


def _all_named(parts: list[RuleHosts]) -> frozenset[str]:
    return frozenset[str]().union(*(part.named for part in parts))
