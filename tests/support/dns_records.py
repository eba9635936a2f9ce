"""The leader's records as the agent's DNS reads them, without a store."""

from serviced_sched.agent.dns.resolver import names_on
from serviced_sched.model.network_records import NetworkRecord


class FixedRecords:
    """Fixed records. With no `networks`, they are what a leader of the previous release writes."""

    def __init__(self, backends, networks=None):
        self._backends, self._networks = backends, networks or {}

    def backends(self, name):
        return self._backends.get(name, ())

    def names(self, network):
        return names_on(self._networks.get(network, NetworkRecord()))
