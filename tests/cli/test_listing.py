from base64 import urlsafe_b64decode

import httpx
import pytest

from serviced_sched.client import Client, connection


@pytest.mark.parametrize("offline", [False, True])
def test_flags_narrow_each_listing(live, app, offline):
    app.run(web={"instances": 3, "strategy": "require-separate"})
    live.run("apply", app.file(big={"memory": "1T"}))
    source = ["--cluster", live.write("now.yaml", live.run("snapshot").out)] if offline else []

    def format_names(*words, field="service"):
        return [row[field] for row in live.json(*words, *source)]

    app_option = "--app", app.name
    assert format_names("ps", *app_option, "--host", "host-2", field="host") == ["host-2"]
    assert format_names("ps", *app_option, "--state", "pending", "--state", "failed") == ["big"]
    assert format_names("ps", *app_option, "--limit", 2) == ["big", "web"]
    assert format_names("ps", *app_option, "--pool", "other") == []
    assert format_names("services", *app_option, "--host", "host-1") == ["web"]
    assert format_names("services", *app_option, "--state", "stopped") == []
    assert format_names("hosts", "--state", "ready", "--limit", 2, field="name") == [
        "host-1",
        "host-2",
    ]
    assert format_names("hosts", "host-3", field="name") == ["host-3"]
    assert "did you mean host-" in live.run("ps", "--host", "host2", *source, status=2).err
    assert "not one of pending" in live.run("ps", "--state", "up", *source, status=2).err


def test_pages_for_a_limited_token_name_no_other_app(live, app, other_app):
    for each in (app, other_app):
        each.run(one={}, two={})
        live.run("restart", "--app", each.name, "--wait")
    for each in (app, other_app):
        secret = live.client.create_token(each.name, "viewer", apps=[each.name])["token"]
        headers = {"Authorization": f"Bearer {secret}"}
        with httpx.Client(headers=headers, trust_env=False) as http:
            for listing in ("instances", "services", "jobs"):
                first = http.get(f"{live.server}/v1/{listing}", params={"limit": 1})
                link = first.url.join(first.links["next"]["url"])
                last = http.get(link)
                assert "next" not in last.links
                rows = first.json() + last.json()
                assert rows == http.get(f"{live.server}/v1/{listing}").json()
                assert [row["app"] for row in rows] == [each.name] * 2
                cursor = urlsafe_b64decode(link.params["after"] + "==").decode()
                assert f'"{each.name}"' in cursor or listing == "jobs"
        live.client.revoke_token(each.name)

    done = live.json("jobs", "list", "--app", app.name, "--state", "done")
    assert sorted(job["service"] for job in done) == ["one", "two"]
    assert live.json("jobs", "list", "--app", app.name, "--state", "failed") == []


def test_the_client_asks_page_by_page_for_no_more_than_it_needs(live, monkeypatch):
    monkeypatch.setattr(connection, "PAGE_SIZE", 2)
    limits = []
    with Client(live.server, live.token) as client:
        client._http.event_hooks["request"].append(lambda r: limits.append(r.url.params["limit"]))
        assert [row["name"] for row in client.hosts()] == ["host-1", "host-2", "host-3"]
        assert len(client.hosts(limit=1)) == 1
    assert limits == ["2", "2", "1"]
