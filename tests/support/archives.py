"""Makes and reads the tar archives of `volume export` and `volume import`."""

import io
import random
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

MIB = 1024**2


def noise(size):
    return random.Random(size).randbytes(size)


def archive_of(entries, format=tarfile.PAX_FORMAT):
    """Each value is a file's bytes, None for a folder, or a dict of the header's fields."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format) as archive:
        for name, value in entries.items():
            entry, fields = tarfile.TarInfo(name), value if isinstance(value, dict) else {}
            content = value if isinstance(value, bytes) else fields.get("content", b"")
            entry.size = len(content)
            if value is None:
                entry.type, entry.mode = tarfile.DIRTYPE, 0o755
            for field in fields.keys() - {"content"}:
                setattr(entry, field, fields[field])
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def files_in(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        files = (entry for entry in archive if entry.isfile())
        return {e.name.removeprefix("./"): archive.extractfile(e).read() for e in files}


def exported(client, name, **options):
    client.export_volume(name, file := io.BytesIO(), **options)
    return files_in(file.getvalue())


def put(client, name, entries, **options):
    return client.import_volume(name, io.BytesIO(archive_of(entries)), **options)


class SlowFile(io.BytesIO):
    """A file that stops its reader or writer after 2 MiB, until `go_on` is set."""

    def __init__(self, data=b""):
        super().__init__(data)
        self.has_stopped, self.go_on = threading.Event(), threading.Event()

    def read(self, size=-1):
        self._stop()
        return super().read(size)

    def write(self, data):
        self._stop()
        return super().write(data)

    def _stop(self):
        if self.tell() >= 2 * MIB:
            self.has_stopped.set()
            self.go_on.wait()


@contextmanager
def halfway(method, name, file, **options):
    """Provides the future of an export or import that is stopped halfway until the block ends."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(method, name, file, **options)
        future.add_done_callback(lambda _: file.has_stopped.set())
        try:
            assert file.has_stopped.wait(60)
            assert not future.done(), future.result()
            yield future
        finally:
            file.go_on.set()
