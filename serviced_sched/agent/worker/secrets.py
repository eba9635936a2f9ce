"""Hides known values in what a copy prints.

The secrets of one host's copies: opened for a first start, and hidden in what they print.

A copy keeps the values that it first ran with. Its runtime can give them back, so restarting it and
masking its output need neither the store nor the key, and outlast a change of the value.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress

from msgspec.structs import replace

from serviced_sched.model.errors import SchedulerError
from serviced_sched.model.names import service_key, split_key
from serviced_sched.model.secret import SealedSecret
from serviced_sched.model.task import Task
from serviced_sched.runtime.conventions import secret_variables
from serviced_sched.runtime.interface import CopyRef, Runtime, RuntimeFailure
from serviced_sched.security.keyring import Keyring

MASK = b"***"
_LEAST_LINE = 6  # a shorter line of a longer value, like a closing brace, gives nothing away
_LEAST_FRAGMENT = 4


class Masker:
    """For one stream. The result is the same however the stream is cut into chunks."""

    def __init__(self, values: Iterable[bytes]) -> None:
        self._patterns = _patterns(values)
        self._held = b""  # the end so far, which may turn out to begin a value
        self._hidden = 0  # how much of that the latest mask stands for already

    def feed(self, chunk: bytes) -> bytes:
        if not chunk or not self._patterns:
            return chunk
        text = self._held + chunk
        return self._release(text, min(_unfinished(text, p) for p in self._patterns))

    def end(self) -> bytes:
        """A stream that stops well into a value may have been read while that was written."""
        if len(self._held) - self._hidden >= _LEAST_FRAGMENT:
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


def masked(text: str, values: Iterable[bytes]) -> str:
    """For the end of some output, which may begin within a value."""
    values = list(values)
    data = text.encode(errors="replace")
    backwards = data[::-1]
    cut = len(data) - min((_unfinished(backwards, p[::-1]) for p in _patterns(values)), default=0)
    masker = Masker([*values, data[:cut]] if values and cut >= _LEAST_FRAGMENT else values)
    return (masker.feed(data) + masker.end()).decode(errors="replace")


def _patterns(values: Iterable[bytes]) -> set[bytes]:
    """Lines count on their own, as a program may prefix each, and a tail may begin at any."""
    forms = {form for v in values for form in (v, v.decode(errors="replace").encode())}
    lines = {line.strip() for form in forms for line in form.splitlines()}
    whole = {form.strip() for form in forms} - {b""}
    return whole | {line for line in lines if len(line) >= _LEAST_LINE}


def _spans(text: bytes, pattern: bytes, limit: int) -> Iterator[tuple[int, int]]:
    start = -1
    while 0 <= (start := text.find(pattern, start + 1)) < limit:
        yield start, start + len(pattern)


def _unfinished(text: bytes, pattern: bytes) -> int:
    """Where the text's longest end that only begins the pattern starts; else its length."""
    start, view = max(-1, len(text) - len(pattern)), memoryview(text)
    while (start := text.find(pattern[:1], start + 1)) >= 0:
        if pattern.startswith(view[start:]):
            return start
    return len(text)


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
