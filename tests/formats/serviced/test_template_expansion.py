from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from serviced_sched.formats.serviced.compiled_template import load_template
from serviced_sched.formats.serviced.template_expansion import expand
from serviced_sched.formats.serviced.warnings import WarningCollector
from serviced_sched.model.placeholders import fill

APP = {
    "Name": "Shop.core",
    "Context": {"db.user": "shop", "db.port": 3306, "db.tls": True, "stage": "test", "big": 1e6},
    "Services": [
        {"Name": "Zoo Keeper", "Instances": {"Min": 3}},
        {
            "Name": "front",
            "Services": [
                {
                    "Name": "web",
                    "RAMCommitment": "1G",
                    "CPUCommitment": 2,
                    "Context": {"stage": "live", "peers": ["a", "b"]},
                }
            ],
        },
    ],
}
WEB = load_template(APP, Path("shop.json"), WarningCollector()).children[1].children[0]


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{{.Name}} {{ (parent .).Name }} {{(parent (parent .)).Name}}", "web front Shop.core"),
        ('{{getContext . "stage"}} {{(getContext (parent .) "stage")}}', "live test"),
        ('{{(context .).stage}} {{index (context .) "db.user"}}', "live shop"),
        ('{{getContext . "big"}}', "1000000"),
        ("{{.RAMCommitment}} {{bytesToMB .RAMCommitment}} {{.CPUCommitment}}", "1073741824 1024 2"),
        ("{{percentScale .RAMCommitment 0.9 | bytesToMB}}", "922"),
        ("{{percentScale 5 .5}} {{uintToInt .CPUCommitment | plus -1}}", "3 1"),
        (
            '{{range $k,$v:=contextFilter . "db."}}{{$k}} {{$v}}\n{{end}}',
            "port 3306\ntls true\nuser shop\n",
        ),
        ('{{range getContext . "peers"}}{{$.Name}}-{{.}} {{end}}', "web-a web-b "),
        ("{{range each 0}}some{{else}}none{{end}}", "none"),
        (
            '{{with $n := (child (parent (parent .)) "Zoo Keeper").Instances}}{{range (each $n)}}'
            "zk:{{plus 2181 .}}{{if ne (plus 1 .) $n}},{{end}}{{end}}{{end}}",
            "zk:2181,zk:2182,zk:2183",
        ),
        ('{{$size := getContext . "absent"}}{{if $size}}{{$size}}{{else}}64{{end}}', "64"),
        ('{{or (getContext . "absent") "fallback"}}', "fallback"),
        ("{{$x := 1}}{{if true}}{{$x := 2}}{{$x}}{{end}}{{$x}}", "21"),
        ("a \n {{- .Name -}} \r\n b {{-3}}", "awebb -3"),
        ("a{{/* }} it's ignored */}}b {{- /* too */ -}} c", "abc"),
        ('{{"{{"}}.State{{`}}`}} {{"a\\tb"}}', "{{.State}} a\tb"),
        ("{{(parent .).InstanceID}}", "0"),
        ("${HOME} }} {", "${HOME} }} {"),
    ],
)
def test_forms_that_are_the_same_for_all_instances_become_text(template, text):
    expansion = expand(template, WEB)
    assert (expansion.text, expansion.unexpanded) == (text, ())


@pytest.mark.parametrize(
    ("template", "texts"),
    [
        ("{{.InstanceID}}", "0 1 2 3"),
        ("{{plus 1 (plus .InstanceID 2180)}}", "2181 2182 2183 2184"),
        ("{{if eq .InstanceID 0}}lead{{else}}f{{.InstanceID}}{{end}}", "lead f1 f2 f3"),
        ("x{{if ne 2 (plus .InstanceID 1)}}y{{end}}", "xy x xy xy"),
        ("{{if eq .InstanceID 0}}a{{else if eq .InstanceID 1 3}}b{{else}}c{{end}}", "a b c b"),
        ("{{if .InstanceID}}rest{{else}}first{{end}}", "first rest rest rest"),
        ("{{and (gt .InstanceID 0) (le .InstanceID 2)}}", "false true true false"),
        ("{{$low := lt .InstanceID 2}}-{{not $low}}", "-false -false -true -true"),
        ("{{range each 2}}{{if eq . $.InstanceID}}me{{else}}_{{end}}{{end}}", "me_ _me __ __"),
        ('@{index}{{"@"}}{end}{{.InstanceID}}', " ".join(f"@{{index}}@{{end}}{i}" for i in "0123")),
    ],
)
def test_forms_that_depend_on_the_index_are_filled_in_per_instance(template, texts):
    expansion = expand(template, WEB)
    assert [fill(expansion.text, index) for index in range(4)] == texts.split()
    assert expansion.unexpanded == ()


def test_only_the_part_that_differs_is_repeated():
    expansion = expand("run {{.InstanceID}}{{if eq .InstanceID 0}} --lead{{end}} -v", WEB)
    assert expansion.text == "run @{index}@{case 0} --lead@{end} -v"


@pytest.mark.parametrize(
    "form",
    [
        "{{.ID}}",
        '{{printf "%d" 1}}',
        '{{getContext . "absent"}}',
        "{{(parent (parent (parent .))).Name}}",
        '{{(child . "absent").Name}}',
        "{{bytesToMB .InstanceID}}",
        "{{plus 1}}",
        '{{plus 1 "2"}}',
        "{{$unset}}",
        "{{.}}",
        "{{}}",
        "{{(.Name}}",
        "{{.Name |}}",
        "{{end}}",
        "{{if eq .InstanceID 2}}{{.ID}}{{end}}",
        '{{define "x"}}y{{end}}',
        "{{if true}}never closed",
        "{{.Name",
    ],
)
def test_a_form_that_cannot_be_expanded_stays_as_typed_among_those_that_can(form):
    expansion = expand("{{.Name}} " + form, WEB)
    assert (expansion.text, expansion.unexpanded) == (f"web {form}", (form,))


@pytest.mark.parametrize(
    "template",
    [
        "{{range each 999999999999}}{{end}}",
        "{{range each 2000}}" + "x" * 1000 + "{{end}}",
        "{{if lt .InstanceID 999999999999}}x{{end}}",
        "{{" + "(" * 5000 + "1" + ")" * 5000 + "}}",
        "{{if true}}" * 5000 + "{{end}}" * 5000,
        ("{{if true}}" * 29) + "{{" + "(" * 29 + ".ID" + ")" * 29 + "}}" + "{{end}}" * 29,
        "{{" * 100_000,
    ],
    ids=["steps", "output", "cases", "parentheses", "blocks", "both", "unclosed"],
)
def test_work_output_and_depth_are_bounded(template):
    expansion = expand(template, WEB)
    assert expansion.text == template
    assert len(expansion.unexpanded) == 1


WORDS = (
    'if with range else end . $ $x := ( ) | 0 1 0.5 "stage" nil true .InstanceID .Name parent '
    "child context getContext contextFilter index each plus eq lt and not bytesToMB percentScale"
)
actions = st.lists(st.sampled_from(WORDS.split()), max_size=5).map(
    lambda w: f"{{{{{' '.join(w)}}}}}"
)


@given(st.lists(actions | st.sampled_from(["{{end}}", "{{else}}", "text"]), max_size=6))
def test_the_text_with_cases_agrees_with_the_text_for_each_index(parts):
    expansion = expand("".join(parts), WEB)
    for index in range(3):
        whole = expansion.special.get(index, expansion.general)
        assert fill(expansion.text, index) == fill(whole, index)
