"""`build`, from a Compose file to the options of `docker build`."""

import json
import os
from pathlib import Path

import pytest

from serviced_sched.cli.project.docker_command import build_options
from serviced_sched.formats.load import convert
from serviced_sched.formats.native.read import parse_definitions
from serviced_sched.model.errors import BadInput

EVERY_KEY = """
    services:
      base: {build: base}
      web:
        build:
          context: ./app
          dockerfile: docker/Prod
          target: final
          args: [A=1, FROM_ENV_FILE, UNSET, EMPTY=]
          labels: {team: shop, bare: }
          additional_contexts: [docs=../docs, alpine=docker-image://alpine:3, base=service:base]
          secrets: [npm, {source: token, target: api}]
          ssh: [default, deploy=keys/id]
          tags: [shop/web:3]
          platforms: [linux/amd64]
          cache_from: [shop/web:cache]
          cache_to: ["type=local,dest=/tmp/cache"]
          no_cache: true
          no_cache_filter: install
          pull: true
          network: host
          extra_hosts: {db: 10.0.0.5}
          shm_size: 1gb
          ulimits: {nofile: 99}
          entitlements: [network.host]
          privileged: true
          provenance: false
          x-mine: 1
    secrets:
      npm: {file: ./npmrc}
      token: {environment: TOKEN}
"""


def recipe_of(shop, name="web"):
    return shop.definitions.local.builds[f"shop.{name}"].recipe


def test_every_key_reaches_docker(shop):
    shop.write({"compose.yaml": EVERY_KEY, ".env": "FROM_ENV_FILE=2\nTOKEN=hush"})
    shop.load()
    recipe, here = recipe_of(shop), Path.cwd()
    assert (recipe.context, recipe.tags) == (f"{here}/app", ("shop/web:3",))
    assert list(build_options(recipe, recipe.platforms[0])) == [
        f"--file={here}/app/docker/Prod",
        *("--platform=linux/amd64", "--target=final", "--network=host", f"--shm-size={2**30}"),
        *("--build-arg=A=1", "--build-arg=FROM_ENV_FILE=2", "--build-arg=EMPTY="),
        *("--label=team=shop", "--label=bare="),
        f"--build-context=docs={here.parent}/docs",
        *("--build-context=alpine=docker-image://alpine:3", "--build-context=base=service:base"),
        *(f'--secret="id=npm","src={here}/npmrc"', '--secret="id=api","env=TOKEN"'),
        *("--ssh=default", f"--ssh=deploy={here}/keys/id"),
        *("--cache-from=shop/web:cache", "--cache-to=type=local,dest=/tmp/cache"),
        *("--no-cache-filter=install", "--add-host=db:10.0.0.5", "--ulimit=nofile=99:99"),
        *("--allow=network.host", "--allow=security.insecure", "--no-cache", "--pull"),
    ]
    assert shop.definitions.local.variables == {"TOKEN": "hush"}
    assert not shop.definitions.secret_sources  # The cluster never gets a build's secrets.
    assert shop.warning == ""


def test_a_build_survives_convert_without_its_secrets_values(shop):
    shop.write({"compose.yaml": EVERY_KEY, ".env": "TOKEN=hush"})
    services, recipe = shop.load(), recipe_of(shop)
    document = convert(Path())[0]
    assert "hush" not in json.dumps(document)
    shop.write({"elsewhere/shop.json": json.dumps(document)})
    assert shop.load("elsewhere/shop.json") == services
    assert recipe_of(shop) == recipe
    assert not shop.definitions.local.builds["shop.web"].has_image
    with pytest.raises(BadInput, match="an agent builds nothing"):
        parse_definitions(document)


@pytest.mark.parametrize(
    ("app", "name", "image"),
    [("shop", "web", "shop-web"), ("Shop_", "Web_1", "shop-web_1"), ("a", "b-", "a-b")],
)
def test_an_image_is_named_as_in_compose(shop, app, name, image):
    shop.write({"app.yaml": f"app: {app}\nservices: [{{name: {name}, build: .}}]"})
    assert shop.load("app.yaml")[name].task.image == image


def test_an_override_merges_with_the_short_form(shop):
    override = "services: {web: {build: {args: [V=2]}}}"
    shop.write({"compose.yaml": "services: {web: {build: app}}", "compose.override.yml": override})
    shop.load()
    assert (recipe_of(shop).context, recipe_of(shop).args) == (f"{Path.cwd()}/app", {"V": "2"})


def test_a_context_starts_at_the_file_that_names_it(shop):
    url = "https://example.com/shop.git#main:app"
    shop.write(
        {
            "compose.yaml": f"include: [api/compose.yaml]\nservices: {{web: {{build: '{url}'}}}}",
            "api/compose.yaml": "services: {api: {build: {target: a}}, job: {build: ~/job}}",
        }
    )
    shop.load()
    contexts = [recipe_of(shop, name).context for name in ("web", "api", "job")]
    assert contexts == [url, f"{Path.cwd()}/api", f"{os.environ['HOME']}/job"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        ("{dockerfil: A}", "build.dockerfil: unknown key; did you mean dockerfile?"),
        ("{isolation: hyperv}", "only for Windows"),
        ("{sbom: true}", "build.sbom: is not supported"),
        ("{provenance: mode=max}", "build.provenance: is not supported"),
        ("{dockerfile: A, dockerfile_inline: B}", "cannot go with `dockerfile`"),
        ("$UNSET", "is missing or empty"),
        ("[.]", "must be a map"),
        ("{tags: [Shop]}", "is not an image"),
        ("{secrets: [outside]}", "is needed on this machine"),
        ("{secrets: [{source: outside, mode: 0400}]}", "is set in the Dockerfile"),
        ("{additional_contexts: [a=service:db]}", "no service 'db' is built here"),
    ],
)
def test_what_cannot_be_honoured_is_refused_at_its_line(shop, build, message):
    shop.write_web(f"build: {build}", "secrets: {outside: {external: true}}")
    assert message in shop.refusal()
    assert shop.refusal().startswith("compose.yaml:4: services.web.build")
