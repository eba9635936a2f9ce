"""The contract for asking a host which builds image names stand for."""

from collections.abc import Sequence
from typing import Protocol

from serviced_sched.model.builds import Names, RegistryAnswer

LOOKUP_SECONDS = 5  # the longest that a command waits for one answer about an image


class ImageSource(Protocol):
    """Neither call changes anything."""

    def on_host(self, images: Sequence[str]) -> dict[str, Names]:
        """The names are empty for an image that the host lacks. Raises RuntimeFailure."""

    def in_registry(self, images: Sequence[str]) -> dict[str, RegistryAnswer]:
        """Asked with the host's own logins."""
