"""The record that says which scheduler's gateway is watching a joined worker."""

from serviced_sched.model.value import Value


class HostSession(Value, frozen=True):
    """It takes the place of a ZooKeeper session, and lasts while `agents/NAME` has its `run`.

    The record stays after the session has ended, so its version never repeats. It also shows that
    the store once had the identity, which tells a removal from a store that has lost data.
    """

    identity: str  # the id of the host's identity
    run: str  # of the host's agent
    client: str  # of that agent's `RemoteStore`
    attempt: int  # the number of that client's connection
    timeout: float
    gateway: str  # the scheduler's name
    gateway_run: str
