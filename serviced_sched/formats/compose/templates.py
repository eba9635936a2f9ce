"""Swarm's templates, such as {{.Task.Slot}}, as the placeholders that a worker fills in.

Other text between double braces is left alone, as under Compose. It is usually meant for the
program in the container.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from serviced_sched.formats.bounds import read_file
from serviced_sched.formats.compose.nodes import Node
from serviced_sched.formats.native.source import quoted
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

# `{{- ` and ` -}}` take the blanks beside them, as in Go.
_ACTION = re.compile(r'\{\{(?P<left>-\s)?(?P<body>(?:"[^"\n]*+"|[^"{}])*?)(?P<right>\s-)?\}\}')
_SWARM_FIELD = re.compile(r"(?<![\w)])\.(Service|Node|Task)\b")
_LABEL = re.compile(r'index\s+\.Service\.Labels\s+"([^"]*)"|\.Service\.Labels\.(\w+)')
_QUOTED_BRACES = re.compile(r'"([^"\\]*(?:\{\{|\}\})[^"\\]*)"')
_STACK_LABEL = "com.docker.stack.namespace"
_MOUNT_TEXTS, _MOUNT_MAPS = ("name", "source", "target"), ("driver_opts", "labels")


def has_template(text: str) -> bool:
    return any(_is_swarms(action["body"].strip()) for action in _ACTION.finditer(text))


def _is_swarms(body: str) -> bool:
    return bool(_SWARM_FIELD.search(body) or _QUOTED_BRACES.fullmatch(body))


@dataclass(frozen=True)
class Templates:
    """For one service."""

    app: str
    name: str
    labels: Mapping[str, str]
    is_global: bool

    def expanded(self, node: Node, *, in_mount: bool = False, strict: bool = False) -> Node:
        """With `strict`, all text between double braces must be one of Swarm's templates."""
        text, pieces, position = node.text(), [], 0
        for action in _ACTION.finditer(text):
            body = action["body"].strip()
            if strict or _is_swarms(body):
                before = text[position : action.start()]
                pieces.append(literal(before.rstrip() if action["left"] else before))
                pieces.append(self._value(body, node, in_mount))
                position = action.end()
                while action["right"] and text[position : position + 1].isspace():
                    position += 1
        return node.holding("".join(pieces) + literal(text[position:]))

    def _value(self, body: str, node: Node, in_mount: bool) -> str:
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
            raise node.refusal(
                f"{quoted('{{' + body + '}}')} is not supported; use {', '.join(fields)} or "
                'index .Service.Labels "NAME", or write {{"{{"}} to keep the braces as text'
            )
        return fields[body]


def with_templates(service: Node, app: str, labels: Node) -> Node:
    """A native service, with Swarm's templates expanded wherever Swarm expands them."""
    texts = [service["hostname"], *service["environment"].entries().values()]
    texts += (text for mount in service["volumes"].items() for text in _texts_of(mount))
    is_templated = any(config[TEMPLATE_DRIVER] for config in service["configs"].items())
    if not (is_templated or any(has_template(text.text("")) for text in texts)):
        return service
    is_global = service["instances"].text("") == PER_HOST
    label_texts = {name: value.text("") for name, value in labels.entries().items()}
    templates = Templates(app, service["name"].text(), label_texts, is_global)
    keys = service.entries()
    for key in ("command", "entrypoint", "healthcheck"):
        if key in keys:
            keys[key] = _escaped(keys[key])
    if hostname := service["hostname"]:
        keys["hostname"] = templates.expanded(hostname)
    environment, mounts, configs = (service[key] for key in ("environment", "volumes", "configs"))
    values = {name: templates.expanded(value) for name, value in environment.entries().items()}
    keys["environment"] = environment.holding(values)
    keys["volumes"] = mounts.holding([_mount(mount, templates) for mount in mounts.items()])
    keys["configs"] = configs.holding([_config(config, templates) for config in configs.items()])
    return service.holding({**keys, "templated": True})


def _texts_of(mount: Node) -> list[Node]:
    in_maps = (text for key in _MOUNT_MAPS for text in mount[key].entries().values())
    return [*(mount[key] for key in _MOUNT_TEXTS), *in_maps]


def _mount(mount: Node, templates: Templates) -> Node:
    def expanded(nodes: dict[str, Node]) -> dict[str, Node]:
        return {key: templates.expanded(node, in_mount=True) for key, node in nodes.items() if node}

    keys = mount.entries() | expanded({key: mount[key] for key in _MOUNT_TEXTS})
    keys |= {key: mount[key].holding(expanded(mount[key].entries())) for key in _MOUNT_MAPS}
    new = mount.holding(keys)
    for text in (new["name"], new["source"]):
        if HOST_ARCH in text.text(""):
            raise text.refusal("cannot depend on the host's platform; use {{.Node.Hostname}}")
    if new["external"].flag() and HOST_NAME in new["name"].text(""):
        raise new["name"].refusal(
            "an external volume is looked for under one name on all hosts; "
            "give it such a name, or remove `external`"
        )
    options = [option.text() for option in new["driver_opts"].entries().values()]
    if any(fill(option, 0) != fill(option, 1) for option in options):
        return new.holding({**keys, "per_instance": True})
    return new


def _config(config: Node, templates: Templates) -> Node:
    keys = config.entries()
    if "file" in keys:
        keys["content"] = _content_of(keys.pop("file"))
    if keys.pop(TEMPLATE_DRIVER, None):
        keys["content"] = templates.expanded(keys["content"], strict=True)
    else:
        keys["content"] = _escaped(keys["content"])
    return config.holding(keys)


def _content_of(file: Node) -> Node:
    path = file.local_path()
    try:
        return file.holding(read_file(path, file.file.variables.allowance).decode())
    except OSError as error:
        raise file.refusal(f"cannot read {path}: {error.strerror}; check the path") from None
    except UnicodeDecodeError:
        raise file.refusal(f"{path} is not UTF-8 text; convert it, or mount it instead") from None


def _escaped(node: Node) -> Node:
    """The worker fills in these texts too, so what only looks like a placeholder is escaped."""
    if isinstance(node.value, dict):
        return node.holding({key: _escaped(each) for key, each in node.entries().items()})
    if isinstance(node.value, list):
        return node.holding([_escaped(each) for each in node.items()])
    return node.holding(literal(node.text())) if node else node
