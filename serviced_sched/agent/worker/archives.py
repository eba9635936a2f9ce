"""Exports one of this host's volumes as a tar archive, or imports one into it.

The methods block. One thread at a time calls them, but any thread may call `close` at any moment.
"""

import logging
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from serviced_sched.agent.transfers.interface import LocalVolume
from serviced_sched.agent.worker.mounts import mount_for_record
from serviced_sched.agent.worker.volume_holds import Hold, Purpose, VolumeHolds
from serviced_sched.agent.worker.volume_locks import VolumeLocks
from serviced_sched.model.debug import Archived, Import, VolumeOrder
from serviced_sched.model.errors import Blocked, NotFound
from serviced_sched.model.tar_stream import BLOCK, TarScanner
from serviced_sched.model.units import format_list, format_size
from serviced_sched.runtime.helper import imports
from serviced_sched.runtime.helper.wire import CHUNK_BYTES
from serviced_sched.runtime.interface import Runtime, RuntimeFailure, Tool, ToolResult, VolumeAccess
from serviced_sched.runtime.volume_access import output_of

log = logging.getLogger(__name__)

_RECORD_BLOCKS = 128
_END_BYTES = (_RECORD_BLOCKS + 2) * BLOCK  # An archive's end marker is within its last so many.
_KEEP_ALL = ("--numeric-owner", "--acls", "--xattrs", "--xattrs-include=*")
_HOST_SPECIFIC = "--xattrs-exclude=security.selinux"
_PACK = (
    *("tar", "--create", "--file=-", f"--blocking-factor={_RECORD_BLOCKS}", "--format=posix"),
    *(*_KEEP_ALL, _HOST_SPECIFIC, "--sparse", "--sort=name", "--warning=no-file-ignored"),
    *("--pax-option=delete=atime,delete=ctime", "."),
)
_UNPACK = (
    *("tar", "--extract", "--file=-", f"--blocking-factor={_RECORD_BLOCKS}", "--read-full-records"),
    *(*_KEEP_ALL, _HOST_SPECIFIC, "--xattrs-exclude=com.apple.*", "--same-permissions"),
    *("--delay-directory-restore", "--warning=no-unknown-keyword", "--warning=no-timestamp"),
    f"--directory={imports.UNPACKED}",
)
_FILES_CHANGED = 1  # tar's exit code
_SPARE_BYTES, _SPARE_SHARE = 64 * 1024**2, 0.05  # An import leaves the smaller of these free.
_MAX_WARNINGS = 5


class _Session:
    def __init__(
        self,
        order: VolumeOrder,
        runtimes: Mapping[str, Runtime],
        holds: VolumeHolds,
        locks: VolumeLocks,
    ) -> None:
        self._order, self._holds, self._locks = order, holds, locks
        self._id, self._is_live = order.record.id, order.request.live
        self._stores = [runtimes[name].data for name in order.runtimes if name in runtimes]
        self._turn, self._is_closed = threading.Lock(), False
        self._hold: Hold | None = None
        self._access: VolumeAccess | None = None

    def close(self) -> None:
        """Ends whatever is under way, cleans up, and lets instances start again."""
        self._is_closed = True
        self._interrupt()
        with self._turn:
            self._interrupt()
            try:
                self._clean_up()
            except RuntimeFailure as error:  # The volume stays locked, so its next user does it.
                log.warning("could not clean up after the import of %s: %s", self._id, error)
            finally:
                if self._hold:
                    self._holds.release(self._hold)

    def _clean_up(self) -> None:
        pass

    def _interrupt(self) -> None:
        if self._hold:
            self._hold.is_ending = True
        if self._access:
            self._access.close()

    @contextmanager
    def _step(self) -> Iterator[None]:
        with self._turn:
            self._check_open()
            yield

    def _check_open(self) -> None:
        if self._is_closed:
            raise Blocked("the session has ended")

    def _take_hold(self, purpose: Purpose) -> list[LocalVolume]:
        """Returns the volume in each runtime that may have it."""
        order = self._order
        self._hold = self._holds.take(order.record, purpose)
        self._check_open()
        record = self._holds.find_record(order.record) or order.record
        if record.transfer or record.remove_by or record.id.move != self._id.move:
            raise Blocked(f"{self._id} is being moved or removed; see `volume list`")
        mount = mount_for_record(replace(record, path=order.record.path), order.answer.host)
        if declared := order.mount:
            options = declared.driver_opts
            mount = replace(
                mount, labels=declared.labels, driver=declared.driver, driver_opts=options
            )
        return [LocalVolume(store, self._id.app, mount) for store in self._stores]

    def _open(self, volume: LocalVolume, *, writable: bool) -> VolumeAccess:
        self._access = volume.store.open(volume.app, volume.mount, writable=writable)
        self._check_open()
        return self._access

    def _check_unused(self, volume: LocalVolume, *, may_be_paused: bool) -> None:
        """Asks the runtimes, which also know the containers that are not the cluster's."""
        assert self._hold
        if self._is_live:
            return
        users = [name for store in self._stores for name in store.running_users(*volume[1:])]
        if len(users) > (self._hold.paused_users if may_be_paused else 0):
            raise Blocked(f"{self._id} is in use by {format_list(users)}; stop that, or add --live")

    def _missing(self) -> NotFound:
        return NotFound(f"{self._order.answer.host} does not have {self._id}; see `volume list`")


class Exporter(_Session):
    _result: ToolResult | None = None

    def start(self) -> None:
        with self._step():
            volumes = self._take_hold("live export" if self._is_live else "export")
            if not (volume := _first_existing(volumes)):
                raise self._missing()
            if not self._id.move:
                self._locks.open_for_use(volume)
            self._check_unused(volume, may_be_paused=True)
            access = self._open(volume, writable=False)
            self._before = b"" if self._is_live else output_of(access, "fingerprint")
            self._tar, self._scanner = access.run(_PACK), TarScanner()
            self._unsent = bytearray()

    def read(self) -> bytes:
        """Returns b"" after the last bytes. The archive gets its end only if it is sound."""
        with self._step():
            while not self._result and len(self._unsent) < CHUNK_BYTES + _END_BYTES:
                if data := self._tar.read():
                    self._scanner.feed(data)
                    self._unsent += data
                else:
                    self._result = self._check(self._tar.wait())
            data = bytes(memoryview(self._unsent)[:CHUNK_BYTES])
            del self._unsent[:CHUNK_BYTES]
            return data

    def finish(self) -> Archived:
        assert self._result
        files = self._scanner.finish(()).files
        return Archived(self._scanner.size, files, _warnings_in(self._result))

    def _check(self, result: ToolResult) -> ToolResult:
        assert self._access
        if not self._is_live and output_of(self._access, "fingerprint") != self._before:
            raise Blocked(
                f"{self._id} changed during the export, so the archive would be inconsistent; "
                "stop what writes to it, or add --live"
            )
        is_tolerated = self._is_live and result.code == _FILES_CHANGED
        if (result.code and not is_tolerated) or not self._scanner.has_ended:
            raise RuntimeFailure(f"cannot read {self._id}: {_first_error(result)}")
        return result


class Importer(_Session):
    _locked: LocalVolume | None = None

    def start(self) -> None:
        with self._step():
            request = self._request
            volumes = self._take_hold("import")
            volume = _first_existing(volumes)
            if not volume and (self._order.record.external or not volumes):
                raise self._missing()
            self._volume = volume = volume or volumes[0]
            self._check_unused(volume, may_be_paused=not request.replace)
            self._is_new = self._locks.lock_for_import(volume)
            self._locked = volume
            access = self._open(volume, writable=True)
            self._has_files = bool(int(output_of(access, "import-recover")))
            if self._has_files:
                self._is_new = False
                if not request.replace:
                    raise Blocked(f"{self._id} holds files; add --replace to delete them")
            self._room = int(output_of(access, "room"))
            self._scanner = TarScanner(request.folder)
            output_of(access, "import-begin")
            self._tar = access.run(_UNPACK)
            self._reader = threading.Thread(target=_wait_quietly, args=[self._tar], name="import")
            self._reader.start()

    def write(self, data: bytes) -> None:
        with self._step():
            self._scanner.feed(data)
            self._check_room(self._scanner.disk_size)
            if not (self._reader.is_alive() or self._scanner.has_ended):
                raise self._failure(self._tar.wait())
            self._tar.write(data)

    def finish(self) -> Archived:
        with self._step():
            assert self._access
            scanner, request = self._scanner, self._request
            contents = scanner.finish(self._order.answer.paths, replaces_files=self._has_files)
            self._tar.close_input()
            self._reader.join()
            if (result := self._tar.wait()).code:
                raise self._failure(result)
            record = self._holds.find_record(self._order.record)
            if not record or record.remove_by or record.id.move:
                raise Blocked(f"{self._id} has left this host during the import")
            self._check_unused(self._volume, may_be_paused=not request.replace)
            options = {
                imports.REPLACE: request.replace,
                imports.DESCRIBED: contents.is_described,
                imports.NEW_VOLUME: self._is_new,
                imports.FROM_MACOS: scanner.is_from_macos,
            }
            chosen = (option for option, is_set in options.items() if is_set)
            output_of(self._access, "import-commit", os.fsdecode(contents.folder), *chosen)
            self._locks.unlock_after_import(self._volume)
            self._locked = None
            return Archived(scanner.size, contents.files, _warnings_in(result), contents.name)

    @property
    def _request(self) -> Import:
        assert isinstance(self._order.request, Import)
        return self._order.request

    def _check_room(self, needed: int) -> None:
        mount, host = self._order.mount, self._order.answer.host
        if mount and 0 < mount.size < needed:
            size = format_size(mount.size)
            raise Blocked(f"the archive holds more than the {size} of {self._id}; raise its `size`")
        if needed > (room := self._room - min(_SPARE_BYTES, int(self._room * _SPARE_SHARE))):
            raise Blocked(
                f"the archive holds more than the {format_size(room)} for which {host} has room; "
                "the old files are deleted only once the new ones are complete"
            )

    def _failure(self, result: ToolResult) -> RuntimeFailure:
        return RuntimeFailure(f"cannot unpack the archive: {_first_error(result)}")

    def _clean_up(self) -> None:
        if self._locked:
            self._locks.recover_from_import(self._locked)


def _first_existing(volumes: list[LocalVolume]) -> LocalVolume | None:
    return next((each for each in volumes if each.store.exists(each.app, each.mount)), None)


def _wait_quietly(tool: Tool) -> None:
    with suppress(RuntimeFailure):  # The next `wait` raises it again.
        tool.wait()


def _first_error(result: ToolResult) -> str:
    return "; ".join(result.errors.splitlines()[:2]) or f"tar exited with code {result.code}"


def _warnings_in(result: ToolResult) -> tuple[str, ...]:
    lines = result.errors.splitlines()
    return (*lines[:_MAX_WARNINGS], *(["tar had more warnings"] if lines[_MAX_WARNINGS:] else []))
