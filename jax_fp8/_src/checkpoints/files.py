"""Reading one version of a file, though another program may replace it meanwhile."""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from io import BufferedReader
from pathlib import Path


def check_regular(path: Path) -> os.stat_result:
    """Opening a pipe would wait for ever, and replacing a device would break the machine."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise OSError(f"{path} is not a regular file")
    return status


class Version:
    """What a path held at one moment.

    While `keep_open` lasts, the file stays readable even if another takes its name. Without it the
    file is opened for each read, and any change is an error.
    """

    def __init__(self, path: Path, keep_open: ExitStack | None = None) -> None:
        self.path, self._stream = path, None
        status = check_regular(path)
        if keep_open is not None:
            self._stream = keep_open.enter_context(path.open("rb"))
            status = os.fstat(self._stream.fileno())
        self.size, self._stamp = status.st_size, _stamp(status)

    @contextmanager
    def reading(self, offset: int) -> Iterator[BufferedReader]:
        with nullcontext(self._stream) if self._stream else self.path.open("rb") as stream:
            stream.seek(offset)
            yield stream
            if _stamp(os.fstat(stream.fileno())) != self._stamp:
                raise OSError(f"{self.path} changed while it was being read; load it again")


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
