"""Turns the free-form names of other tools into names that are valid and unique here."""

from collections import Counter
from collections.abc import Sequence
from itertools import count

from serviced_sched.model.names import valid_name


def make_unique_names(texts: Sequence[str], dots: bool = False) -> list[str]:
    """Returns one name for each text. A text that is already a valid name keeps it."""
    names = [valid_name(text, dots) for text in texts]
    if len(set(names)) == len(names):
        return names
    order = sorted(range(len(names)), key=lambda n: names[n] != texts[n])
    numbered = dict(zip(order, _number_duplicates([names[n] for n in order], dots), strict=True))
    return [numbered[n] for n in range(len(names))]


def make_names_from_paths(paths: Sequence[tuple[str, ...]]) -> list[str]:
    """Returns one name for each path in a tree, with as few ancestors as make it unique."""
    depths = [1] * len(paths)
    while True:
        names = [
            valid_name("-".join(path[-depth:])) for path, depth in zip(paths, depths, strict=True)
        ]
        uses = Counter(names)
        deeper = [
            depth + (uses[name] > 1 and depth < len(path))
            for name, path, depth in zip(names, paths, depths, strict=True)
        ]
        if deeper == depths:
            return _number_duplicates(names)
        depths = deeper


def _number_duplicates(names: list[str], dots: bool = False) -> list[str]:
    """Adds -2, -3 and so on to repeated names.

    Siblings such as "a b" and "a.b" need this, because no ancestor tells them apart.
    """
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
