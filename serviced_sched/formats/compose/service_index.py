"""An index of a project's services: their profiles, native names, links and dependencies."""

from collections.abc import Sequence

from serviced_sched.formats.compose.deploy import is_scheduled
from serviced_sched.formats.compose.healthcheck import is_healthcheck_disabled
from serviced_sched.formats.compose.keys import NATIVE_KEYS, check_keys, warn
from serviced_sched.formats.compose.value_tree import Node, drop_empty
from serviced_sched.formats.compose.warnings import Topic
from serviced_sched.formats.native.source import quote
from serviced_sched.formats.unique_names import make_unique_names
from serviced_sched.model.errors import did_you_mean


class ServiceIndex:
    def __init__(self, services: Node, profiles: Sequence[str]) -> None:
        self._services = services.entries()
        self._profiles = {
            name: [profile.text() for profile in service["profiles"].items()]
            for name, service in self._services.items()
        }
        known, chosen = (
            {p for service_profiles in self._profiles.values() for p in service_profiles},
            set(profiles),
        )
        for profile in sorted(chosen - known - {"*"}):
            warn(services, Topic.PROFILE, profile)
        native = dict(zip(self._services, make_unique_names(list(self._services)), strict=True))
        # This maps each service that the chosen profiles enable to its native name.
        self.names = {
            name: native[name]
            for name, service_profiles in self._profiles.items()
            if not service_profiles
            or "*" in chosen
            or chosen.intersection(service_profiles)
            # A profile keeps a tool from starting with its app, which a schedule does too. If the
            # profile hid the schedule as well, a nightly backup would silently never run.
            or is_scheduled(self._services[name])
        }
        if not self.names:  # with --prune, this would remove all the app's services
            raise services.error(
                "every service is disabled by its profile; "
                f"add --profile with {' or '.join(sorted(known))}"
            )
        for name, new in self.names.items():
            if name != new:
                warn(services, Topic.RENAMED, f"{name} as {new}")
        # Disabled services count here too, so that a change of profile replaces no instance.
        self._completing: set[str] = set()
        self._linked: dict[str, list[Node]] = {}
        for service in self._services.values():
            for name, options in service["depends_on"].entries().items():
                if options["condition"].text("") == "service_completed_successfully":
                    self._completing.add(name)
            for link in service["links"].items():
                name, _, alias = link.text().partition(":")
                self._linked.setdefault(name, []).append(link.with_value(alias or name))

    def must_complete(self, name: str) -> bool:
        """Returns whether another service waits for this one to complete."""
        return name in self._completing

    def links_to(self, name: str) -> list[Node]:
        """Returns the aliases that other services give this one in their `links`."""
        return self._linked.get(name, [])

    def has_service(self, name: str) -> bool:
        return name in self._services

    def dependencies(self, service: Node) -> dict[str, Node]:
        """Returns the service's native `depends_on`."""
        wanted: dict[str, Node] = {}
        for link in service["links"].items():
            wanted[link.text().partition(":")[0]] = link.with_value({})
        wanted |= service["depends_on"].entries()
        return {
            self.names[name]: _translate_dependency(options)
            for name, options in wanted.items()
            if self._should_wait_for(name, options)
        }

    def _should_wait_for(self, name: str, options: Node) -> bool:
        check_keys(options, "condition required restart")
        if name not in self.names:
            if not options["required"].flag(True):
                return False
            if name in self._profiles:
                profile = self._profiles[name][0]
                raise options.error(f"{name} is disabled by its profile; add --profile {profile}")
            hint = did_you_mean(name, self._services) or "; add it, or the file that has it"
            raise options.error(f"there is no service {quote(name)}{hint}")
        condition, other = options["condition"], self._services[name]
        match condition.text("service_started"):
            case "service_started" | "service_completed_successfully":
                pass
            case "service_healthy":
                if (
                    is_healthcheck_disabled(other["healthcheck"])
                    and not other[NATIVE_KEYS]["healthcheck"]
                ):
                    warn(condition, Topic.UNCHECKED, name)
            case text:
                raise condition.error(
                    f"{quote(text)} is not service_started, service_healthy "
                    "or service_completed_successfully"
                )
        # A count of zero is how a service is switched off, and Compose does not wait for it.
        return (other["deploy"]["replicas"] or other["scale"]).text("") != "0"


def _translate_dependency(options: Node) -> Node:
    """Translates a dependency's options.

    `service_completed_successfully` becomes `service_healthy`, because the other service is then a
    one-shot, which is ready only when it has completed.
    """
    is_start = options["condition"].text("service_started") == "service_started"
    condition = "service_started" if is_start else "service_healthy"
    return options.with_value(drop_empty(condition=condition, restart=options["restart"]))
