"""Tests that other apps are hidden according to the types in `model/api.py`."""

from typing import Any

import pytest

from serviced_sched.model import api
from serviced_sched.model.access import Token
from serviced_sched.model.errors import BadInput, Blocked, NotFound, Problem
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations.listings.query import Page
from serviced_sched.operations.visibility import AppFilter

HIDDEN = "another app's service"
SHOP = AppFilter(
    Token("", "ci", "viewer", ("shop",)),
    Snapshot(services={f"{app}.web": Service("web", app) for app in ("shop", "blog")}),
)


def slot(app, **fields):
    return {"app": app, "service": "web", "index": 0} | fields


def test_rows_of_other_apps_and_of_no_app_are_dropped_and_the_cursor_stays():
    page = Page([slot("blog"), slot("shop"), slot(None)], "next")
    shown = SHOP.filter_answer(list[api.Slot], page)
    assert (shown, shown.cursor) == ([slot("shop")], "next")


def test_only_prose_is_searched_for_names():
    row = slot("shop", host="blog.web", reason="shop.web/0 avoids blog.web/1")
    shown = SHOP.filter_answer(api.UnplacedInstance, row)
    assert (shown["host"], shown["reason"]) == ("blog.web", f"shop.web/0 avoids {HIDDEN}")


def test_the_name_is_hidden_in_a_service_lock_but_not_in_a_host_lock():
    locks = [{"level": each, "name": "blog.web", "exclusive": True} for each in ("service", "host")]
    shown = SHOP.filter_answer(list[api.ServiceLock | api.ClusterLock], locks)
    assert [lock["name"] for lock in shown] == [HIDDEN, "blog.web"]


def test_names_are_hidden_in_keys_and_outside_rows():
    counts = {"shop.web": 1, "blog.web": 2, "blog.gone": 3}
    assert SHOP.filter_answer(dict[api.ServiceKey, int], counts) == {"shop.web": 1}
    assert SHOP.filter_answer(api.Slot, slot("blog"))["app"] == "another app"


def test_a_field_that_the_type_does_not_declare_is_left_out():
    assert SHOP.filter_answer(api.Slot, slot("shop", note="blog.web")) == slot("shop")


@pytest.mark.parametrize(
    "kind", [Any, api.DefinitionDocument, str | api.Prose, dict[api.Prose, int]]
)
def test_a_type_that_could_hold_anything_is_refused(kind):
    with pytest.raises(TypeError):
        SHOP.filter_answer(kind, {})


def test_errors_are_filtered_and_keep_their_kind():
    missing = SHOP.filter_error(NotFound("no service blog.wbe; did you mean blog.web?"))
    assert (type(missing), str(missing)) == (NotFound, "no service blog.wbe")
    assert str(SHOP.filter_error(Blocked("used by blog.web"))) == f"used by {HIDDEN}"
    [problem] = SHOP.filter_error(BadInput(Problem("clashes", service="blog.web"))).problems
    assert problem.service == HIDDEN
