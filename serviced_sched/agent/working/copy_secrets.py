"""The secrets of one host's copies: opened for a first start, and hidden in what they print.

A copy keeps the values that it first ran with. Its runtime can give them back, so restarting it and
masking its output need neither the store nor the key, and outlast a change of the value.
"""

from collections.abc import Callable, Generator, Mapping
from contextlib import closing, suppress

from msgspec.structs import replace

from serviced_sched.agent.keyring import Keyring
from serviced_sched.agent.working.masking import Masker, masked
from serviced_sched.model.errors import SchedulerError
from serviced_sched.model.names import service_key, split_key
from serviced_sched.model.secret import SealedSecret
from serviced_sched.model.task import Task
from serviced_sched.runtime.conventions import secret_variables
from serviced_sched.runtime.interface import CopyRef, Runtime, RuntimeFailure


class CopySecrets:
    """Called from several threads; each table is only ever read or written in one step."""

    def __init__(self, keyring: Keyring, fetch: Callable[[str], SealedSecret | None]) -> None:
        self._keyring, self._fetch = keyring, fetch
        self._tasks: Mapping[CopyRef, Task | None] = {}
        self._given: dict[CopyRef, dict[str, bytes]] = {}
        self._found: dict[CopyRef, set[bytes]] = {}

    def follow(self, tasks: Mapping[CopyRef, Task | None]) -> None:
        """Forgets every other copy."""
        self._tasks = tasks
        for table in (self._given, self._found):
            for ref in table.copy().keys() - tasks.keys():
                del table[ref]

    def start(self, runtime: Runtime, ref: CopyRef, task: Task, has_run: bool) -> None:
        if task.secrets and not has_run:
            sources = sorted({use.source for use in task.secrets})
            values = self._given.get(ref) or {name: self._open(ref, name) for name in sources}
            task = replace(task, revealed=values)
            secret_variables(task)  # a value that will not do must not be kept
            self._given[ref] = values
        try:
            runtime.start(ref, task)
        except RuntimeFailure as error:
            if not task.secrets:
                raise
            raise RuntimeFailure(self.hide(runtime, ref, str(error))) from None

    def hide(self, runtime: Runtime, ref: CopyRef, text: str) -> str:
        try:
            return masked(text, self.values(runtime, ref))
        except RuntimeFailure as error:  # so it is not known what the text gives away
            return masked(str(error), self._given.get(ref, {}).values())

    def values(self, runtime: Runtime, ref: CopyRef) -> set[bytes]:
        task = self._tasks.get(ref)
        if task and not task.secrets:
            return set()
        if not (found := self._found.get(ref)):
            found = set(runtime.secrets(ref))
            for use in task.secrets if task else ():
                with suppress(RuntimeFailure):  # in case the copy has deleted its file
                    found.add(self._open(ref, use.source))
            self._found[ref] = found
        return found.union(self._given.get(ref, {}).values())

    def _open(self, ref: CopyRef, name: str) -> bytes:
        secret = service_key(split_key(ref.service)[0], name)
        try:
            if sealed := self._fetch(secret):
                return self._keyring.open(secret, sealed)
        except SchedulerError as error:
            named = secret in str(error)
            raise RuntimeFailure(str(error) if named else f"secret {secret}: {error}") from None
        raise RuntimeFailure(f"secret {secret} does not exist; run `secret set {secret}`")


class MaskedLogs:
    """A runtime's logs, as they may be shown."""

    def __init__(self, runtime: Runtime, secrets: CopySecrets | None) -> None:
        self._runtime, self._secrets = runtime, secrets

    def logs(self, ref: CopyRef, tail: int | None, follow: bool) -> Generator[bytes, None, None]:
        runtime, secrets = self._runtime, self._secrets
        masker = Masker(secrets.values(runtime, ref) if secrets else runtime.secrets(ref))
        with closing(runtime.logs(ref, tail, follow)) as chunks:
            yield from map(masker.feed, chunks)
        if rest := masker.end():
            yield rest
