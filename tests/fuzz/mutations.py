"""Hypothesis strategies that make valid input nearly valid, so that it gets deep into a reader."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import strategies as st

from serviced_sched.formats.native.schema import json_schema
from serviced_sched.formats.native.yaml_text import parse_yaml

CLUSTER_TEXT = (Path(__file__).parents[1] / "data" / "fuzz" / "cluster.yaml").read_text()
CLUSTER = parse_yaml(CLUSTER_TEXT, "cluster.yaml").tree
APPLICATION = {key: CLUSTER[key] for key in ("app", "services", "pools", "datastores")}

NUMBERS = [0, 1, 2, -1, 7, 300, 0.001, 1.5, 65536, 2**31, 10**11, 2**53, 2**63, 10**30, 1e308]
TEXTS = [
    *("", " ", ".", "..", "*", "[", "-", "a.b.c", "a/b", "a:b=c", "%s{0}", "1024T", "1e-99", "nan"),
    *("\0", "\n", "\x1b[2J", "\ud800", "é😀", "²", "٣", "İ", "x" * 63, "x" * 300, "9" * 5000),
]
ODD = [None, True, False, [], {}, [[]], [None], {"": ""}, *NUMBERS, *TEXTS]

_TOKEN = re.compile(r"\w+|\s+|.", re.DOTALL)


def quick_and_deep(quick, deep):
    """Runs a test with few examples in `make test`, and with many in `make test-full`."""
    many = pytest.param(deep, marks=[pytest.mark.full, pytest.mark.timeout(1800)], id="deep")
    return pytest.mark.parametrize("examples", [pytest.param(quick, id="quick"), many])


def _list_schema_keys():
    """Returns, for each kind of native entry, its keys and the values that the schema lists."""
    schema = json_schema()
    return [
        {key: _choices(described) for key, described in entry["properties"].items()}
        for entry in (schema, *schema["$defs"].values())
    ]


def _choices(described):
    forms = [described, *described.get("anyOf", ())]
    return [word for form in forms for word in form.get("enum", ())]


NATIVE_KEYS = _list_schema_keys()


def _places(value):
    """Yields (container, key) for each value nested in this one."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def _deep_copy(value):
    return json.loads(json.dumps(value))


def mutate_text(random, text, words):
    """Replaces, inserts, repeats or drops a token."""
    tokens = _TOKEN.findall(text)
    at = random.randrange(len(tokens) + 1)
    word = str(random.choice(random.choice([words or TEXTS, words or TEXTS, NUMBERS, TEXTS])))
    old = tokens[at : at + 1]
    tokens[at : at + 1] = random.choice([[word], [word], [word, *old], old * 40, []])
    return "".join(tokens)


def _mutate(random, document, entries):
    if not (places := list(_places(document))):
        return
    holder, key = random.choice(places)
    value = holder[key]
    words = [h[k] for h, k in places if isinstance(h[k], str)] or TEXTS
    like = [h[k] for h, k in places if k == key and isinstance(key, str)] or [value]
    kinds = [e for e in entries if isinstance(holder, dict) and holder.keys() <= e.keys()]
    match random.choice(["odd", "number", "like", "word", "reword", "drop", "add", "add"]):
        case "number":
            holder[key] = random.choice(NUMBERS)
        case "like":
            holder[key] = _deep_copy(random.choice(like))
        case "word":
            holder[key] = random.choice(words)
        case "reword" if isinstance(value, str):
            holder[key] = mutate_text(random, value, words)
        case "drop":
            del holder[key]
        case "add" if isinstance(holder, list):
            holder.append(_deep_copy(value))
        case "add" if kinds:
            new, choices = random.choice(list(random.choice(kinds).items()))
            known = [h[k] for h, k in places if k == new]
            options = [
                each for each in (choices, choices, known, known, NUMBERS, words, ODD) if each
            ]
            holder[new] = _deep_copy(random.choice(random.choice(options)))
        case _:
            holder[key] = _deep_copy(random.choice(ODD))


@st.composite
def mutants(draw, document, entries=()):
    """Changes, drops or repeats a few values of the document, or adds keys from `entries`."""
    random, mutant = draw(st.randoms(use_true_random=True)), _deep_copy(document)
    for _ in range(random.choice([1, 1, 2, 3])):
        _mutate(random, mutant, entries)
    return mutant


@st.composite
def text_mutants(draw, *samples):
    random = draw(st.randoms(use_true_random=True))
    text, words = random.choice(samples), _TOKEN.findall(" ".join(samples))
    for _ in range(random.choice([1, 1, 2, 4])):
        text = mutate_text(random, text, words)
    return text
