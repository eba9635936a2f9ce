"""Which services the profiles leave, what they are called, and which wait for which."""

from collections.abc import Sequence

from serviced_sched.formats.compose.healthcheck import is_disabled
from serviced_sched.formats.compose.keys import NATIVE_KEYS, check_keys, note
from serviced_sched.formats.compose.nodes import Node, given
from serviced_sched.formats.compose.notes import Topic
from serviced_sched.formats.naming import distinct_names
from serviced_sched.formats.native.source import quoted
from serviced_sched.model.errors import did_you_mean


class Roll:
    def __init__(self, services: Node, profiles: Sequence[str]) -> None:
        self._services = services.entries()
        self._profiles = {
            name: [profile.text() for profile in service["profiles"].items()]
            for name, service in self._services.items()
        }
        known, chosen = {p for own in self._profiles.values() for p in own}, set(profiles)
        for profile in sorted(chosen - known - {"*"}):
            note(services, Topic.PROFILE, profile)
        native = dict(zip(self._services, distinct_names(list(self._services)), strict=True))
        # The native name of each service that is to run.
        self.names = {
            name: native[name]
            for name, own in self._profiles.items()
            if not own or "*" in chosen or chosen.intersection(own)
        }
        if not self.names:  # with --prune, it would empty the app
            raise services.refusal(
                f"each is left out by its profile; add --profile with {' or '.join(sorted(known))}"
            )
        for name, new in self.names.items():
            if name != new:
                note(services, Topic.RENAMED, f"{name} as {new}")
        # Those that are left out count too, so that a change of profile replaces no instance.
        self._completing: set[str] = set()
        self._linked: dict[str, list[Node]] = {}
        for service in self._services.values():
            for name, options in service["depends_on"].entries().items():
                if options["condition"].text("") == "service_completed_successfully":
                    self._completing.add(name)
            for link in service["links"].items():
                name, _, alias = link.text().partition(":")
                self._linked.setdefault(name, []).append(link.holding(alias or name))

    def is_awaited_to_complete(self, name: str) -> bool:
        return name in self._completing

    def links_to(self, name: str) -> list[Node]:
        """The further names that others give it."""
        return self._linked.get(name, [])

    def is_a_service(self, name: str) -> bool:
        return name in self._services

    def dependencies(self, service: Node) -> dict[str, Node]:
        wanted: dict[str, Node] = {}
        for link in service["links"].items():
            wanted[link.text().partition(":")[0]] = link.holding({})
        wanted |= service["depends_on"].entries()
        return {
            self.names[name]: _native_options(options)
            for name, options in wanted.items()
            if self._is_awaited(name, options)
        }

    def _is_awaited(self, name: str, options: Node) -> bool:
        check_keys(options, "condition required restart")
        if name not in self.names:
            if not options["required"].flag(True):
                return False
            if name in self._profiles:
                profile = self._profiles[name][0]
                raise options.refusal(f"{name} is left out by its profile; add --profile {profile}")
            hint = did_you_mean(name, self._services) or "; add it, or the file that has it"
            raise options.refusal(f"there is no service {quoted(name)}{hint}")
        condition, other = options["condition"], self._services[name]
        match condition.text("service_started"):
            case "service_started" | "service_completed_successfully":
                pass
            case "service_healthy":
                if is_disabled(other["healthcheck"]) and not other[NATIVE_KEYS]["healthcheck"]:
                    note(condition, Topic.UNCHECKED, name)
            case text:
                raise condition.refusal(
                    f"{quoted(text)} is not service_started, service_healthy "
                    "or service_completed_successfully"
                )
        # A count of zero is how a service is switched off, and Compose does not wait for it.
        return (other["deploy"]["replicas"] or other["scale"]).text("") != "0"


def _native_options(options: Node) -> Node:
    """A service that is awaited to complete is a one-shot, and so is ready only then."""
    is_start = options["condition"].text("service_started") == "service_started"
    condition = "service_started" if is_start else "service_healthy"
    return options.holding(given(condition=condition, restart=options["restart"]))
