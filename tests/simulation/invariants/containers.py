"""Checks what the daemons really run.

Faults in the control plane must touch no container, `stop` and `wait` must prevent overlaps, and no
host may be over its capacity.
"""

from tests.simulation.machine import MEMORY


class Containers:
    def __init__(self, world):
        self.changes = 0
        self._world, self._fail = world, world.kernel.fail
        self._protected = None  # the host of each slot
        self._agents = {}

    def protect(self):
        """Starts a period in which only the control plane has faults, and no service is changed."""
        self._protected = {ref[:2]: m.name for m in self._world.hosts for ref in m.daemon.running()}
        self._agents = {machine: machine.agent for machine in self._world.hosts}
        self._world.losses.ever_lost.clear()
        self._world.fault_counts.clear()

    def unprotect(self):
        self._protected = None

    def is_leased(self, machine):
        mode_of = self._world.operator.mode_of
        return any(mode_of(ref.service) == "stop" for ref in machine.daemon.container_ids())

    def on_change(self, verb, machine, ref):
        self.changes += 1
        if self._protected is not None:
            self._check_is_allowed(verb, machine, ref)
        if verb == "starts":
            self._check_is_alone(machine, ref)
            self._check_room(machine)

    def may_overlap(self, machine, ref, other):
        """Returns whether the docs allow a container to start while another one runs on `other`."""
        world = self._world
        # A store that was restored without the `restore` command may have slots that seem vacant.
        if (machine.name, *ref) in world.documents.issued_after_restore:
            return True
        is_impaired = any(m.was_impaired_since(world.now - world.grace) for m in (machine, other))
        return is_impaired and world.operator.mode_of(ref.service) == "stop"

    def _check_is_allowed(self, verb, machine, ref):
        world, home = self._world, self._protected.get(ref[:2])
        ever_lost = world.losses.ever_lost
        is_lost = home in ever_lost or (ever_lost and world.operator.restarts_together(ref.service))
        # A documented limit: only an agent that ran before a restore can tell that the store went
        # back.
        if (
            machine.name in world.documents.planned_after_restore
            and machine.agent is not self._agents[machine]
        ):
            return
        is_leased = world.operator.mode_of(ref.service) == "stop"
        if home and not is_lost and not (is_leased and world.machines[home].has_had_faults):
            self._fail(
                f"{world.damage or 'trouble in the control plane'} touches no container",
                f"{machine.name} {verb} {ref.service}/{ref.slot}",
            )

    def _check_is_alone(self, machine, ref):
        world, mode = self._world, self._world.operator.mode_of(ref.service)
        if mode not in ("stop", "wait"):
            return
        for other in world.hosts:
            for rival in other.daemon.running():
                if rival[:2] != ref[:2] or (other, rival) == (machine, ref):
                    continue
                if not self.may_overlap(machine, ref, other):
                    self._fail(
                        f"`{mode}` never overlaps",
                        f"{ref.service}/{ref.slot} runs on {other.name} and {machine.name}",
                    )

    def _check_room(self, machine):
        staying = machine.daemon.running().keys() - machine.daemon.stopping
        used = sum(self._world.operator.memory_of(ref.service) for ref in staying)
        if used > MEMORY and not machine.was_impaired_since(self._world.now - self._world.grace):
            self._fail("capacity is kept", f"{machine.name} runs {used / 1024**3:g}G")
