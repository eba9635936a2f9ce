"""The ways in which the built-in strategies are spelled."""

import re

_BUILT_IN = {
    "balance": "balance",
    "leastcommitted": "balance",
    "pack": "pack",
    "preferseparate": "prefer-separate",
    "requireseparate": "require-separate",
}


def strategy_name(text: str) -> str:
    """A built-in strategy's own name, whatever the case and separators. Other text is kept."""
    return _BUILT_IN.get(re.sub(r"[-_\s]", "", text).lower(), text)
