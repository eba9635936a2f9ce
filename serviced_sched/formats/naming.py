"""Valid names for things that other tools let be called anything."""

from collections import Counter
from collections.abc import Sequence
from itertools import count

from serviced_sched.model.names import valid_name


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
