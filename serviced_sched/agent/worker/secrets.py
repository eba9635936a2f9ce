"""Decrypts a copy's secrets for its first start, and masks them in what it prints.

A copy keeps the values that it first ran with, and its runtime can read them back. So restarting it
and masking its output need neither the store nor the key, and work after a secret has changed.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress

from msgspec.structs import replace

from serviced_sched.model.errors import SchedulerError
from serviced_sched.model.names import service_key, split_key
from serviced_sched.model.secret import SealedSecret
from serviced_sched.model.service import NO_TASK
from serviced_sched.model.task import Task
from serviced_sched.runtime.common import secret_variables
from serviced_sched.runtime.interface import CopyRef, Runtime, RuntimeFailure, TimedOutput
from serviced_sched.security.keyring import Keyring

MASK = b"***"
_MIN_LINE = 6  # a shorter line of a longer value, like a closing brace, reveals nothing
_MIN_FRAGMENT = 4


class Masker:
    """Masks values in one stream. The result is the same however the stream is cut into chunks."""

    def __init__(self, values: Iterable[bytes]) -> None:
        self._patterns = _patterns(values)
        self._held = b""  # the stream's last bytes, which may be the start of a value
        self._hidden = 0  # how many of those bytes the latest mask already covers

    def feed(self, chunk: bytes) -> bytes:
        if not chunk or not self._patterns:
            return chunk
        text = self._held + chunk
        return self._release(text, min(_partial_match_start(text, p) for p in self._patterns))

    def end(self) -> bytes:
        """Returns the rest of the stream. If it stops within a value, that part is masked too."""
        if len(self._held) - self._hidden >= _MIN_FRAGMENT:
            return b"" if self._hidden else MASK
        return self._release(self._held, len(self._held))

    def _release(self, text: bytes, limit: int) -> bytes:
        spans = sorted(span for p in self._patterns for span in _spans(text, p, limit))
        pieces: list[bytes] = []
        position = self._hidden
        for start, end in spans:
            if start >= position:  # values that overlap share one mask
                pieces += text[position:start], MASK
            position = max(position, end)
        pieces.append(text[position:limit])
        self._held, self._hidden = text[limit:], max(0, position - limit)
        return b"".join(pieces)


def mask_text(text: str, values: Iterable[bytes]) -> str:
    """Masks values in the end of some output, which may begin within a value."""
    values = list(values)
    data = text.encode(errors="replace")
    backwards = data[::-1]
    cut = len(data) - min(
        (_partial_match_start(backwards, p[::-1]) for p in _patterns(values)), default=0
    )
    masker = Masker([*values, data[:cut]] if values and cut >= _MIN_FRAGMENT else values)
    return (masker.feed(data) + masker.end()).decode(errors="replace")


def _patterns(values: Iterable[bytes]) -> set[bytes]:
    """Returns each value and each of its lines.

    A program may put a prefix before each line, and the tail of a log may begin at any line.
    """
    forms = {form for v in values for form in (v, v.decode(errors="replace").encode())}
    lines = {line.strip() for form in forms for line in form.splitlines()}
    whole = {form.strip() for form in forms} - {b""}
    return whole | {line for line in lines if len(line) >= _MIN_LINE}


def _spans(text: bytes, pattern: bytes, limit: int) -> Iterator[tuple[int, int]]:
    start = -1
    while 0 <= (start := text.find(pattern, start + 1)) < limit:
        yield start, start + len(pattern)


def _partial_match_start(text: bytes, pattern: bytes) -> int:
    """Returns the start of the longest suffix that begins the pattern, or the text's length."""
    start, view = max(-1, len(text) - len(pattern)), memoryview(text)
    while (start := text.find(pattern[:1], start + 1)) >= 0:
        if pattern.startswith(view[start:]):
            return start
    return len(text)


class CopySecrets:
    """Several threads call this, so each dictionary is read or written in single steps."""

    def __init__(
        self, keyring: Keyring, fetch: Callable[[str], SealedSecret | bytes | None]
    ) -> None:
        self._keyring, self._fetch = keyring, fetch
        self._tasks: Mapping[CopyRef, Task | None] = {}
        self._given: dict[CopyRef, dict[str, bytes]] = {}
        self._found: dict[CopyRef, set[bytes]] = {}

    def set_tasks(self, tasks: Mapping[CopyRef, Task | None]) -> None:
        """Sets the task of each assigned copy, and forgets every other copy."""
        self._tasks = tasks
        for table in (self._given, self._found):
            for ref in table.copy().keys() - tasks.keys():
                del table[ref]

    def start(self, runtime: Runtime, ref: CopyRef, task: Task, has_run: bool) -> None:
        if task.secrets and not has_run:
            sources = sorted({use.source for use in task.secrets})
            values = self._given.get(ref) or {name: self._decrypt(ref, name) for name in sources}
            task = replace(task, revealed=values)
            secret_variables(task)  # raises for an unusable value, which must not be kept
            self._given[ref] = values
        try:
            runtime.start(ref, task)
        except RuntimeFailure as error:
            if not task.secrets:
                raise
            raise RuntimeFailure(self.hide(runtime, ref, str(error))) from None

    def hide(self, runtime: Runtime, ref: CopyRef, text: str) -> str:
        try:
            return mask_text(text, self.values(runtime, ref))
        except RuntimeFailure as error:  # the secrets are unknown, so the text cannot be shown
            return mask_text(str(error), self._given.get(ref, {}).values())

    def values(self, runtime: Runtime, ref: CopyRef) -> set[bytes]:
        task = self._tasks.get(ref)
        if task and not task.secrets:
            return set()
        if not (found := self._found.get(ref)):
            found = set(runtime.secrets(ref))
            for use in (task or NO_TASK).secrets:
                with suppress(RuntimeFailure):  # in case the copy has deleted its file
                    found.add(self._decrypt(ref, use.source))
            self._found[ref] = found
        return found.union(self._given.get(ref, {}).values())

    def _decrypt(self, ref: CopyRef, name: str) -> bytes:
        secret = service_key(split_key(ref.service)[0], name)
        try:
            sealed = self._fetch(secret)
        except SchedulerError as error:
            raise RuntimeFailure(f"secret {secret}: {error}") from None
        if isinstance(sealed, bytes):  # A joined worker has no key.
            return sealed
        if not sealed:
            raise RuntimeFailure(f"secret {secret} does not exist; run `secret set {secret}`")
        try:
            return self._keyring.open(secret, sealed)
        except SchedulerError as error:  # the keyring's messages name the secret
            raise RuntimeFailure(str(error)) from None


class MaskedLogs:
    """Reads a runtime's logs with the secrets masked."""

    def __init__(self, runtime: Runtime, secrets: CopySecrets | None) -> None:
        self._runtime, self._secrets = runtime, secrets

    def logs(self, ref: CopyRef, tail: int | None, follow: bool) -> Generator[bytes, None, None]:
        masker = self._masker(ref)
        with closing(self._runtime.logs(ref, tail, follow)) as chunks:
            yield from map(masker.feed, chunks)
        if rest := masker.end():
            yield rest

    def timed_logs(
        self, ref: CopyRef, tail: int | None, follow: bool, since: float | None
    ) -> Generator[list[TimedOutput], None, None]:
        """The output is masked as one stream, because a value may span several parts."""
        masker, time = self._masker(ref), 0
        with closing(self._runtime.timed_logs(ref, tail, follow, since)) as batches:
            for batch in batches:
                time = batch[-1].time if batch else time
                yield [TimedOutput(each.time, masker.feed(each.data)) for each in batch]
        if rest := masker.end():
            yield [TimedOutput(time, rest)]

    def _masker(self, ref: CopyRef) -> Masker:
        runtime, secrets = self._runtime, self._secrets
        return Masker(secrets.values(runtime, ref) if secrets else runtime.secrets(ref))
