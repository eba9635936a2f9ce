"""Saved plans, and other private files that commands write."""

from __future__ import annotations

import os
import stat
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec

from serviced_sched.client.config import read_text
from serviced_sched.formats.input import check_text_size
from serviced_sched.model import limits
from serviced_sched.model.errors import BadInput

if TYPE_CHECKING:
    from serviced_sched.model.api import Plan

_PLAN_FORMAT = 1


class _Versioned(msgspec.Struct):
    plan_format: int


class SavedSources(msgspec.Struct):
    """What a saved plan takes from this machine when it is applied."""

    files: list[str]  # the digests of the mounted files, which must not change
    build_options: dict[str, Any]


class SavedPlan(_Versioned):
    """The file that `plan --out` writes and `apply --plan` reads."""

    definitions: dict[str, Any]
    prune: bool
    expect: dict[str, str]
    proposal: list[dict[str, Any]] = []
    sources: SavedSources | None = None

    @classmethod
    def from_report(
        cls, definitions: dict[str, Any], sources: SavedSources | None, prune: bool, report: Plan
    ) -> Self:
        optimization = report.get("optimization")
        proposal = [dict(each) for each in optimization["proposal"]] if optimization else []
        return cls(_PLAN_FORMAT, definitions, prune, report["expect"], proposal, sources)

    @classmethod
    def load(cls, path: Path) -> Self:
        text = read_text(path, limits.INPUT_SIZE)
        check_text_size(text, str(path), limits.Allowance())
        try:
            if msgspec.json.decode(text, type=_Versioned).plan_format > _PLAN_FORMAT:
                raise BadInput(f"{path}: was saved by a newer version; plan again with this one")
            return msgspec.json.decode(text, type=cls)
        except (msgspec.DecodeError, RecursionError) as error:
            raise BadInput(
                f"{path}: is not a saved plan ({error}); make one with plan --out"
            ) from None

    def save(self, path: Path) -> None:
        write_private_file(path, msgspec.json.format(msgspec.json.encode(self)) + b"\n")


def write_private_file(path: Path, data: bytes) -> None:
    """Writes a file that only its owner can read, since it may hold a token or an environment."""
    try:
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            # A file that already exists would otherwise keep its old mode.
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                os.fchmod(file.fileno(), 0o600)
            file.write(data)
    except OSError as error:
        raise BadInput(f"{path}: cannot be written: {error.strerror}") from None
