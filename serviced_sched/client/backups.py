"""Copies of the store."""

from serviced_sched.client.connection import Connection


class BackupCalls(Connection):
    def backup(self) -> bytes:
        """The file that `serviced-sched restore` reads."""
        with self._answer("GET", "/v1/backup") as response:
            return response.read()
