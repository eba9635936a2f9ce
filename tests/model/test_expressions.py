import random
import subprocess
import sys

import numpy as np
import pytest

from serviced_sched.model.expressions import parse_ranking, parse_requirement
from serviced_sched.model.expressions.facts import Texts

G = 1024**3
ZONE = "topology.kubernetes.io/zone"
HOSTS = [
    {"name": "web01", "free_cpu": 0.5, "free_memory": 8 * G, "disk": "ssd", "version": "1.10"}
    | {ZONE: "eu-west-1", "tags": "ssd, gpu", "cache": "512M", "rack name": "row 1"},
    {"name": "web04", "free_cpu": 2, "free_memory": 3 * G, "disk": "hdd", "version": "1.1"}
    | {ZONE: "us-east-1", "tags": "gpus", "cache": "2G", "notes": "in", "priority": "-2.5"},
    {"name": "db", "free_cpu": 0, "free_memory": 8 * G - 1, "gpu": "T4", "cache": "lots"},
]


class Table:
    def __init__(self, rows=HOSTS):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def column(self, name):
        values = [row.get(name) for row in self.rows]
        if name.startswith("free_"):
            return np.array(values, np.float64)
        return Texts(values) if any(values) else None


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("", "012"),
        ("disk = ssd", "0"),
        ("disk=='ssd'", "0"),
        ("disk = SSD", ""),
        ("disk != ssd", "12"),
        ("disk = *", "01"),
        ("nope = 1", ""),
        ("nope != 1", "012"),
        ("nope < 1 or nope @> *", ""),
        ("gpu = T4", "2"),
        ("name = web*", "01"),
        ("name = web0[1-3]", "0"),
        ('name = "web0[!1]"', "1"),
        ("name = d?", "2"),
        (f"{ZONE} = eu-west-1", "0"),
        ("\"rack name\" = 'row 1'", "0"),
        ("version = 1.10", "0"),
        ("version = 1.1", "1"),
        ("cache > 1G", "1"),
        ("cache <= 512m", "0"),
        ("priority < -2", "1"),
        ("free_memory >= 8G", "0"),
        ("free_memory < 8GiB", "12"),
        ("free_cpu >= 500m", "01"),
        ("free_cpu = 2.0", "1"),
        ("free_cpu in (0, 500m)", "02"),
        ("tags = gpu", ""),
        ("tags @> gpu", "0"),
        ('tags @> "g*"', "01"),
        ("disk in [ssd, 'hdd',]", "01"),
        ("name IN [web0[34], db]", "12"),
        ("disk Not In (ssd, nvme)", "12"),
        ("notes = in", "1"),
        ("name = web* & disk = hdd && free_cpu > 1 AND version = 1.1", "1"),
        ("disk=ssd|gpu=T4||name=x Or name=y", "02"),
        ("!disk = ssd & name = web*", "1"),
        ("not (disk = ssd or disk = hdd)", "2"),
        ("(disk = ssd or gpu = T4)\n  and free_cpu > 0", "0"),
    ],
)
def test_a_requirement_selects_rows(text, rows):
    requirement = parse_requirement(text)
    assert requirement.holds(Table()).tolist() == [str(row) in rows for row in range(3)]
    none = requirement.holds(Table([]))
    assert (none.shape, none.dtype) == ((0,), bool)


@pytest.mark.parametrize(
    ("text", "row", "why"),
    [
        ("disk = ssd", 0, ""),
        ("disk = ssd", 2, "disk = ssd (it has no label disk)"),
        ("name = web* and free_memory>=8G", 1, "free_memory>=8G (it has 3G)"),
        ("free_memory >= 8G", 2, "free_memory >= 8G (it has just under 8G)"),
        ("free_cpu > 500m", 0, "free_cpu > 500m (it has 0.5)"),
        ("disk not in [ssd,\n  hdd]", 1, "disk not in [ssd, hdd] (it has hdd)"),
        ("!(disk = ssd | gpu = *)", 0, "!(disk = ssd | gpu = *) (it has disk ssd, no label gpu)"),
        (
            "name = a & (disk = b | free_cpu = 1)",
            1,
            "name = a (it has web04) and (disk = b (it has hdd) or free_cpu = 1 (it has 2))",
        ),
    ],
)
def test_a_refusal_gives_the_failing_comparisons_and_the_actual_values(text, row, why):
    assert parse_requirement(text).why_not(Table(), row) == why


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("", [0, 0, 0]),
        ("1 + free_cpu * 10", [6, 21, 1]),
        ("free_cpu-1", [-0.5, 1, -1]),
        ("7 / 2 * 2 - 1 - 1", [5, 5, 5]),
        ("12 / -(1 + 1) * 3", [-18, -18, -18]),
        ("cache / 1G", [0.5, 2, 0]),
        ("'priority' + nope", [0, -2.5, 0]),
        ("1 / free_cpu", [2, 0.5, 0]),
        ("1e300 * 1e300 - 1e300 * 1e300", [0, 0, 0]),
    ],
)
def test_a_ranking_is_finite_arithmetic(text, values):
    assert parse_ranking(text).value(Table()).tolist() == values
    assert parse_ranking(text).value(Table([])).shape == (0,)


def test_expressions_list_the_names_they_use():
    assert parse_requirement("a-b = c and not ('d e' in [f] or g > 1)").names == {"a-b", "d e", "g"}
    assert parse_ranking("a-b * (2G + 'c/d')").names == {"a", "b", "c/d"}


@pytest.mark.parametrize(
    ("parse", "marked", "fix"),
    [
        (parse_requirement, "a = 1 | b = 2 ^& c = 3", "add brackets to mix 'and' with 'or'"),
        (parse_requirement, "gpu^", "NAME = * tests for a label"),
        (parse_requirement, "disk =^", "put a value here"),
        (parse_requirement, "disk = fast ^ssd", "quote a value"),
        (parse_requirement, "disk = ^'ssd", "close this quote"),
        (parse_requirement, "^(a = 1 and (b = 2)", "close this bracket"),
        (parse_requirement, "a = 1^)", "remove this bracket"),
        (parse_requirement, "a = 1 and^", "put a comparison here"),
        (parse_requirement, "zone in ^a", "put the values in brackets"),
        (parse_requirement, "zone in [a^)", "close the list"),
        (parse_requirement, "free_cpu > ^instances", "put a number or a size"),
        (parse_requirement, "!" * 32 + "^!a = 1", "nest no more than 32 deep"),
        (parse_ranking, "free_cpu ^> 1", "a ranking is arithmetic"),
        (parse_ranking, "2 *^", "put a name or a number"),
        (parse_ranking, "^3x", "write a number or a size"),
        (parse_ranking, "free_cpu - ^500m", "write 0.5 for cores, or 500M"),
    ],
)
def test_a_mistake_gives_the_fix_the_expression_and_a_caret(parse, marked, fix):
    text = marked.replace("^", "")
    with pytest.raises(ValueError, match=r"\^$") as raised:
        parse(text)
    advice, shown, caret = str(raised.value).split("\n")
    assert fix in advice
    assert (shown, caret) == (f"  {text}", "  " + " " * marked.index("^") + "^")


@pytest.mark.parametrize(("parse", "core"), [(parse_requirement, "a = 1"), (parse_ranking, "1")])
def test_length_and_depth_are_bounded(parse, core):
    with pytest.raises(ValueError, match="nest no more"):
        parse("(" * 2000 + core + ")" * 2000)
    with pytest.raises(ValueError, match="shorten") as raised:
        parse(core + "1" * 5000)
    assert len(str(raised.value)) < 400


def test_a_long_flat_expression_is_within_the_depth_limit():
    assert parse_ranking("+".join("1" * 2000)).value(Table())[0] == 2000
    assert parse_requirement("&".join(["a!=1"] * 800)).holds(Table()).all()


@pytest.mark.filterwarnings("error")
def test_any_text_is_evaluated_or_refused_with_a_caret():
    rng, refusals = random.Random(1), []
    words = "disk free_memory free_cpu 8G 1e999 0 = != < @> in not and | ( ) [ ] , ' * / - é \n"
    for _ in range(1500):
        text = rng.choice(["", " "]).join(rng.choices(words.split(" "), k=rng.randint(1, 5)))
        try:
            assert np.isfinite(parse_ranking(text).value(Table())).all()
        except ValueError as error:
            refusals.append(str(error))
        try:
            requirement = parse_requirement(f"free_memory {text}")
            assert requirement.holds(Table())[0] != bool(requirement.why_not(Table(), 0))
        except ValueError as error:
            refusals.append(str(error))
    assert all(refusal.endswith("^") for refusal in refusals)


def test_the_parser_is_not_loaded_until_it_is_needed():
    code = "import sys, serviced_sched.model.expressions; sys.exit('lark' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
