"""Finds the joined host that a command runs on, for commands that work without its agent."""

from pathlib import Path

from serviced_sched.cli.launch.config import SettingSources
from serviced_sched.cli.launch.joined import find_host_settings, use_identity
from serviced_sched.client.contexts import HostContext, load_contexts
from serviced_sched.client.destination import is_cluster_named


def find_joined_host(
    config: Path | None, name: str | None = None, data_dir: str | None = None
) -> SettingSources | None:
    """Returns the settings of the agent that these name, unless it has no identity."""
    sources = find_host_settings(config, name, data_dir)
    use_identity(sources)
    return sources if sources.identity else None


def find_host_of_context() -> SettingSources | None:
    """Returns this host's settings, if commands use the context that its set-up has saved."""
    if is_cluster_named(None, None):
        return None
    saved = load_contexts()
    if not isinstance(context := saved.contexts.get(saved.current), HostContext):
        return None
    return find_joined_host(None, context.host, context.data_dir)
