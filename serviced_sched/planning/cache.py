"""A typed cache for the results of searches."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Cache:
    """Holds one result for each function or class.

    The key is whatever makes the result, so each module declares the types of its own results.
    """

    def __init__(self) -> None:
        self._results: dict[Callable[..., Any], Any] = {}

    def get(
        self, make: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """Returns the result of the first call of `make`. The arguments are not part of the key."""
        if make not in self._results:
            self._results[make] = make(*args, **kwargs)
        result: Result = self._results[make]
        return result

    def clear(self) -> None:
        self._results.clear()
