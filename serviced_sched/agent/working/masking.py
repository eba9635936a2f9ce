"""Hides known values in what a copy prints."""

from collections.abc import Iterable, Iterator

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
