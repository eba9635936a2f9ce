"""One method for each route. Results are the routes' JSON, as docs/api.md describes it."""

from serviced_sched.client.backups import BackupCalls
from serviced_sched.client.grants import GrantCalls
from serviced_sched.client.moving import MovingCalls
from serviced_sched.client.network import NetworkCalls
from serviced_sched.client.queue import QueueCalls
from serviced_sched.client.schedules import ScheduleCalls
from serviced_sched.client.secrets import SecretCalls
from serviced_sched.client.services import ServiceCalls
from serviced_sched.client.tokens import TokenCalls
from serviced_sched.client.volumes import VolumeCalls


class Client(
    ServiceCalls,
    MovingCalls,
    QueueCalls,
    ScheduleCalls,
    TokenCalls,
    GrantCalls,
    SecretCalls,
    BackupCalls,
    VolumeCalls,
    NetworkCalls,
):
    """With no arguments it finds the agent and the token as the command line does."""
