"""Translates a service's `build`. Most of its keys are native keys too."""

from serviced_sched.formats.compose.keys import check_keys, find_declaration
from serviced_sched.formats.compose.service_index import ServiceIndex
from serviced_sched.formats.compose.value_tree import Node, drop_empty
from serviced_sched.formats.native.build import BuildEntry
from serviced_sched.model.local_sources import SERVICE_CONTEXT, is_remote_context

_NO_ATTESTATIONS = (
    "is not supported, as only the image itself is deployed; remove it, "
    "or build and push the image yourself and pass --no-build"
)
_REFUSED_KEYS = {
    "isolation": "is only for Windows containers, which are not supported; remove it",
    "provenance": _NO_ATTESTATIONS,
    "sbom": _NO_ATTESTATIONS,
}
BUILD_KEYS = " ".join((*BuildEntry.model_fields, "privileged", *_REFUSED_KEYS))


def translate_build(build: Node, declared_secrets: Node, index: ServiceIndex) -> Node:
    if not build:
        return build
    check_keys(build, BUILD_KEYS)
    for key, reason in _REFUSED_KEYS.items():
        if build[key].plain() not in (None, "false", "default"):
            raise build[key].error(reason)
    keys: dict[str, object] = {key: build[key] for key in BuildEntry.model_fields}
    privileges = ["security.insecure"] if build["privileged"].flag() else []
    keys |= {
        "context": _translate_context(build["context"] or build.with_value(".")),
        "args": _translate_arguments(build["args"]),
        "labels": {name: v or v.with_value("") for name, v in build["labels"].entries().items()},
        "additional_contexts": {
            name: _translate_named_context(context, index)
            for name, context in build["additional_contexts"].entries().items()
        },
        "secrets": [_translate_secret(use, declared_secrets) for use in build["secrets"].items()],
        "ssh": [
            key.with_value(f"{name}={key.local_path().absolute()}" if key.text("") else name)
            for name, key in build["ssh"].entries().items()
        ],
        "entitlements": [*build["entitlements"].items(), *privileges],
    }
    return build.with_value(drop_empty(**keys))


def _translate_context(context: Node) -> Node:
    """Resolves a folder against the file that names it, which may be an included one."""
    if is_remote_context(context.text()):
        return context
    return context.with_value(context.local_path().absolute())


def _translate_named_context(context: Node, index: ServiceIndex) -> Node:
    if not context.text().startswith(SERVICE_CONTEXT):
        return _translate_context(context)
    name = context.text().removeprefix(SERVICE_CONTEXT)
    return context.with_value(SERVICE_CONTEXT + index.names.get(name, name))


def _translate_arguments(arguments: Node) -> dict[str, Node]:
    """An argument with no value takes that of the variable, or else the Dockerfile's default."""
    values = {
        name: node or node.with_value(node.file.variables.values.get(name))
        for name, node in arguments.entries().items()
    }
    return {name: node for name, node in values.items() if node}


def _translate_secret(use: Node, declared: Node) -> Node:
    use = use.with_value({"source": use}) if use.is_text else use
    check_keys(use, "source target uid gid mode")
    for key in ("uid", "gid", "mode"):
        if use[key]:
            raise use[key].error("is set in the Dockerfile, in `RUN --mount=type=secret`; move it")
    secret = find_declaration(use["source"], declared)
    file, variable = secret["file"], secret["environment"]
    if not (file or variable):
        raise use.error("is needed on this machine; give the secret a `file` or an `environment`")
    keys = drop_empty(
        id=use["target"] or use["source"],
        file=file and file.with_value(file.local_path().absolute()),
        environment=variable,
    )
    return use.with_value(keys)
