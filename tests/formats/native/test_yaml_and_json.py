import pytest

from serviced_sched.formats.native.source import MAX_PROBLEMS

TYPED = ["no", "22:22", "1.10", "0644", "010", "2024-01-01", "1e3", "0x1F", "1_000", ".inf", "="]


@pytest.mark.parametrize("typed", TYPED)
def test_plain_scalars_stay_as_typed(service, typed):
    task = service(f"environment: {{V: {typed} }}, command: [echo, {typed} ]").task
    assert task.environment == {"V": typed}
    assert task.command == ("echo", typed)


def test_the_key_decides_what_a_scalar_means(service):
    web = service("oversubscribe: no, disposable_data: Yes, instances: 010, labels: {no: on}")
    assert (web.oversubscribe, web.disposable_data, web.instances) == (False, True, 10)
    assert web.task.labels == {"no": "on"}


def test_json_numbers_keep_their_text_and_tabs_may_indent(read):
    text = '{\n\t"services": [{"name": "a", "environment": {"V": 1.10, "B": true, "E": 1e3}}]}'
    task = read(text, "shop.json").services[0].task
    assert task.environment == {"V": "1.10", "B": "true", "E": "1e3"}


@pytest.mark.parametrize("text", ["app: a\r\nservices: []\r\n", '{"app": "a",\r\n"services": []}'])
def test_a_byte_order_mark_and_crlf_are_read(read, text):
    assert read("\ufeff" + text).apps == {"a"}


def test_own_keys_win_over_merged_ones_and_earlier_merges_over_later(read):
    definitions = read("""
        x-small: &small {cpu: 1, memory: 1K, x-note: ignored}
        x-large: &large {cpu: 8, memory: 8K, priority: 8}
        services:
          - {name: a, <<: [*small, *large], memory: 2K}
          - {name: b, cpu: 3, <<: *small, environment: {x-kept: 1, "<<": 2}}
    """)
    a, b = definitions.services
    assert (a.cpu, a.memory, a.priority, b.cpu) == (1000, 2048, 8, 3000)
    assert b.task.environment == {"x-kept": "1", "<<": "2"}


def test_a_fault_in_a_merged_key_points_to_where_it_is_written(problems):
    [problem] = problems("x-a: &a\n  cpu: lots\nservices:\n  - {name: a, <<: *a}")
    assert problem.startswith("shop.yaml:2: services[0].cpu: ")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "services:\n- cpu: 1\n  cpu: 2"),
        ("a.json", '{"services": [\n{"cpu": 1,\n"cpu": 2}]}'),
    ],
)
def test_a_repeated_key_is_refused_with_both_lines(problems, name, text):
    assert problems(text, name) == [
        f"{name}:3: services[0].cpu: 'cpu' is given twice, first on line 2; keep one"
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "services:\n- name: a\n  memroy: 1G\n- cpu: x"),
        ("a.json", '{"services": [\n{"name": "a\\"],",\n"memroy": "1G"},\n{"cpu": "x"}]}'),
    ],
)
def test_every_problem_is_reported_with_its_line(problems, name, text):
    assert problems(text, name)[-3:] == [
        f"{name}:3: services[0].memroy: unknown key; did you mean memory?",
        f"{name}:4: services[1].name: is missing; add it",
        f"{name}:4: services[1].cpu: 'x' is not a number of cores; write it like 0.5 or 500m",
    ]


def test_a_long_list_of_problems_is_shortened(problems):
    found = problems("services:\n" + "- {}\n" * (MAX_PROBLEMS + 7))
    assert found[MAX_PROBLEMS:] == ["and 7 more problems"]


def test_stray_document_markers_are_harmless(read):
    assert read("---\n---\napp: a\nservices: []\n---\n").apps == {"a"}


def nested_aliases():
    levels = (f"x-{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]" for n in range(9))
    return "\n".join(["x-0: &a0 lol", *levels])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "shop.yaml: is empty"),
        ("# nothing\n", "shop.yaml: is empty"),
        ("- name: web", "shop.yaml:1: must be a map"),
        ("app: a\n---\napp: b", "shop.yaml:3: a second YAML document"),
        ("services:\n\t- name: a", "indent with spaces"),
        ("app:\xa0a\nservices: []", "no-break space on line 1"),
        ("app:\nservices: []", "app: has no value"),
        ("app: a\nx-b: c: d", "shop.yaml:2: not valid YAML"),
        ("app: 'a\n\nx: y", "from line 1"),
        ("x-a: ééééééé\napp: \x01", "shop.yaml:2: holds a control character"),
        ("app: *missing", "needs a complete &missing"),
        ("x-a: &a [*a]", "needs a complete &a"),
        ("app: {{ name }}", "put it in quotes"),
        ("app: !Ref name", "tag !Ref is not supported"),
        ("app: ! name", "tag ! is not supported"),
        ("<<: text", "only maps can be merged"),
        ("<<: {}\n<<: {}", "<<: [*one, *two]"),
        pytest.param("x-a: " + "[" * 60 + "]" * 60, "limit of 50 levels of nesting", id="deep"),
        pytest.param("x-a: " + "[" * 100_000, "nest", id="unclosed"),
        pytest.param(nested_aliases(), "too large", id="aliases"),
        ('{"services": [{"name": "a", "user": "\\u0000"}]}', "NUL"),
        ('{"services": [{"name": "a", "command": ["\\ud800"]}]}', "word 1 holds half"),
        ('{"services": [{"name": "a", "labels": {"\\ud800": ""}}]}', "surrogate"),
        ('{"\\ud800": 1}', "unknown key"),
    ],
)
def test_bad_text_is_refused_with_its_cause(problems, text, expected):
    [problem] = problems(text)
    assert expected in problem
    assert problem.isprintable()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"app": "a",\n}', "a.json:2: not valid JSON"),
        (" \n", "a.json: is empty"),
        pytest.param("[" * 100_000, "a.json: is over the limit of 50 levels of nesting", id="deep"),
    ],
)
def test_bad_json_is_refused_as_json(problems, text, expected):
    [problem] = problems(text, "a.json")
    assert problem.startswith(expected)
