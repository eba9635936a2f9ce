"""Which cluster and token the flags, variables, contexts and `up` choose. Nothing is called."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from serviced_sched.client import BadInput, config
from serviced_sched.client.contexts import (
    Login,
    contexts_file,
    edit_contexts,
    load_contexts,
    save_context,
    update_context,
)
from serviced_sched.client.destination import find_destination

PROD = ("https://p1:4980", "https://p2:4980")
TEST = ("https://t1:4980",)


@pytest.fixture(autouse=True)
def _contexts(laptop):
    save_context("test", TEST, "", "tests")
    save_context("prod", PROD, "", "prods")


def found(**arguments):
    return find_destination(**arguments)[:2]


def start_up():
    config.local_cluster_file().parent.mkdir(parents=True)
    saved = {"server": "http://up:1", "token": "ups", "pid": os.getpid()}
    config.local_cluster_file().write_text(json.dumps(saved))


@pytest.mark.parametrize(
    ("arguments", "variables", "servers", "token"),
    [
        ({}, {}, PROD, "prods"),
        ({}, {"SERVER": "", "CONTEXT": "", "TOKEN": ""}, PROD, "prods"),
        ({}, {"TOKEN": "mine"}, PROD, "mine"),
        ({"token": "given"}, {"TOKEN": "mine"}, PROD, "given"),
        ({}, {"CONTEXT": "test\r"}, TEST, "tests"),
        ({"context": "test"}, {"CONTEXT": "prod", "SERVER": "old"}, TEST, "tests"),
        # The released ways never get a context's token, CA or scheme.
        ({"server": "old"}, {}, ("http://old:4980",), ""),
        ({"server": "old"}, {"CONTEXT": "test", "SERVER": "p1"}, ("http://old:4980",), ""),
        ({}, {"SERVER": "old", "TOKEN": "mine"}, ("http://old:4980",), "mine"),
        ({"server": "old", "ca_file": Path("ca.pem")}, {}, ("https://old:4980",), ""),
        ({"server": "http://p1:4980"}, {}, ("http://p1:4980",), ""),
        ({"server": "p1,old"}, {}, ("http://p1:4980", "http://old:4980"), ""),
        ({"server": "t1"}, {}, ("http://t1:4980",), ""),
        # An address of the context in use picks that agent.
        ({"server": "p2"}, {}, PROD[1:], "prods"),
        ({}, {"SERVER": "t1", "CONTEXT": "test"}, TEST, "tests"),
    ],
)
def test_flags_come_before_variables_and_those_before_the_current_context(
    monkeypatch, arguments, variables, servers, token
):
    for name, value in variables.items():
        monkeypatch.setenv(f"SERVICED_SCHED_{name}", value)
    assert found(**arguments) == (servers, token)


@pytest.mark.parametrize(
    "arguments", [{"server": ""}, {"context": ""}, {"context": "prod", "server": "old"}]
)
def test_an_empty_or_contradictory_choice_selects_no_cluster(arguments):
    with pytest.raises(BadInput):
        found(**arguments)


def test_an_up_that_starts_later_must_be_chosen_or_passed_over(laptop):
    start_up()
    with pytest.raises(BadInput, match="could be for either"):
        found()
    assert found(server="up:1") == found(context="up") == (("http://up:1",), "ups")
    laptop.run("context", "use", "prod")
    assert found() == (PROD, "prods")
    laptop.run("context", "use", "up")
    assert found() == (("http://up:1",), "ups")


def test_with_no_current_context_up_and_then_the_default_address_are_used():
    with edit_contexts() as saved:
        saved.remove("prod")
    assert found() == ((f"http://{config.DEFAULT_LISTEN}",), "")
    start_up()
    assert found() == (("http://up:1",), "ups")


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b'{"contexts": {"a": {}}}', b"\xff\xfe{\0"])
def test_a_damaged_file_is_named_and_kept_and_does_not_stop_a_named_server(laptop, content):
    contexts_file().write_bytes(content)
    assert str(contexts_file()) in laptop.run("logout", "prod", status=2).err
    assert contexts_file().read_bytes() == content
    assert found(server="old") == (("http://old:4980",), "")


def test_an_address_or_a_token_that_was_typed_into_the_file_is_checked():
    save_context("typed", [" P1 ", "p2:1"], "", "token\r\n")
    assert found() == (("https://p1:4980", "https://p2:1"), "token")
    save_context("typed", TEST, "", "to\nken")
    with pytest.raises(BadInput, match="context typed: a token is one line"):
        found()


def test_logins_at_the_same_time_lose_no_context():
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: save_context(f"c{n}", TEST, "", "token"), range(16)))
    assert len(load_contexts().contexts) == 18


def test_what_a_client_learns_does_not_undo_a_later_login():
    old = load_contexts().get("prod")
    save_context("prod", PROD, "", "newer")
    update_context("prod", old, Login(TEST, old.token))
    assert found() == (PROD, "newer")
