"""Translates Swarm's templates, such as {{.Task.Slot}}, to placeholders that a worker fills in.

Other text between double braces is left alone, as in Compose. It is usually meant for the program
in the container.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from serviced_sched.formats.compose.value_tree import Node
from serviced_sched.formats.input import read_file
from serviced_sched.formats.native.source import quote
from serviced_sched.model.names import service_key
from serviced_sched.model.placeholders import (
    HOST_ARCH,
    HOST_NAME,
    INSTANCE_ID,
    fill,
    index_plus,
    literal,
)
from serviced_sched.model.service import PER_HOST

TEMPLATE_DRIVER = "template_driver"

# `{{- ` and ` -}}` also remove the whitespace beside them, as in Go.
_ACTION = re.compile(r'\{\{(?P<left>-\s)?(?P<body>(?:"[^"\n]*+"|[^"{}])*?)(?P<right>\s-)?\}\}')
_SWARM_FIELD = re.compile(r"(?<![\w)])\.(Service|Node|Task)\b")
_LABEL = re.compile(r'index\s+\.Service\.Labels\s+"([^"]*)"|\.Service\.Labels\.(\w+)')
_QUOTED_BRACES = re.compile(r'"([^"\\]*(?:\{\{|\}\})[^"\\]*)"')
_STACK_LABEL = "com.docker.stack.namespace"
_MOUNT_TEXTS, _MOUNT_MAPS = ("name", "source", "target"), ("driver_opts", "labels")


def has_template(text: str) -> bool:
    return any(_is_swarm_template(action["body"].strip()) for action in _ACTION.finditer(text))


def _is_swarm_template(body: str) -> bool:
    return bool(_SWARM_FIELD.search(body) or _QUOTED_BRACES.fullmatch(body))


@dataclass(frozen=True)
class _TemplateExpander:
    """Expands the templates of one service."""

    app: str
    name: str
    labels: Mapping[str, str]
    is_global: bool

    def expand(self, node: Node, *, in_mount: bool = False, strict: bool = False) -> Node:
        """Expands a node's text.

        With `strict`, all text in double braces must be a Swarm template.
        """
        text, pieces, position = node.text(), [], 0
        for action in _ACTION.finditer(text):
            body = action["body"].strip()
            if strict or _is_swarm_template(body):
                before = text[position : action.start()]
                pieces.append(literal(before.rstrip() if action["left"] else before))
                pieces.append(self._evaluate(body, node, in_mount))
                position = action.end()
                while action["right"] and text[position : position + 1].isspace():
                    position += 1
        return node.with_value("".join(pieces) + literal(text[position:]))

    def _evaluate(self, body: str, node: Node, in_mount: bool) -> str:
        if found := _QUOTED_BRACES.fullmatch(body):
            return literal(found[1])
        if found := _LABEL.fullmatch(body):
            labels = {_STACK_LABEL: self.app, **self.labels}
            return literal(labels.get(found[1] or found[2], ""))
        service = f"{self.app}_{self.name}"
        slot = HOST_NAME if self.is_global else index_plus(1)
        # A name that changed with each container would leave the instance's data behind.
        task = f"{service}.{slot}" if in_mount else INSTANCE_ID
        fields = {
            ".Service.ID": service_key(self.app, self.name),
            ".Service.Name": service,
            ".Node.ID": HOST_NAME,
            ".Node.Hostname": HOST_NAME,
            ".Node.Platform.Architecture": HOST_ARCH,
            ".Node.Platform.OS": "linux",
            ".Task.ID": task,
            ".Task.Name": task if in_mount else f"{service}.{slot}.{task}",
            ".Task.Slot": slot,
        }
        if body not in fields:
            raise node.error(
                f"{quote('{{' + body + '}}')} is not supported; use {', '.join(fields)} or "
                'index .Service.Labels "NAME", or write {{"{{"}} to keep the braces as text'
            )
        return fields[body]


def expand_templates(service: Node, app: str, labels: Node) -> Node:
    """Expands the templates in a native service, in the keys where Swarm expands them."""
    texts = [service["hostname"], *service["environment"].entries().values()]
    texts += (text for mount in service["volumes"].items() for text in _list_mount_texts(mount))
    is_templated = any(config[TEMPLATE_DRIVER] for config in service["configs"].items())
    if not (is_templated or any(has_template(text.text("")) for text in texts)):
        return service
    is_global = service["instances"].text("") == PER_HOST
    label_texts = {name: value.text("") for name, value in labels.entries().items()}
    expander = _TemplateExpander(app, service["name"].text(), label_texts, is_global)
    keys = service.entries()
    for key in ("command", "entrypoint", "healthcheck"):
        if key in keys:
            keys[key] = _escape_placeholders(keys[key])
    if hostname := service["hostname"]:
        keys["hostname"] = expander.expand(hostname)
    environment, mounts, configs = (service[key] for key in ("environment", "volumes", "configs"))
    values = {name: expander.expand(value) for name, value in environment.entries().items()}
    keys["environment"] = environment.with_value(values)
    keys["volumes"] = mounts.with_value(
        [_expand_mount(mount, expander) for mount in mounts.items()]
    )
    keys["configs"] = configs.with_value(
        [_expand_config(config, expander) for config in configs.items()]
    )
    return service.with_value({**keys, "templated": True})


def _list_mount_texts(mount: Node) -> list[Node]:
    in_maps = (text for key in _MOUNT_MAPS for text in mount[key].entries().values())
    return [*(mount[key] for key in _MOUNT_TEXTS), *in_maps]


def _expand_mount(mount: Node, expander: _TemplateExpander) -> Node:
    def expand_all(nodes: dict[str, Node]) -> dict[str, Node]:
        return {key: expander.expand(node, in_mount=True) for key, node in nodes.items() if node}

    keys = mount.entries() | expand_all({key: mount[key] for key in _MOUNT_TEXTS})
    keys |= {key: mount[key].with_value(expand_all(mount[key].entries())) for key in _MOUNT_MAPS}
    new = mount.with_value(keys)
    for text in (new["name"], new["source"]):
        if HOST_ARCH in text.text(""):
            raise text.error("cannot depend on the host's platform; use {{.Node.Hostname}}")
    if new["external"].flag() and HOST_NAME in new["name"].text(""):
        raise new["name"].error(
            "an external volume is looked for under one name on all hosts; "
            "give it such a name, or remove `external`"
        )
    options = [option.text() for option in new["driver_opts"].entries().values()]
    if any(fill(option, 0) != fill(option, 1) for option in options):
        return new.with_value({**keys, "per_instance": True})
    return new


def _expand_config(config: Node, expander: _TemplateExpander) -> Node:
    keys = config.entries()
    if "file" in keys:
        keys["content"] = _read_config_file(keys.pop("file"))
    if keys.pop(TEMPLATE_DRIVER, None):
        keys["content"] = expander.expand(keys["content"], strict=True)
    else:
        keys["content"] = _escape_placeholders(keys["content"])
    return config.with_value(keys)


def _read_config_file(file: Node) -> Node:
    path = file.local_path()
    try:
        return file.with_value(read_file(path, file.file.variables.allowance).decode())
    except OSError as error:
        raise file.error(f"cannot read {path}: {error.strerror}; check the path") from None
    except UnicodeDecodeError:
        raise file.error(f"{path} is not UTF-8 text; convert it, or mount it instead") from None


def _escape_placeholders(node: Node) -> Node:
    """Escapes text that only looks like a placeholder, since the worker fills in these keys too."""
    if isinstance(node.value, dict):
        return node.with_value(
            {key: _escape_placeholders(each) for key, each in node.entries().items()}
        )
    if isinstance(node.value, list):
        return node.with_value([_escape_placeholders(each) for each in node.items()])
    return node.with_value(literal(node.text())) if node else node
