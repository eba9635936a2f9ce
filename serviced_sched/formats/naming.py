"""Valid names for things that other tools let be called anything."""

import re
from collections import Counter
from collections.abc import Sequence
from hashlib import sha256
from itertools import count

from serviced_sched.model.names import MAX_NAME_LENGTH

_DIGEST_LENGTH = 6


def valid_name(text: str, dots: bool = False) -> str:
    """Only the names of hosts and tags may hold dots."""
    name = _replaced(text, dots)
    return name if 0 < len(name) <= MAX_NAME_LENGTH else _with_digest(name, text)


def volume_name(path: str) -> str:
    """Distinct for distinct paths, and independent of the others: a new name would lose data."""
    return path if valid_name(path) == path else _with_digest(_replaced(path), path)


def distinct_names(texts: Sequence[str], dots: bool = False) -> list[str]:
    """One name for each text. A text that is a valid name already is the first to get it."""
    names = [valid_name(text, dots) for text in texts]
    if len(set(names)) == len(names):
        return names
    order = sorted(range(len(names)), key=lambda n: names[n] != texts[n])
    numbered = dict(zip(order, _numbered([names[n] for n in order], dots), strict=True))
    return [numbered[n] for n in range(len(names))]


def service_names(lineages: Sequence[tuple[str, ...]]) -> list[str]:
    """One name for each path from the root, with as few ancestors as tell it from the others."""
    depths = [1] * len(lineages)
    while True:
        names = [
            valid_name("-".join(lineage[-depth:]))
            for lineage, depth in zip(lineages, depths, strict=True)
        ]
        uses = Counter(names)
        deeper = [
            depth + (uses[name] > 1 and depth < len(lineage))
            for name, lineage, depth in zip(names, lineages, depths, strict=True)
        ]
        if deeper == depths:
            return _numbered(names)
        depths = deeper


def _numbered(names: list[str], dots: bool = False) -> list[str]:
    """Siblings such as "a b" and "a.b" have no ancestor to tell them apart."""
    taken = set(names)
    numbers: dict[str, count[int]] = {}
    result = []
    for name in names:
        if name in numbers:
            candidates = (valid_name(f"{name}-{number}", dots) for number in numbers[name])
            result.append(next(free for free in candidates if free not in taken))
            taken.add(result[-1])
        else:
            numbers[name] = count(2)
            result.append(name)
    return result


def _replaced(text: str, dots: bool = False) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]" if dots else r"[^A-Za-z0-9_-]", "-", text).lstrip("-_.")


def _with_digest(name: str, original: str) -> str:
    digest = sha256(original.encode(errors="backslashreplace")).hexdigest()[:_DIGEST_LENGTH]
    stem = name[: MAX_NAME_LENGTH - _DIGEST_LENGTH - 1].rstrip("-")
    return f"{stem}-{digest}" if stem else digest
