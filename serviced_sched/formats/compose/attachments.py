"""Secrets and configs: declared at the top level, and named by services."""

from posixpath import join

from serviced_sched.formats.compose.keys import check_keys, declaration
from serviced_sched.formats.compose.mounts import last_by_target
from serviced_sched.formats.compose.nodes import Node, given
from serviced_sched.formats.compose.templates import TEMPLATE_DRIVER
from serviced_sched.formats.naming import distinct_names
from serviced_sched.model.names import valid_name
from serviced_sched.model.secret import SecretSource

_SECRET_PLUGINS = ("driver", "driver_opts", TEMPLATE_DRIVER)


class Attachments:
    def __init__(self, root: Node, app: str) -> None:
        self._root, self._app = root, app
        declared = list(root["secrets"].entries())
        self._names = dict(zip(declared, distinct_names(declared), strict=True))
        self.sources: dict[str, SecretSource] = {}  # of the secrets that have been used

    def secrets(self, uses: Node) -> Node:
        entries = _files(uses, "/run/secrets")
        return uses.holding(
            [e.holding(e.entries() | {"source": self._secret(e["source"])}) for e in entries]
        )

    def configs(self, uses: Node) -> Node:
        configs = []
        for entry in _files(uses, "/"):
            keys = entry.entries()
            configs.append(entry.holding(self._content(keys.pop("source")) | keys))
        return uses.holding(configs)

    def _secret(self, use: Node) -> str:
        """Its name in the app. The value stays out of the document."""
        secret = declaration(use, self._root["secrets"])
        for key in _SECRET_PLUGINS:
            if secret[key]:
                raise secret[key].refusal(
                    "is not supported; mark the secret `external: true`, "
                    "and store its final value with `secret set`"
                )
        check_keys(secret, "file environment external name", "labels")
        if _is_external(secret):
            older = secret["external"] if not secret["external"].is_text else secret
            return valid_name((older["name"] or secret["name"] or use).text())
        name = valid_name(secret["name"].text()) if secret["name"] else self._names[use.text()]
        file, variable = secret["file"], secret["environment"].text("")
        if bool(file) == bool(variable):
            raise secret.refusal("give exactly one of `file`, `environment` and `external: true`")
        source = SecretSource(
            self._app,
            name,
            secret.where,
            file.local_path() if file else None,
            variable,
            secret.file.variables.values.get(variable, ""),
        )
        if self.sources.setdefault(name, source) != source:
            raise secret.refusal(f"another secret is also named {name}; rename one")
        return name

    def _content(self, use: Node) -> dict[str, object]:
        config = declaration(use, self._root["configs"])
        check_keys(config, f"file content environment external name {TEMPLATE_DRIVER}", "labels")
        if (driver := config[TEMPLATE_DRIVER]).text("golang") != "golang":
            raise driver.refusal("the only one is golang; give that, or remove it")
        templating = given(**{TEMPLATE_DRIVER: driver})
        if _is_external(config):
            raise config["external"].refusal(
                "a config is stored with its service here; give its `file` or `content` instead"
            )
        file, content, variable = config["file"], config["content"], config["environment"]
        if sum(map(bool, (file, content, variable))) != 1:
            raise config.refusal("give exactly one of `file`, `content` and `environment`")
        if file:
            return {"file": file.holding(file.local_path().absolute())} | templating
        if variable:
            content = variable.holding(variable.file.variables.values.get(variable.text()))
            if not content:
                raise variable.refusal(f"{variable.text()} is not set; set it, or put it in .env")
        return {"content": content.repeated()} | templating


def _is_external(declared: Node) -> bool:
    return isinstance(declared["external"].value, dict) or declared["external"].flag()


def _files(uses: Node, folder: str) -> list[Node]:
    entries = []
    for use in uses.items():
        use = use.holding({"source": use}) if use.is_text else use
        check_keys(use, "source target uid gid mode")
        source, target, mode = use["source"], use["target"], use["mode"]
        # To Compose, 420 is decimal and "420" octal, and the quotes are gone by now.
        if not mode.text("0").startswith("0"):
            raise mode.refusal("could be decimal or octal; write it with a zero first, like 0440")
        keys = given(
            source=source.holding(source.text()),
            target=(target or source).holding(join(folder, (target or source).text())),
            mode=mode or "0444",
            uid=use["uid"],
            gid=use["gid"],
        )
        entries.append(use.holding(keys))
    return last_by_target(entries)
