"""A small Compose file cannot expand past the limits."""

import json

import pytest

from serviced_sched.model import limits

LARGE = "x" * 500_000


def project(rest=None, **services):
    return {"compose.yaml": json.dumps({"services": services} | (rest or {}))}


def many(number, **keys):
    return {f"s{n}": {"image": "a", **keys} for n in range(number)}


def aliases(levels):
    lines = (f"x-{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(levels))
    return {"compose.yaml": "services: {}\nx-0: &a0 [a]\n" + "".join(lines)}


def includes(levels, width):
    files = {f"{n}.yaml": f"include: {[f'{n + 1}.yaml'] * width}" for n in range(levels)}
    return files | {"compose.yaml": "include: [0.yaml]", f"{levels}.yaml": "services: {}"}


CASES = {
    "aliases": ("aliases make this file too large", lambda: aliases(30)),
    "nesting": (limits.DEPTH, lambda: {"compose.yaml": f"services: {'{a: ' * 60}{'}' * 60}"}),
    "doubling": (limits.TEXT_LENGTH, lambda: project() | {".env": "A=x\n" + "A=$A$A\n" * 60}),
    "one long text": (
        limits.TEXT_LENGTH,
        lambda: project(a={"image": "$A$A$A"}) | {".env": f"A={LARGE}"},
    ),
    "many uses": (
        limits.COMPOSE_TEXT,
        lambda: project(**many(200, user="$A")) | {".env": f"A={LARGE}"},
    ),
    "inherited": (
        limits.COMPOSE_TEXT,
        lambda: project(**many(200, environment=["A"])) | {".env": f"A={LARGE}"},
    ),
    "extended": (limits.COMPOSE_TEXT, lambda: project(a={"user": LARGE}, **many(200, extends="a"))),
    "configs": (
        limits.COMPOSE_TEXT,
        lambda: project({"configs": {"c": {"content": LARGE}}}, **many(200, configs=["c"])),
    ),
    "env lines": (limits.COMPOSE_VALUES, lambda: project() | {".env": "A=1\n" * 600_000}),
    "empty variables": (limits.COMPOSE_VALUES, lambda: project(**many(2, user="$A" * 300_000))),
    "nested variables": (limits.DEPTH, lambda: project(a={"image": "${A:-" * 5000 + "}" * 5000})),
    "nested extends": (
        limits.DEPTH,
        lambda: project(**{f"s{n}": {"extends": f"s{n + 1}"} for n in range(2000)}),
    ),
    "nested includes": (limits.DEPTH, lambda: includes(60, 1)),
}
SLOW = {
    "wide includes": (limits.COMPOSE_FILES, lambda: includes(30, 2)),
    "repeated values": (
        limits.COMPOSE_VALUES,
        lambda: project(a={"dns": [""] * 9000}, **many(60, extends="a")),
    ),
}


@pytest.mark.parametrize("case", [*CASES, *(pytest.param(c, marks=pytest.mark.full) for c in SLOW)])
def test_a_project_past_a_limit_is_refused_and_the_limit_is_named(shop, case):
    limit, files = (CASES | SLOW)[case]
    shop.write(files())
    assert getattr(limit, "refusal", limit) in shop.refusal()
