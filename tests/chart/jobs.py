"""Stands in for the controller of Jobs, which the API server lacks."""

import os
import tempfile
from pathlib import Path
from unittest import mock

from serviced_sched.cli.main import app
from serviced_sched.model.errors import Blocked, Denied

TIME = "2030-01-01T00:00:00Z"


def run_step(namespace, account, arguments):
    """Runs a `kubernetes` command in this process, with the rights of a service account."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, namespace.variables):
        Path(folder, "token").write_text(namespace.token(account))
        Path(folder, "ca.crt").write_bytes(namespace.ca)
        app([*arguments, f"--account-dir={folder}"], standalone_mode=False)


class Jobs:
    """Runs the secrets Job. It ends every other Job without running it."""

    def __init__(self, namespace, succeed=True):
        self.ended, self.refusal = [], None
        self._namespace, self._succeed = namespace, succeed

    def __call__(self):
        for job in self._namespace.all("Job"):
            if job["status"]:
                continue
            if job["metadata"]["name"].endswith("-secrets"):
                try:
                    self._end(job, self.make_secrets(job))
                except Denied as error:  # The server has not yet seen the new Role.
                    print(error)
            else:
                self._end(job, self._succeed)
                self.ended.append(job)

    def make_secrets(self, job):
        pod = job["spec"]["template"]["spec"]
        try:
            run_step(self._namespace, pod["serviceAccountName"], pod["containers"][0]["args"])
        except Blocked as error:
            self.refusal = str(error)
            return False
        return True

    def _end(self, job, succeed):
        kinds = ("SuccessCriteriaMet", "Complete") if succeed else ("FailureTarget", "Failed")
        conditions = [{"type": kind, "status": "True", "reason": "Test"} for kind in kinds]
        outcome = {"succeeded": 1, "completionTime": TIME} if succeed else {"failed": 1}
        status = {"startTime": TIME, "conditions": conditions} | outcome
        self._namespace.set_status("Job", job["metadata"]["name"], status)
