"""Which host names a Traefik rule claims, and whether it may match others."""

import pytest

from serviced_sched.model.traefik_rules import hosts_of


@pytest.mark.parametrize(
    ("rule", "named", "is_open"),
    [
        ("Host(`Shop.Example.`)", "shop.example", False),
        ('HOST( "a" , `b`, )', "a b", False),
        ("HostHeader(`a`) && PathPrefix(`/api`)", "a", False),
        ("(Host(`a`) || Host(`b`)) && !Path(`/x`)", "a b", False),
        ("Host(`a`) && Path(`/x`) || Path(`/y`)", "a", True),
        ("Host(`a`) && (Path(`/x`) || Path(`/y`))", "a", False),
        ("!Host(`a`)", "", True),
        ("!(!Host(`a`))", "", True),
        ("HostRegexp(`^a$`)", "", True),
        ("Host(`*.example`)", "", True),
        ('Host("\\x61")', "", True),
        ('Host("a`")', "", True),
        ('Header(`X`, "\\") && Host(`a`)")', "", True),
    ],
)
def test_a_rule_gives_its_host_names_and_whether_it_may_match_others(rule, named, is_open):
    assert hosts_of(rule) == (set(named.split()), is_open)


@pytest.mark.parametrize(
    "rule",
    [
        *("", "Host", "Host(", "Host(a)", "Host(`a`", "Host(`a`) &&", "Host(`a`) Host(`b`)"),
        "Path(`/`)) || (Path(`/`)",
        "Path(`/`) // && Host(`a`)",
        pytest.param("(" * 5000 + "Path(`/`)" + ")" * 5000, id="deep"),
    ],
)
def test_a_malformed_rule_is_refused(rule):
    with pytest.raises(ValueError, match=r"missing|no part of a matcher|too deeply"):
        hosts_of(rule)
