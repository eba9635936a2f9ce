"""Docker's config.json, in the forms that `docker pull` accepts."""

import base64
import json
import os

import pytest

from serviced_sched.model.task import Task
from serviced_sched.runtime.docker.runtime import DockerRuntime
from serviced_sched.runtime.interface import RuntimeFailure

pytestmark = pytest.mark.filterwarnings("ignore:docker-credential-absent not installed")


@pytest.fixture
def pull(registry, docker_client, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))

    def pull_with(**config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        runtime = DockerRuntime("0" * 12, "puller", "127.0.0.1")
        assert runtime.observe() == []
        runtime.prepare(Task(image=registry.image))
        assert registry.image in docker_client.images.get(registry.image).tags

    return pull_with


def login(registry):
    return base64.b64decode(registry.auth).decode().split(":")


@pytest.mark.parametrize("malformed", ["", "not base64"])
def test_a_malformed_login_for_another_registry_does_no_harm(pull, registry, malformed):
    pull(auths={"other.invalid": {"auth": malformed}, registry.address: {"auth": registry.auth}})


@pytest.mark.parametrize("beside", [{}, {"auth": ""}])
def test_a_username_and_a_password_are_a_login(pull, registry, beside):
    username, password = login(registry)
    entry = {"username": username, "password": password} | beside
    pull(auths={f"https://{registry.address}/v2/": entry})


def test_a_public_image_is_pulled_though_the_helper_is_missing(pull, registry):
    registry.is_public = True
    pull(credsStore="absent", auths={registry.address: {}})


def test_a_helper_gives_the_login(pull, registry, tmp_path, monkeypatch):
    username, password = login(registry)
    helper = tmp_path / "docker-credential-test"
    helper.write_text(f"#!/bin/sh\necho '{json.dumps({'Username': username, 'Secret': password})}'")
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    pull(credsStore="absent", credHelpers={registry.address: "test"})


def test_a_malformed_login_fails_only_its_own_pull(pull, registry):
    with pytest.raises(RuntimeFailure, match=f"malformed; run `docker login {registry.address}`"):
        pull(auths={registry.address: {"auth": "not base64"}})
