import pytest
from hypothesis import given
from hypothesis import strategies as st

from serviced_sched.model.placeholders import by_index, fill, for_instance, index_plus, literal
from serviced_sched.model.task import ConfigFile, HealthCheck, Task

FRAGMENTS = [
    "@",
    "{",
    "}",
    "@{",
    "@{}",
    "index",
    "@{index}",
    "@{case 1}",
    "@{else}",
    "@{end}",
    "+1",
]
lookalikes = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=2)).map("".join)
indexes = st.integers(0, 3)


@pytest.mark.parametrize(
    ("text", "filled"),
    [
        ("zk@{index+1}:@{index}:@{index-1}", ["zk1:0:-1", "zk2:1:0", "zk3:2:1"]),
        ("<@{case 0}a@{case 2}b@{else}c@{index}@{end}>", ["<a>", "<c1>", "<b>"]),
        ("@{case 1}a@{end}@{case 1}b@{case 1}c@{end}", ["", "ab", ""]),
        ("@{case 1}never closed", ["", "never closed", ""]),
        ("@{}index}", ["@{index}"] * 3),
        ("HEAD@{1} ${index} @{else} @{end}", ["HEAD@{1} ${index} @{else} @{end}"] * 3),
    ],
)
def test_each_instance_gets_its_own_text(text, filled):
    assert [fill(text, index) for index in range(3)] == filled


@given(lookalikes, lookalikes, indexes)
def test_text_that_resembles_a_placeholder_survives(before, after, index):
    text = literal(before) + index_plus(5) + literal(after)
    assert fill(text, index) == f"{before}{index + 5}{after}"


@given(st.dictionaries(indexes, lookalikes), lookalikes, indexes)
def test_cases_give_each_index_its_branch(special, general, index):
    text = by_index({case: literal(text) for case, text in special.items()}, literal(general))
    assert fill(text, index) == special.get(index, general)


def test_a_task_that_is_not_templated_is_returned_as_it_is():
    task = Task(command="echo @{index}")
    assert for_instance(task, 1) is task


def test_every_text_of_a_templated_task_is_filled_in():
    def task(text, templated):
        return Task(
            command=("echo", text),
            entrypoint=f"run {text}",
            environment={"ID": text},
            configs=(ConfigFile("/myid", text, mode=0o600),),
            healthcheck=HealthCheck(test=("check", text), interval=2),
            templated=templated,
        )

    assert for_instance(task("@{index+1}", True), 2) == task("3", False)


@pytest.mark.parametrize("entrypoint", [None, ()])
def test_a_kept_or_cleared_entrypoint_stays_so(entrypoint):
    assert for_instance(Task(entrypoint=entrypoint, templated=True), 0).entrypoint == entrypoint
