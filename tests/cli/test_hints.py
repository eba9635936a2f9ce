"""Hints that are added to answers that are true, but that could mislead a newcomer."""

import pytest

SNAPSHOT = {
    "app": "shop",
    "services": [{"name": "web"}],
    "hosts": [{"name": "a"}],
    "placements": [{"service": "web", "host": "a"}],
}


@pytest.mark.parametrize(
    ("command", "option", "typo", "intended"),
    [
        *((each, "--pool", "defualt", "default") for each in ("ps", "services", "hosts")),
        *((f"{each} list", "--app", "shpo", "shop") for each in ("jobs", "secret", "schedule")),
    ],
)
def test_a_list_emptied_by_a_typo_says_so(machine, command, option, typo, intended):
    words = (*command.split(), "--cluster", machine.write("a.json", SNAPSHOT), "-o", "json", option)
    result = machine.run(*words, typo)
    assert result.json == []
    assert f"did you mean {intended}?" in result.err
    assert not machine.run(*words, intended).err


def test_a_compose_file_that_was_not_named_is_pointed_out(machine):
    assert "note" not in machine.run("plan", status=3).err
    machine.write("compose.yaml", "services: {web: {image: nginx}}")
    assert "compose.yaml is not read unless it is named" in machine.run("plan", status=3).err
    assert "note" not in machine.run("plan", ".", status=3).err
    assert "`apply .`" in machine.run("apply", status=2).err


@pytest.mark.parametrize(
    ("state", "advice"), [("unreachable", "declare-dead"), ("lost", "remove-host")]
)
def test_a_dead_host_comes_with_what_to_do(machine, state, advice):
    dead = {"hosts": [{"name": "a", "state": state}]}
    file = machine.write("a.json", SNAPSHOT | dead)
    assert f"`{advice}`" in machine.run("hosts", "--cluster", file).out
    if advice == "declare-dead":
        assert "its host does not answer" in machine.run("ps", "--cluster", file).out
